"""The trials of `forelens resample`: cut a thought, and see what follows from the part before.

The rows of one thought share its KV cache, so it is computed once for all of its cuts.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.experiments.answer_cuts import (
    ANSWER_END,
    ASKING,
    PARTS,
    CutThought,
    cuts_of,
    why_not_cut,
)
from forelens.experiments.answer_table import cut_thoughts
from forelens.experiments.resampling_verdicts import (
    CONTINUED,
    CONTINUED_AT,
    FORCED,
    HELD,
    WORDS,
)
from forelens.lenses.lens import SomeLayers
from forelens.lenses.tracking import track_words
from forelens.model.chat import Chat
from forelens.model.model import Model
from forelens.questions.question_set import take_evenly
from forelens.records import OUTPUT, Question, Trace
from forelens.scoring.following import FollowedWord, follow
from forelens.scoring.intervals import LEAST_QUESTIONS
from forelens.scoring.positions import DonorGroups, read_positions
from forelens.scoring.words import Words, words_of
from forelens.seeds import digest, seed_for
from forelens.settings import FORESIGHT_LAGS, Sampling, Study
from forelens.store.tables import IDS
from forelens.store.updates import Begun, Update
from forelens.traces.generating import finish_together
from forelens.workers.pool import Worker

if TYPE_CHECKING:
    from forelens.pipeline.experiment import ExperimentRun

WORD_POSITIONS, WORD_CONTINUATIONS = 4, 8
ANSWER_TOKENS = 32
FINISHED_CONTINUATIONS = 4
# Finishing a thought costs many times what forcing its answer does.
CONTINUED_SHARE = 1 / 4
MOST_DONORS = 8

RESAMPLING_TRIALS = pa.schema(
    {
        "experiment": pa.string(),
        "question_id": pa.string(),
        "cut": pa.int32(),
        "output_ids": IDS,
        "answer_start": pa.int32(),
        "lens": pa.string(),
        "ranked_for": pa.string(),
        "candidates": pa.list_(pa.string()),
        "ranks": IDS,
    }
)


class Cuts(NamedTuple):
    """Where one trace is cut. Each of its trials has rows in proportion to these."""

    trace: Trace
    cuts: Sequence[int]
    question: Question
    candidates: Mapping[str, Sequence[FollowedWord]] = {}
    """For `held`, by question: its final answer, and then its rivals. The trace's states rank those
    of its own question, and of each that has it as a donor."""


def run_trials(run: "ExperimentRun", limit: int, only: Sequence[str]) -> None:
    layers = run.scorecard.chosen_layers
    readouts = {name: layers[name]["foresight"] for name in run.loadable_lenses}
    constants = {
        "word_positions": WORD_POSITIONS,
        "word_continuations": WORD_CONTINUATIONS,
        "parts": PARTS,
        "asking": ASKING,
        "answer_tokens": ANSWER_TOKENS,
        "finished_continuations": FINISHED_CONTINUATIONS,
    }
    lead = run.scorecard.conclusions[0].lens
    design = {"readouts": readouts, "lens": lead if lead in readouts else next(iter(readouts))}
    run.fix_settings(design, constants)
    run.start_workers(list(run.settings["readouts"]) if "answers" in only else [])
    questions = take_evenly(run.reported, limit)
    parts = [WORDS] * ("words" in only) + [FORCED, HELD] * ("answers" in only)
    continued = take_evenly(questions, max(LEAST_QUESTIONS, int(CONTINUED_SHARE * len(questions))))
    run.plan(dict.fromkeys(parts, questions) | ({CONTINUED: continued} if FORCED in parts else {}))
    if WORDS in parts:
        _resample_words(run, questions)
    if FORCED in parts:
        _resample_answers(run, questions, continued)


def _resample_words(run: "ExperimentRun", questions: Sequence[Question]) -> None:
    words, traces = words_of(run.chat.vocabulary), run.first_traces
    items = {
        q.id: Cuts(traces[q.id], _word_cuts(traces[q.id], words, run.manifest.study), q)
        for q in questions
    }
    work = partial(_word_rows, run.study)
    run.store(WORDS, work, items, lambda each: len(each.cuts) * WORD_CONTINUATIONS)


def _resample_answers(
    run: "ExperimentRun", questions: Sequence[Question], continued: Sequence[Question]
) -> None:
    vocabulary, traces = run.chat.vocabulary, run.first_traces
    items = {
        q.id: Cuts(trace, [] if why_not_cut(trace) else cuts_of(trace, vocabulary), q)
        for q in questions
        for trace in [traces[q.id]]
    }
    run.store(FORCED, _forced_rows, items, lambda each: len(each.cuts))

    stored = run.trials.read()
    rows = (stored or RESAMPLING_TRIALS.empty_table()).to_pandas()
    found = cut_thoughts(rows[rows["experiment"] == FORCED], run.questions, traces, vocabulary)
    thoughts = {id_: each for id_, each in found.items() if each.final}
    planned = run.planned(FORCED)
    uncut = {q.id: Cuts(traces[q.id], [], q) for q in run.reported if q.id in planned}
    # Rivals and floors come from the other questions, so they change when those do.
    answers = digest({id_: each.answer_text for id_, each in thoughts.items()})
    run.start_again_unless(HELD, "held_answers", answers)
    work, held = partial(_held_rows, run.settings["readouts"]), _unwritten(run, thoughts)
    run.store(HELD, work, uncut | held, lambda each: len(each.cuts))

    finishing = {q.id: uncut[q.id] for q in continued} | {
        q.id: items[q.id]._replace(cuts=sorted({t.cuts[n] for n in t.nearest_cuts(CONTINUED_AT)}))
        for q in continued
        if (t := thoughts.get(q.id))
    }
    finish = partial(_continued_rows, run.study)
    run.store(
        CONTINUED, finish, finishing, lambda e: len(e.cuts) * FINISHED_CONTINUATIONS, thinks=True
    )


def _word_cuts(trace: Trace, words: Words, study: Study) -> list[int]:
    """After a few of the read positions that have a target, spread over the thought."""
    firsts, end = words.first_occurrences(trace.ids), len(trace.ids)
    usable = [
        at for at in read_positions(trace, study) if len(firsts.targets(at, FORESIGHT_LAGS, end)[0])
    ]
    stretches = np.array_split(np.array(usable, int), WORD_POSITIONS)
    return [int(some[len(some) // 2]) + 1 for some in stretches if len(some)]


def _word_rows(study: Study, _: Begun, worker: Worker, items: list[Cuts]) -> Iterator[Update]:
    model, places = worker.model, [(each.trace, cut) for each in items for cut in each.cuts]
    jobs = [
        Job(
            trace.ids[:cut],
            FORESIGHT_LAGS[-1],
            seed_for("resampled words", study.seed, *trace.key, cut),
            edits=[None] * WORD_CONTINUATIONS,
            independent=True,
        )
        for trace, cut in places
    ]
    written = decode_all(model, jobs, study.sampling(model.chat.convention.sampling))
    rows = [
        {"question_id": trace.question_id, "cut": cut, "output_ids": branch.output_ids}
        for (trace, cut), branches in zip(places, written, strict=True)
        for branch in branches
    ]
    yield Update(_table(WORDS, items, rows))


def forced_answers(model: Model, places: Sequence[tuple[Trace, int]]) -> list[list[int]]:
    """The greedy answer when each trace's thought is closed at that cut."""
    jobs = [Job(forcing_ids(model.chat, trace, cut), ANSWER_TOKENS) for trace, cut in places]
    written = decode_all(model, jobs, Sampling(0), stop_ids=answer_ends(model.chat))
    return [branch.output_ids for (branch,) in written]


def forcing_ids(chat: Chat, trace: Trace, cut: int) -> list[int]:
    """The trace up to the cut, and then the close of its thought and the start of its answer."""
    convention, before = chat.convention, chat.vocabulary.text(trace.ids[max(cut - 2, 0) : cut])
    if chat.reasoning == "native":
        closing = convention.after_thought.format(closing=convention.closing)
    else:
        closing = "\n\n" * (cut > trace.thought_start) or " " * (not before[-1].isspace())
    # The thought's last token may have brought the line break already.
    closing = closing.lstrip("\n") if before.endswith("\n") else closing
    ids = [*trace.ids[:cut], *chat.encode_continuation(closing + ASKING)]
    return ids if chat.context is None else ids[: chat.context]


def answer_ends(chat: Chat) -> frozenset[int]:
    labels = enumerate(piece.decode(errors="ignore") for piece in chat.vocabulary.pieces)
    return chat.stop_ids | {token for token, label in labels if ANSWER_END.search(label)}


def _forced_rows(_: Begun, worker: Worker, items: list[Cuts]) -> Iterator[Update]:
    places = [(each.trace, cut) for each in items for cut in each.cuts]
    rows = [
        {"question_id": trace.question_id, "cut": cut, "output_ids": ids}
        for (trace, cut), ids in zip(places, forced_answers(worker.model, places), strict=True)
    ]
    yield Update(_table(FORCED, items, rows))


def _unwritten(run: "ExperimentRun", thoughts: Mapping[str, CutThought]) -> dict[str, Cuts]:
    """For each thought, the cuts before its answer is written, and what is to be ranked there."""
    groups = DonorGroups([t.question for t in thoughts.values()], run.scorecard.split, run.study)
    ranked: dict[str, dict[str, list[FollowedWord]]] = {id_: {} for id_ in thoughts}
    for id_, thought in thoughts.items():
        donors = groups.donors_of[id_][:MOST_DONORS]
        candidates = _candidates(thought, [thoughts[donor] for donor in donors], run.chat)
        for giver in [id_, *donors] if donors and len(candidates) > 1 else ():
            ranked[giver][id_] = candidates
    return {
        id_: Cuts(each.trace, np.array(each.cuts)[~each.is_written].tolist(), each.question, own)
        for id_, each in thoughts.items()
        if (own := ranked[id_])
    }


def _candidates(
    thought: CutThought, donors: Sequence[CutThought], chat: Chat
) -> list[FollowedWord]:
    """The final answer, and then the rivals whose first token is theirs alone."""

    def followed(answer: str) -> FollowedWord:
        name = re.sub(r"(?i)^(?:the|an?) +|^[$€£\"'“(]+(?=.)", "", answer)
        return follow(name, chat.vocabulary, chat.encode)._replace(text=answer)

    rivals = thought.question.choices or [each.answer_text for each in donors]
    own, *others = map(followed, dict.fromkeys(filter(None, [thought.answer_text, *rivals])))
    uses = Counter(token for each in (own, *others) for token in each.tokens)
    return [own, *(each for each in others if all(uses[token] == 1 for token in each.tokens))]


def _held_rows(
    readouts: Mapping[str, int], _: Begun, worker: Worker, items: list[Cuts]
) -> Iterator[Update]:
    layers = {**readouts, OUTPUT: worker.model.blocks - 1}
    lenses = [SomeLayers(name, [at], worker.lenses[name].transport) for name, at in layers.items()]
    table = track_words(
        worker.model,
        lenses,
        [each.trace.ids for each in items],
        [[cut - 1 for cut in each.cuts] for each in items],
        [[*{w.text: w for some in e.candidates.values() for w in some}.values()] for e in items],
    )
    rows = []
    for (text, position, lens), some in table.groupby(["text", "position", "lens"], sort=False):
        rank_of, item = dict(zip(some["word"], some["rank"], strict=True)), items[text]
        place = {"question_id": item.question.id, "cut": position + 1, "lens": lens}
        for id_, candidates in item.candidates.items():
            texts = [each.text for each in candidates]
            ranks = [rank_of[each] for each in texts]
            rows.append(place | {"ranked_for": id_, "candidates": texts, "ranks": ranks})
    yield Update(_table(HELD, items, rows))


def _continued_rows(
    study: Study, begun: Begun, worker: Worker, items: list[Cuts]
) -> Iterator[Update]:
    chat, numbers = worker.model.chat, range(FINISHED_CONTINUATIONS)
    places = [(each, *place) for each in items for place in product(each.cuts, numbers)]
    jobs = [
        Job(
            each.trace.ids[:cut],
            # An imported thought may be longer than this model's usual budget.
            max(study.max_new_tokens or 0, len(each.trace.output_ids))
            - (cut - len(each.trace.prompt_ids)),
            seed_for("continued", study.seed, *each.trace.key, cut, number),
        )
        for each, cut, number in places
    ]
    branches, keys = yield from finish_together(worker.model, study, jobs, begun)
    rows = []
    for ((trace, _, question, _), cut, _), branch in zip(places, branches, strict=True):
        output = [*trace.ids[len(trace.prompt_ids) : cut], *branch.output_ids]
        whole = chat.trace(question, 0, trace.prompt_ids, output, branch.ending or "stop")
        place = {"question_id": question.id, "cut": cut}
        rows.append(place | {"output_ids": branch.output_ids, "answer_start": whole.answer_start})
    yield Update(_table(CONTINUED, items, rows), settled=keys)


def _table(part: str, items: Sequence[Cuts], rows: list[dict[str, Any]]) -> pa.Table:
    """A question with no cut gets an empty row, which shows that it has been done."""
    rows += [{"question_id": each.question.id} for each in items if not each.cuts]
    return pa.Table.from_pylist([row | {"experiment": part} for row in rows], RESAMPLING_TRIALS)
