"""What users rely on: the documented names and calls, each command's flags, and a run's scores.

A change to this file is a change for users, and needs a line in the changelog.
"""

import inspect
import re
from collections import defaultdict

import pytest

import forelens as fl
from tests.support.command import forelens
from tests.support.instruments import build_instruments

NAMES = """ForelensError Lens Question Results Steerer Study Trace compare fit_future fit_jacobian
    fit_tuned generate load_lens load_model load_questions peek read resample rescore run save_lens
    states steer thinking track"""
POSITIONAL = {
    "run": "study out",
    "steer": "run",
    "thinking": "run",
    "rescore": "run",
    "compare": "runs out",
    "peek": "text model",
    "generate": "model questions",
    "load_model": "model tokenizer",
    "load_questions": "source",
    "fit_jacobian": "model corpus",
    "fit_tuned": "model corpus",
    "load_lens": "source model",
    "resample": "run",
    "read": "model texts lenses",
    "track": "model texts words lenses",
    "states": "model texts",
    "save_lens": "lens path",
    "Steerer": "model lens",
}
PLACE = "--device --trust-remote-code --ray --gpus-per-worker"
SAMPLING = "--seed --max-new-tokens --temperature --top-p --top-k --markers"
SCORING = "--horizons --top-words --margin --published-margin"
COLUMNS = """--sheet --question-column --answer-column --id-column --kind-column --choices-column
    --context-column --system-column"""
FIT = f"--out --model --corpus --prompts --revision --dtype {PLACE}"
FLAGS = {
    "run": f"""--model --lens --out --limit --samples --positions --traces --preset --config
        --donors --revision --dtype {SAMPLING} {SCORING} {COLUMNS} {PLACE}""",
    "steer": f"--limit --only --model --lens {PLACE}",
    "thinking": f"--limit --removals --model --lens {PLACE}",
    "resample": f"--limit --only --model --lens {PLACE}",
    "report": f"--out --pair-by-id {SCORING}",
    "peek": f"""--raw --track --out --model --lens --revision --device --dtype --trust-remote-code
        {SAMPLING}""",
    "questions": f"--json {COLUMNS}",
    "fit jacobian": f"{FIT} --layers",
    "fit tuned": f"{FIT} --tokens",
    "fit future": f"""--out --model --questions --traces --layers --tokens --max-new-tokens --seed
        --revision --dtype {PLACE}""",
}
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lenses": ("logit", "jacobian"),
    "traces": (),
    "samples": 1,
    "positions": None,
    "top_words": 100,
    "seed": 0,
    "horizons": (1, 2, 4, 8, 16, 24, 48),
    "margin": 0.01,
    "published_margin": 0.025,
    "donors": "kind",
    "device": "auto",
    "dtype": "auto",
    "gpus_per_worker": 1,
} | dict.fromkeys(
    ("questions", "revision", "limit", "max_new_tokens", "temperature", "top_p", "top_k", "preset")
)
# Many of the planner's words tie, so sorting them would leave their order to rounding.
UNSORTED = {"top_k": 0, "top_p": 1.0}
# For a table: its length, and the sums of its values and of their intervals' ends.
SCORES = {
    "scores": [828, 310.315, 20.954, 92.773],
    "steering": [112, 13.556, -4.26, 65.372],
    "thinking": [92, 215.0, 183.0, 256.0],
    "lifts": [2.331, -29.278, 73.069, 8.953, 1.789],
    "rows": [26, 2912],
}
BETTER, UNSURE, TOO_FEW = "better", "inconclusive", "too few questions"
ANSWERS = {
    "foresight": ["inconclusive", "yes"],
    "timing": ["inconclusive", "yes"],
    "special lens": [BETTER, UNSURE, BETTER, BETTER, "worse", BETTER, BETTER, UNSURE, BETTER],
    "kinds": ["one kind"] * 2,
    "agreement": ["no"],
    "readability": [TOO_FEW] * 4,
} | {topic: [TOO_FEW] for topic in ("remove", "plant", "swap", "accuracy", "thinking")}


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    folder = build_instruments(tmp_path_factory.mktemp("pinned"))
    model, text = fl.load_model(folder / "planner", device="cpu"), folder / "corpus.txt"
    lens = fl.fit_jacobian(model, [text.read_text()[start:][:2000] for start in (0, 2000)])
    return folder, model, lens


def test_the_public_names():
    assert set(NAMES.split()) <= set(fl.__all__)
    assert all(hasattr(fl, name) for name in fl.__all__)
    from forelens.questions import load_questions

    assert load_questions().questions == fl.load_questions().questions


@pytest.mark.parametrize("name", POSITIONAL)
def test_a_calls_first_arguments(name):
    expected = POSITIONAL[name].split()
    assert list(inspect.signature(getattr(fl, name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags(command):
    shown = re.findall(r"^ +(--[\w-]+)", forelens(*command.split(), "--help").out, re.MULTILINE)
    assert set(FLAGS[command].split()) <= set(shown)


def test_the_settings_and_the_preset():
    assert {name: getattr(fl.Study(), name) for name in SETTINGS} == SETTINGS
    study = fl.Study(preset="replication")
    assert (study.model, study.limit, study.positions) == ("Qwen/Qwen3-8B", 48, 12)
    assert (study.donors, fl.Study(preset="replication", limit=None).limit) == ("any", None)


def test_the_stages_alone(planner, tmp_path):
    folder, model, lens = planner
    (question, *_) = fl.load_questions(folder / "questions.jsonl").questions
    traces = fl.generate(model, [question], samples=2, max_new_tokens=90, seed=1, **UNSORTED)
    readings = fl.read(model, traces, ["logit", lens], positions="all")
    assert (len(readings), sum(traces[1].output_ids)) == (574, 32403)
    columns = "question_id sample position lens layer top_ids top_logits top_words text token"
    assert " ".join(readings) == columns

    word = model.chat.vocabulary.label(readings["top_ids"].iloc[0][0])
    seen = fl.peek(question.text, model, track=word, lenses=[lens], max_new_tokens=30)
    assert " ".join(seen.ranks) == "word lens layer position rank log_prob first_token_only"
    fl.save_lens(lens, tmp_path / "lens.pt")
    steerer = fl.Steerer(model, lens=fl.load_lens(tmp_path / "lens.pt"))
    scores = steerer.score(traces[0].ids, steerer.remove(word, layers=lens.layers, dose=0.5))
    assert " ".join(scores) == "token unedited edited change"


def test_a_small_runs_scores(planner, tmp_path):
    folder, model, lens = planner
    settings = {"limit": 26, "max_new_tokens": 120, "lenses": ["logit"], **UNSORTED}
    settings |= {"positions": 16, "top_words": 10}
    study = fl.Study(questions=folder / "questions.jsonl", **settings)
    results = fl.run(study, tmp_path / "run", lenses=[lens], model=model)
    results = fl.steer(results, limit=3, model=model, lenses=[lens])
    results = fl.thinking(results.path, limit=3, removals=True, model=model, lenses=[lens])

    found = {
        name: [len(table), *table[["value", "low", "high"]].sum().round(3).tolist()]
        for name in ("scores", "steering", "thinking")
        for table in [getattr(results, name)]
    }
    found["lifts"] = results.scores.groupby("metric")["lift"].sum().round(3).tolist()
    found["rows"] = [len(results.traces), len(results.readings)]
    for name, values in found.items():
        assert values == pytest.approx(SCORES[name], abs=2e-3), name
    answers = defaultdict(list)
    for verdict in results.verdicts:
        answers[verdict.topic].append(verdict.answer)
    assert answers == ANSWERS
    assert fl.rescore(results, horizons=[1, 8], margin=0.02).study.horizons == (1, 8)
    assert fl.compare([results, results.path], tmp_path / "both").report_path.exists()
