"""What the command does with its flags, and with a user's mistakes."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import forelens as fl
from forelens.errors import SettingsError
from forelens.lenses.reading import all_states
from forelens.settings import read_config
from tests.support.command import forelens, forelens_process
from tests.support.faults import succeed, tiny_fit, write_corpus


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    (folder / "study.toml").write_text("limit = 8\nseed = 5\nmax_new_tokens = 70\npositions = 4")
    outcome = forelens(
        *("run", "--config", folder / "study.toml", "--seed", 0, "--top-k", 0),
        *("--model", model_folder, "--lens", "logit", "--out", folder / "run"),
    )
    assert outcome.status == 0, outcome.err
    return folder / "run", outcome


def test_results_go_to_standard_output_and_progress_to_standard_error(finished):
    _, (_, out, err) = finished
    assert "Too few questions" in out
    assert "Thinking 8/8" in err
    assert "Thinking 8/8" not in out


def test_flags_override_the_file_and_every_setting_is_recorded(finished):
    study = json.loads((finished[0] / "run.json").read_text())["study"]
    expected = {"limit": 8, "seed": 0, "temperature": 0.6, "top_p": 0.95, "top_k": 0}
    assert study.items() >= expected.items()


def test_python_gives_the_same_numbers(finished, model_folder, tmp_path):
    settings = {"limit": 8, "max_new_tokens": 70, "positions": 4, "top_k": 0}
    results = fl.run(fl.Study(model=model_folder, lenses=["logit"], **settings), tmp_path)
    pd.testing.assert_frame_equal(results.scores, fl.Results.load(finished[0]).scores)
    assert results.scores["value"].max() > 0


def test_the_stages_alone_give_the_runs_readings(finished, model_folder):
    results, model = fl.Results.load(finished[0]), fl.load_model(model_folder)
    asked = [q for q in fl.load_questions().questions if q.id in results.scorecard.split]
    traces = fl.generate(model, asked, max_new_tokens=70, top_k=0)
    readings = fl.read(model, traces, ["logit"], positions=4)

    def tops(frame):
        return {(r.question_id, r.position, r.layer): list(r.top_ids) for r in frame.itertuples()}

    assert tops(readings) == tops(results.readings)


def test_peek_reads_every_position_and_ranks_a_word(model_folder):
    seen = fl.peek("Why?", model_folder, lenses=["logit"], track="the", max_new_tokens=12)
    readings = seen.readings.to_pandas().set_index(["lens", "layer", "position"])
    assert len(readings) == len(seen.ranks) == 12 * 4
    for row in seen.ranks.itertuples():
        top = readings["top_ids"][row.lens, row.layer, row.position]
        assert (row.rank <= 10) == any(
            seen.vocabulary.label(t).strip().lower() == "the" for t in top
        )


def test_help_and_finished_runs_need_no_torch(finished):
    assert not {"torch", "pandas"} & imported_by("import forelens.cli")
    opened = f"import forelens\nforelens.Results.load({str(finished[0])!r}).readings"
    assert "torch" not in imported_by(opened)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --limit 0", "limit must be a whole number"),
        ("run --positions many", "positions"),
        ("run --horizons 1,x", "whole numbers"),
        ("run --preset other", "replication"),
        ("run --temperature -1", "temperature"),
        ("run --dtype int8", "bfloat16"),
        ("run --config absent.toml", "absent.toml"),
        ("run --model MODEL", "forelens fit jacobian --model"),
        ("run --model MODEL --lens absent.pt", "no lens file"),
        ("run --model MODEL --lens logit,jacobian", "one --lens for each"),
        ("run --model ./misspelt", "Check the model's name"),
        ("run MODEL --model MODEL --lens logit", "folder goes after --out"),
        ("run --model MODEL --lens logit --device tpu", "not available"),
        ("run absent.csv --model MODEL --lens logit", "no question file"),
        ("peek Why? --model MODEL --lens logit --raw --seed 1", "leave out seed"),
        ("fit jacobian --model MODEL --corpus absent.txt --out lens.pt", "no corpus"),
        ("report .", "not a forelens run"),
        ("steer absent", "not a forelens run"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_nothing_behind(
    arguments, cause, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, out, err = forelens(*(model_folder if a == "MODEL" else a for a in arguments.split()))
    assert (status > 0, out) == (True, "")
    assert cause in err
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.parametrize("command", ["peek", "jacobian", "tuned"])
def test_a_printed_path_is_inert(command, model_folder, tmp_path):
    out = tmp_path / "a\x1b]0;b\x07"
    if command == "peek":
        flags = ("--model", model_folder, "--lens", "logit", "--max-new-tokens", 2, "--out", out)
        outcome = succeed("peek", "Why?", *flags)
    else:
        outcome = succeed(*tiny_fit(command, model_folder, write_corpus(tmp_path / "c.txt"), out))
    assert r"a\x1b]0;b\x07" in outcome.out
    assert "\x1b" not in outcome.out + outcome.err


def test_an_unknown_setting_is_refused(tmp_path):
    (tmp_path / "study.toml").write_text("limt = 3")
    with pytest.raises(SettingsError, match="unknown settings: limt"):
        read_config(tmp_path / "study.toml")


def test_a_real_question_file_is_shown_one_object_a_line(public_data):
    status, out, _ = forelens_process("questions", public_data / "gsm8k-200.jsonl", "--json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (status, len(rows), list(rows[0])) == (
        0,
        200,
        ["id", "kind", "question", "answer", "messages"],
    )
    assert rows[0]["answer"] == "18"


@pytest.mark.real_model
def test_the_shipped_lens_belongs_to_the_default_model_and_reads_a_fact(smollm2):
    steerer = fl.Steerer(smollm2)
    assert steerer.lens.provenance["n_prompts"] >= 50
    ids = smollm2.chat.encode_document("Fact: The capital of the country called France is")
    states = all_states(smollm2, [ids], [[len(ids) - 1]], steerer.lens.layers)
    best = [
        smollm2.head.top(steerer.lens.transport(state, layer), 1)[1].item()
        for layer, state in states.items()
    ]
    assert smollm2.chat.encode(" Paris")[0] in best


def test_a_question_file_in_place_of_a_study_is_refused():
    with pytest.raises(SettingsError, match=r"Study\(questions="):
        fl.run("questions.csv")


def test_results_can_be_scored_again_like_their_folder(finished):
    results = fl.Results.load(finished[0])
    pd.testing.assert_frame_equal(fl.rescore(results).scores, results.scores)


def test_a_run_that_grows_from_a_second_file_names_both(model_folder, tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.csv").write_text(f"id,question\n{name},Why {name}?\n")
        study = fl.Study(
            model=model_folder, questions=tmp_path / f"{name}.csv", lenses="logit", max_new_tokens=4
        )
        results = fl.run(study, tmp_path / "run")
    assert len(results.traces) == 2
    assert Path(results.study.questions).name == "second.csv"
    assert "Some of the questions came from first.csv." in results.manifest.notes
