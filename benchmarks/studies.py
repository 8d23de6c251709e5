"""Whole studies, from the questions to the report, with the weights already loaded."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import forelens as fl
from benchmarks.measuring import Row, timed
from benchmarks.subjects import Subject
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.lenses.lens import LogitLens
from forelens.lenses.reading import read_traces
from forelens.pipeline import study as pipeline
from forelens.settings import Sampling

STAGES = {"_store_traces": "think", "_store_readings": "read", "score_and_report": "report"}


def whole_bank(subject):
    tokens = 512 if subject.on_gpu else 256
    whole, stages = _study(subject, max_new_tokens=tokens)
    parts = ", ".join(f"{name} {stage.seconds:.0f} s" for name, stage in stages.items())
    yield Row(f"The bank, 200 × up to {tokens}, to the report ({parts})", whole)


def long_thought(subject):
    model, (prompt,) = subject.model, subject.prompts(1)
    job = Job(prompt, 8000)
    thought = timed(lambda: decode_all(model, [job], Sampling(0.6, 0.95, 20), stop_ids=set()))
    yield Row("Think 1 × 8,000", thought)
    written = tuple(thought.result[0][0].output_ids)
    trace = fl.Trace("long", 0, "", tuple(prompt), written, 0, 0, None, "length")
    lenses, positions = [LogitLens(range(model.blocks - 1)), subject.lens], range(len(trace.ids))
    yield Row("Read all of it", timed(lambda: read_traces(model, lenses, [trace], [positions])))


def scale(_):
    """Always on the tiny shape, where forelens's own overheads show most."""
    subject, bank = Subject("tiny"), fl.load_questions().questions
    for count in (200, 2000, 20000):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "questions.jsonl")
            asked = [{"question": f"{n}. {bank[n % len(bank)].text}"} for n in range(count)]
            file.write_text("\n".join(map(json.dumps, asked)))
            stages = _study(subject, questions=file, max_new_tokens=80)[1]
        for name, stage in stages.items():
            yield Row(f"{count:,} questions: {name}", stage)


def _study(subject, **settings):
    study, model, stages = fl.Study(lenses=[subject.lens], **settings), subject.model, {}

    def timing(name, stage):
        def timed_stage(*arguments):
            stages[name] = timed(lambda: stage(*arguments))
            return stages[name].result

        return timed_stage

    with tempfile.TemporaryDirectory() as out, ExitStack() as patches:
        for function, name in STAGES.items():
            wrapped = timing(name, getattr(pipeline, function))
            patches.enter_context(mock.patch.object(pipeline, function, wrapped))
        whole = timed(lambda: fl.run(study, out, model=model))
    whole.peak_bytes = max(each.peak_bytes for each in (whole, *stages.values()))
    return whole, stages
