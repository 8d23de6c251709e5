"""Going on in a folder computes only what is missing, and never mixes results."""

import errno
import json
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

import forelens as fl
from forelens.lenses.jacobian import JacobianLens
from forelens.pipeline import study as study_module
from forelens.pipeline import thoughts
from forelens.pipeline.fit import checkpoint_for
from forelens.store import tables
from forelens.store.folder import RunFolder
from forelens.store.resume import with_kept_settings
from tests.support.command import forelens
from tests.support.faults import (
    assert_same_run,
    counting_calls,
    in_small_steps,
    snapshot,
    succeed,
    tiny_fit,
    tiny_study,
    write_corpus,
)
from tests.support.tiny_models import CHATML, save_tiny_model, tiny_tokenizer

PROMPT = "lenses/jacobian.py:_jacobians"


@pytest.fixture(scope="module", autouse=True)
def small_steps():
    with in_small_steps():
        yield


@pytest.fixture(scope="module")
def whole(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "run"
    succeed(*tiny_study(model_folder, out))
    return out


@pytest.fixture
def out(whole, tmp_path):
    """A finished run to tamper with."""
    return shutil.copytree(whole, tmp_path / "run")


@pytest.fixture
def work(monkeypatch):
    """The traces that are thought, and the (trace, lens) pairs that are read."""
    done, think, read = {"thought": [], "read": []}, thoughts.think, study_module.read_in_groups

    def thinking(model, study, wanted, begun):
        done["thought"] += [(question.id, sample) for question, sample in wanted]
        return think(model, study, wanted, begun)

    def reading(model, lenses, traces, *rest):
        done["read"] += [(trace.key, lens.name) for trace in traces for lens in lenses]
        return read(model, lenses, traces, *rest)

    monkeypatch.setattr(thoughts, "think", thinking)
    monkeypatch.setattr(study_module, "read_in_groups", reading)
    return done


def random_lens(path, seed=0):
    drawn = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed))
    fl.save_lens(JacobianLens(dict(enumerate(drawn))), path)
    return f"mine={path}"


def keys(out):
    return {trace.key for trace in RunFolder(out).read_traces()}


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def assert_refused(arguments, folder, *phrases):
    before = snapshot(folder)
    outcome = forelens(*arguments)
    assert outcome.status == 1
    for phrase in phrases:
        assert phrase in outcome.err
    assert snapshot(folder) == before


def test_a_finished_run_computes_nothing(model_folder, whole, out, work):
    succeed(*tiny_study(model_folder, out))
    assert work == {"thought": [], "read": []}
    assert_same_run(out, whole)


@pytest.mark.parametrize(
    "more", [("--limit", 16), ("--limit", 16, "--donors", "any"), ("--samples", 2)]
)
def test_more_traces_cost_only_themselves(model_folder, whole, out, tmp_path, work, more):
    succeed(*tiny_study(model_folder, out, *more))
    added = keys(out) - keys(whole)
    assert len(added) == 8
    assert sorted(work["thought"]) == sorted(added)
    assert {key for key, _ in work["read"]} <= added

    succeed(*tiny_study(model_folder, tmp_path / "fresh", *more))
    assert_same_run(out, tmp_path / "fresh", batched_alike=False)


def test_another_lens_costs_only_its_readings(model_folder, out, tmp_path, work):
    lens = random_lens(tmp_path / "lens.safetensors")
    succeed(*tiny_study(model_folder, out, "--lens", lens))
    assert not work["thought"]
    assert {name for _, name in work["read"]} == {"mine"}

    succeed(*tiny_study(model_folder, tmp_path / "fresh", "--lens", lens))
    assert_same_run(out, tmp_path / "fresh", batched_alike=False)


def test_new_traces_are_read_by_the_lenses_that_the_run_has(model_folder, out, tmp_path, work):
    file = tmp_path / "lens.safetensors"
    succeed(*tiny_study(model_folder, out, "--lens", random_lens(file)))
    work["read"].clear()
    succeed(*tiny_study(model_folder, out, "--limit", 9))
    assert {name for _, name in work["read"]} == {"logit", "mine", "output"}

    file.unlink()
    succeed(*tiny_study(model_folder, out))
    assert_refused(tiny_study(model_folder, out, "--limit", 10), out, "needs its lens mine")


def test_a_lens_that_read_nothing_binds_nobody(model_folder, whole, out, tmp_path):
    lens = random_lens(tmp_path / "lens.safetensors")
    with mock.patch.object(study_module, "read_in_groups", side_effect=fl.ForelensError("Stop.")):
        assert forelens(*tiny_study(model_folder, out, "--lens", lens)).status == 1
    (tmp_path / "lens.safetensors").unlink()
    succeed(*tiny_study(model_folder, out))
    assert_same_run(out, whole)


def test_settings_that_gave_no_trace_bind_nobody(model_folder, whole, tmp_path):
    with mock.patch.object(thoughts, "think", side_effect=fl.ForelensError("Stop.")):
        assert forelens(*tiny_study(model_folder, tmp_path / "run", "--seed", 5)).status == 1
    succeed(*tiny_study(model_folder, tmp_path / "run", "--seed", 0))
    assert_same_run(tmp_path / "run", whole)


def test_a_run_keeps_the_settings_that_it_was_begun_with(model_folder, tmp_path, work):
    file, out = tmp_path / "questions.csv", tmp_path / "run"
    file.write_text("question\n" + "".join(f"What is {n} squared?\n" for n in range(6)))
    flags = ("--dtype", "bfloat16", "--seed", 3, "--temperature", 0.9, "--margin", 0.2)
    lens = ("--lens", random_lens(tmp_path / "lens.safetensors"))
    with mock.patch.object(thoughts, "think", side_effect=fl.ForelensError("Stop.")):
        assert forelens(*tiny_study(model_folder, out, file, *flags, *lens)).status == 1
    begun = RunFolder(out).read_manifest().study

    outcome = succeed("run", "--out", out, "--limit", 4)
    assert outcome.err.count(f"Model: {model_folder}, on ") == 1
    assert fl.Results.load(out).study == replace(begun, limit=4, device="auto")
    assert {name for _, name in work["read"]} == {"logit", "mine", "output"}
    assert fl.run(fl.Study(margin=0.3), out).study == replace(
        begun, limit=None, device="auto", margin=0.3
    )
    assert len(keys(out)) == 6


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--seed", 1), "seed was 0 and is now 1"),
        (("--positions", "all"), "positions was 3 and is now all"),
        (("--max-new-tokens", 31), "max_new_tokens was 28 and is now 31"),
        (("--temperature", 0.123), "temperature was"),
        (("--top-p", 0.123), "top_p was"),
        (("--top-k", 3), "top_k was"),
        (("--markers", "<a>", "</a>"), "markers was"),
        (("--horizons", "1,25"), "the largest horizon was"),
        (("--dtype", "bfloat16"), "dtype was float32 and is now bfloat16"),
    ],
)
def test_a_changed_setting_is_refused_by_name(model_folder, out, flags, named):
    assert_refused(tiny_study(model_folder, out, *flags), out, named, "another --out")


def test_naming_a_file_or_a_preset_again_keeps_the_settings_given_with_it():
    begun = fl.Study(
        preset="replication", model="mine", donors="kind", questions="a.xlsx", sheet="B"
    )
    again = with_kept_settings(begun, fl.Study(preset="replication", questions="a.xlsx"))
    assert (again.model, again.donors, again.sheet, again.limit) == ("mine", "kind", "B", 48)
    assert with_kept_settings(begun, fl.Study(questions="other.xlsx")).sheet is None
    assert with_kept_settings(fl.Study(), fl.Study(preset="replication")).positions == 12


def test_a_call_with_a_loaded_lens_resumes_before_any_reading(model_folder, tmp_path):
    random_lens(tmp_path / "lens.safetensors")
    lens = fl.load_lens(tmp_path / "lens.safetensors")
    settings = {"model": model_folder, "limit": 4, "max_new_tokens": 60}
    stopped = mock.patch.object(study_module, "_store_readings", side_effect=KeyboardInterrupt)
    with stopped, pytest.raises(KeyboardInterrupt):
        fl.run(fl.Study(**settings, lenses=["logit"]), tmp_path / "run", lenses=[lens])
    resumed = fl.run(fl.Study(**settings), tmp_path / "run", lenses=[lens])
    assert resumed.study.lenses == ("logit", "jacobian")


def test_a_model_is_known_by_its_contents(model_folder, whole, out, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    assert_refused(tiny_study(other, out), out, "weights")
    reworded = tiny_tokenizer("Be brief. " + CHATML)
    other = save_tiny_model(tmp_path / "reworded", tokenizer=reworded)
    assert_refused(tiny_study(other, out), out, "chat template")

    succeed(*tiny_study(shutil.copytree(model_folder, tmp_path / "moved"), out))
    assert_same_run(out, whole)


def test_another_lens_under_the_same_name_is_refused(model_folder, out, tmp_path):
    file = tmp_path / "lens.safetensors"
    succeed(*tiny_study(model_folder, out, "--lens", random_lens(file)))
    changed = random_lens(file, seed=1)
    assert_refused(tiny_study(model_folder, out, "--lens", changed), out, "the lens mine is not")
    assert_refused(tiny_study(model_folder, out, "--limit", 9), out, "the lens mine is not")


@pytest.mark.parametrize(
    ("torn", "named"), [(False, "the text of question b"), (True, "its question b")]
)
def test_a_changed_question_is_refused(model_folder, tmp_path, torn, named):
    file, out = tmp_path / "questions.csv", tmp_path / "run"
    file.write_text("id,question\na,Why is the sky blue?\nb,What is rain?\n")
    succeed(*tiny_study(model_folder, out, file))
    file.write_text("id,question\na,Why is the sky blue?\nb,What is snow?\n")
    if torn:
        cut_short(out / "questions.parquet")
    assert_refused(tiny_study(model_folder, out, file), out, named)


def test_changed_imported_traces_are_refused(model_folder, whole, out, tmp_path):
    assert_refused(tiny_study(model_folder, out, "--traces", whole), out, "the source of traces")
    imported, other = tmp_path / "imported", tmp_path / "other"
    for _ in range(2):
        succeed(*tiny_study(model_folder, imported, "--traces", whole))
    assert_same_run(imported, whole)
    succeed(*tiny_study(model_folder, other, "--seed", 1))
    assert_refused(tiny_study(model_folder, imported, "--traces", other), imported, "the trace of")


@pytest.mark.parametrize(
    "name",
    [
        "traces/part-000002.parquet",
        "readings/part-000001.parquet",
        "questions.parquet",
        "vocabulary.parquet",
    ],
)
@pytest.mark.parametrize("damage", [cut_short, os.unlink])
def test_a_lost_file_is_made_again(model_folder, whole, out, work, name, damage):
    damage(out / name)
    if damage is cut_short:
        assert_refused(["report", out], out, name, "again")
    succeed(*tiny_study(model_folder, out))
    assert_same_run(out, whole, batched_alike=False)
    assert len(work["thought"]) == (4 if name.startswith("traces") else 0)


def test_a_redone_trace_is_not_scored_with_its_old_readings(model_folder, whole, out):
    """In bf16, a trace can come out otherwise in another batch."""
    folder = RunFolder(out)
    lost = folder.traces.files()[0]
    traces = tables.to_records(next(folder.traces.tables()), fl.Trace)
    lost.unlink()
    with folder.traces.appending() as appender:
        reversed_ = [replace(trace, output_ids=trace.output_ids[::-1]) for trace in traces]
        appender.append(tables.to_table(reversed_, tables.TRACES))
    shutil.rmtree(folder.readings.path)
    succeed(*tiny_study(model_folder, out))

    cut_short(folder.traces.files()[-1])
    succeed(*tiny_study(model_folder, out))
    assert_same_run(out, whole, batched_alike=False)


def full_disk(after):
    """Let `after` files be written, and no more."""
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return mock.patch("os.fsync", side_effect=[None] * after + [full] * 9)


def count_writes(arguments):
    with mock.patch("os.fsync") as fsync:
        succeed(*arguments)
    return fsync.call_count


def test_the_disk_may_fill_at_any_write(model_folder, whole, tmp_path):
    writes = count_writes(tiny_study(model_folder, tmp_path / "counted"))
    for allowed in [*range(4), *range(4, writes - 1, 11), writes - 1]:
        arguments = tiny_study(model_folder, tmp_path / str(allowed))
        with full_disk(allowed):
            outcome = forelens(*arguments)
        assert outcome.status == 1
        assert "No space left on device. Finished work is kept" in outcome.err
        assert not list(tmp_path.rglob("*.partial"))
        succeed(*arguments)
        assert_same_run(tmp_path / str(allowed), whole)


def test_half_written_scores_are_not_mixed_with_the_old(out):
    with full_disk(after=1):
        assert forelens("report", out, "--horizons", "2").status == 1
    with pytest.raises(fl.ForelensError, match="forelens report"):
        fl.Results.load(out)


def test_a_second_writer_is_refused(model_folder, out):
    with RunFolder(out).writing():
        for arguments in (tiny_study(model_folder, out), ["report", out]):
            assert_refused(arguments, out, "Another forelens process")


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "traces/part-000001.parquet"])
def test_a_folder_that_is_not_ours_is_left_alone(model_folder, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    for out in (tmp_path, tmp_path / name):
        assert_refused(tiny_study(model_folder, out), tmp_path, "forelens", "another")
    assert not (tmp_path / ".lock").exists()


def test_a_newer_run_asks_for_an_upgrade(model_folder, out):
    manifest = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(manifest | {"format_version": 99, "study": None}))
    for arguments in (tiny_study(model_folder, out), ["report", out]):
        assert_refused(arguments, out, "format version 99", "Upgrade")


def test_a_moved_run_reports_without_its_model(model_folder, whole, tmp_path):
    model = shutil.copytree(model_folder, tmp_path / "model")
    succeed(*tiny_study(model, tmp_path / "run"))
    shutil.rmtree(model)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for name in ("scores.csv", "report.html"):
        (moved / name).unlink()
    succeed("report", moved)
    assert (moved / "report.html").exists()
    assert_same_run(moved, whole)


@pytest.fixture
def fit(model_folder, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt")

    def arguments(kind, name, *flags):
        return tiny_fit(kind, model_folder, corpus, tmp_path / name, *flags)

    return arguments


@pytest.mark.parametrize(("kind", "new_prompts"), [("jacobian", 2), ("tuned", 0)])
def test_a_fit_extends_to_more_prompts(fit, tmp_path, kind, new_prompts):
    succeed(*fit(kind, "grown.safetensors", "--prompts", 2))
    with counting_calls([PROMPT]) as calls:
        succeed(*fit(kind, "grown.safetensors"))
    assert calls[PROMPT] == new_prompts
    succeed(*fit(kind, "fresh.safetensors"))
    grown, fresh = (fl.load_lens(tmp_path / f"{name}.safetensors") for name in ("grown", "fresh"))
    assert grown.provenance == fresh.provenance
    torch.testing.assert_close(grown.matrices, fresh.matrices, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "other"), [("jacobian", "tuned"), ("tuned", "jacobian")])
def test_a_changed_fit_is_refused_by_name(fit, tmp_path, kind, other):
    model = save_tiny_model(tmp_path / "other", seed=1)
    corpus = write_corpus(tmp_path / "other.txt", start=1)
    succeed(*fit(kind, "lens.pt", "--prompts", 3))
    for flags, named in [
        (("--model", model), "weights"),
        (("--dtype", "bfloat16"), "dtype was float32"),
        (("--corpus", corpus), "the corpus is not"),
        (("--prompts", 2), "already holds 3 prompts"),
    ]:
        assert_refused(fit(kind, "lens.pt", *flags), tmp_path, named)
    assert_refused(fit(other, "lens.pt"), tmp_path, f"the kind of lens was {kind}")


def test_a_fit_keeps_its_layers_and_dtype(fit, tmp_path):
    succeed(*fit("jacobian", "lens.pt", "--prompts", 2, "--layers", "1:", "--dtype", "bfloat16"))
    assert_refused(fit("jacobian", "lens.pt", "--layers", "0,2"), tmp_path, "layers was [1, 2]")
    succeed(*fit("jacobian", "lens.pt"))
    lens = fl.load_lens(tmp_path / "lens.pt")
    assert lens.layers == [1, 2]
    assert (lens.provenance["n_prompts"], lens.provenance["dtype"]) == (4, "bfloat16")


def test_a_fit_on_neighbouring_passages_is_not_extended(fit, model_folder, tmp_path):
    text = (tmp_path / "corpus.txt").read_text()
    neighbours = [text[start : start + 2000].strip() for start in (0, 2000, 4000)]
    fl.fit_jacobian(model_folder, neighbours, out=tmp_path / "lens.pt", device="cpu")
    assert_refused(fit("jacobian", "lens.pt"), tmp_path, "neighbouring passages")


def zero_the_middle(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2 : len(contents) // 2 + 512] = bytes(512)
    file.write_bytes(contents)


@pytest.mark.parametrize("damage", [cut_short, zero_the_middle, lambda file: file.write_text("")])
def test_a_torn_checkpoint_starts_the_fit_again(fit, tmp_path, damage):
    out, arguments = tmp_path / "lens.pt", fit("jacobian", "lens.pt")
    succeed(*arguments)
    expected = fl.load_lens(out).matrices
    out.unlink()
    damage(tmp_path / "lens.pt.checkpoint.pt")
    assert "is damaged" in succeed(*arguments).err
    torch.testing.assert_close(fl.load_lens(out).matrices, expected, rtol=0, atol=0)


def test_a_fit_goes_on_after_a_full_disk(fit, tmp_path):
    writes = count_writes(fit("jacobian", "whole.pt"))
    expected = fl.load_lens(tmp_path / "whole.pt").matrices
    for allowed in range(writes):
        arguments = fit("jacobian", f"{allowed}.pt")
        with full_disk(allowed):
            assert "No space left on device" in forelens(*arguments).err
        with counting_calls([PROMPT]) as calls:
            succeed(*arguments)
        assert calls[PROMPT] == 4 - allowed
        found = fl.load_lens(tmp_path / f"{allowed}.pt").matrices
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["params.pt", "params.pt.checkpoint.pt", "config.json"])
@pytest.mark.parametrize(
    "write", [lambda file: file.write_text("{}"), lambda file: torch.save({"a": 1}, file)]
)
def test_a_fit_overwrites_nothing_of_anyone_else(fit, tmp_path, name, write):
    write(tmp_path / name)
    assert_refused(fit("tuned", "params.pt"), tmp_path, f"{name} exists", "left alone")


def test_a_newer_checkpoint_asks_for_an_upgrade(fit, tmp_path):
    torch.save({"provenance": {"format_version": 99}}, tmp_path / "lens.pt.checkpoint.pt")
    assert_refused(fit("jacobian", "lens.pt"), tmp_path, "newer forelens", "Upgrade")


def test_a_second_fit_of_the_same_file_is_refused(fit, tmp_path):
    with checkpoint_for(tmp_path / "lens.pt"):
        assert_refused(fit("jacobian", "lens.pt"), tmp_path, "Another forelens process")


def test_a_forgotten_question_file_does_not_add_the_bank(model_folder, tmp_path):
    (tmp_path / "own.txt").write_text("Why?\nHow?\n")
    arguments = tiny_study(model_folder, tmp_path / "run")
    succeed(*arguments, tmp_path / "own.txt")
    succeed(*arguments)
    assert [q.text for q in RunFolder(tmp_path / "run").read_questions()] == ["Why?", "How?"]
