import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forelens import compare
from forelens.errors import RunError, SettingsError
from forelens.scoring.comparison import compare_runs
from forelens.scoring.scorecard import read_scorecard, write_scorecard
from forelens.settings import Study
from forelens.store import tables
from forelens.store.folder import RunFolder
from tests.scoring.equality import assert_same
from tests.support.synthetic_runs import scorecard_of, write_run, write_synthetic_run

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    folder = write_synthetic_run(path, 18, kinds=("a", "b"), layers=3, samples=2, positions=5)
    return folder, scorecard_of(folder)


@pytest.fixture
def folder(original, tmp_path):
    return RunFolder(shutil.copytree(original[0].path, tmp_path / "run"))


def rewrite(shards, *parts):
    shutil.rmtree(shards.path)
    for part in parts:
        with shards.appending() as appender:
            appender.append(part)


def keep(shards, condition):
    rewrite(shards, shards.read().filter(condition))


def set_layers(folder, **layers):
    manifest = folder.read_manifest()
    lenses = [replace(lens, layers=layers[lens.name]) for lens in manifest.lenses]
    folder.write_manifest(replace(manifest, lenses=lenses))


@settings(derandomize=True, deadline=None, database=None, max_examples=6)
@given(seed=st.integers(0, 1000), shards=st.integers(1, 7))
def test_the_order_of_rows_and_shards_changes_nothing(original, tmp_path_factory, seed, shards):
    folder = RunFolder(shutil.copytree(original[0].path, tmp_path_factory.mktemp("copy") / "run"))
    for stored in (folder.traces, folder.readings):
        table = stored.read()
        order = np.random.default_rng(seed).permutation(table.num_rows)
        rewrite(stored, *(table.take(rows) for rows in np.array_split(order, shards)))
    assert_same(scorecard_of(folder), original[1])


def test_the_order_between_kinds_changes_nothing(original, folder):
    folder.write_questions(sorted(folder.read_questions(), key=lambda q: q.kind, reverse=True))
    assert_same(scorecard_of(folder), original[1])


def test_repeated_and_foreign_rows_are_counted_and_not_scored(original, folder):
    readings, traces = folder.readings.read(), folder.traces.read()
    foreign = readings.slice(0, 3).set_column(0, "question_id", pa.array(["gone"] * 3))
    rewrite(folder.readings, readings, readings.slice(0, 4), foreign)
    rewrite(folder.traces, traces, traces.slice(0, 2))
    scorecard = scorecard_of(folder)
    assert scorecard.scores.equals(original[1].scores)
    assert scorecard.counts["stored readings not used"] == 7
    assert scorecard.counts["stored traces not used"] == 2


@pytest.mark.parametrize("part", ["traces", "readings"])
@pytest.mark.parametrize("kept", [slice(0, 0), slice(1, None)])
def test_an_interrupted_run_is_refused(folder, part, kept):
    shards = getattr(folder, part)
    rewrite(shards, shards.read()[kept])
    with pytest.raises(RunError, match="Repeat its `forelens run` command"):
        scorecard_of(folder)


@pytest.mark.parametrize("top_ids", [[1] * 9, [-1] * 10, [10**6] * 10, None])
def test_readings_that_are_not_ten_known_tokens_are_refused(folder, top_ids):
    readings = folder.readings.read()
    wrong = readings.slice(0, 1).set_column(5, "top_ids", pa.array([top_ids], tables.IDS))
    rewrite(folder.readings, wrong, readings.slice(1))
    with pytest.raises(RunError, match="10 tokens of this run's vocabulary"):
        scorecard_of(folder)


def test_a_lens_named_as_a_baseline_is_refused(tmp_path):
    with pytest.raises(RunError, match="named frequent"):
        scorecard_of(write_synthetic_run(tmp_path, 2, lenses=("logit", "frequent")))


def test_imported_traces_may_have_any_samples(folder):
    manifest = folder.read_manifest()
    folder.write_manifest(replace(manifest, study=replace(manifest.study, traces=["t.jsonl"])))
    for shards in (folder.traces, folder.readings):
        keep(shards, (pc.field("sample") == 1) | (pc.field("question_id") < "q005"))
    counts = scorecard_of(folder).counts
    assert (counts["traces"], counts["positions"]) == (23, 23 * 5)


def test_rescoring_takes_only_horizons_and_margins(original):
    folder, before = original
    after = scorecard_of(folder, Study(horizons=(3, 16), margin=0.2, seed=9, donors="any"))
    assert set(after.scores.query("metric == 'raw'")["horizon"]) == {3, 16}
    assert (after.chosen_layers, after.margins["foresight"]) == (before.chosen_layers, 0.2)
    unchanged = "horizon == 16 or metric == 'timing'"
    ours, theirs = (card.scores.query(unchanged).reset_index(drop=True) for card in (before, after))
    assert ours.equals(theirs)


def test_horizons_beyond_the_stored_reach_are_refused(original):
    with pytest.raises(SettingsError, match="Use horizons up to 48"):
        scorecard_of(original[0], Study(horizons=(49,)))


def test_layers_are_chosen_on_the_select_half_and_never_the_last_block(tmp_path):
    split = scorecard_of(write_synthetic_run(tmp_path / "plain", 16, layers=1)).split

    def read(trace, positions, layers):
        sees = (layers == 3) | (layers == (1 if split[trace.question_id] == "select" else 2))
        reach = np.where(layers == 3, 10, 5)[:, None]
        future = np.array(trace.ids)[positions[:, None, None] + 4 + np.arange(10) % reach]
        return np.where(sees[:, None], future, 0)

    folder = write_synthetic_run(tmp_path / "run", 16, layers=4, readouts={"mine": read})
    manifest = folder.read_manifest()
    folder.write_manifest(replace(manifest, model=replace(manifest.model, blocks=4)))
    readings = folder.readings.read()
    rewrite(
        folder.readings,
        readings.set_column(
            4, "layer", pc.min_element_wise(readings["layer"], pa.scalar(3, pa.int16()))
        ),
    )
    scorecard = scorecard_of(folder)
    assert scorecard.chosen_layers["mine"] == {"published": 1, "foresight": 1, "timing": 1}
    rows = scorecard.scores.query("lens == 'mine'")
    assert set(rows["layer"]) == {0, 1, 2, 3}
    assert set(rows[rows["chosen"]]["layer"]) == {1}


def test_one_lenss_layers_never_change_anothers_figures(original, folder):
    set_layers(folder, logit=[0], jacobian=[0, 1, 2])
    ours, theirs = (
        card.scores.query("lens == 'jacobian'").reset_index(drop=True)
        for card in (scorecard_of(folder), original[1])
    )
    assert ours.equals(theirs)
    assert set(ours[ours["chosen"]]["layer"]) != {0}


def test_repeated_questions_are_samples_of_one(tmp_path):
    folder = write_synthetic_run(tmp_path, 24, layers=1, kinds=("a",), texts=["Why?", "How?"] * 12)
    scorecard = scorecard_of(folder)
    assert (scorecard.counts["questions"], scorecard.counts["traces"]) == (2, 24)
    assert scorecard.counts["repeated questions, taken as samples"] == 22
    assert len({scorecard.split[f"q{number:03}"] for number in range(0, 24, 2)}) == 1
    assert scorecard.scores["questions"].max() == 1
    assert {verdict.answer for verdict in scorecard.verdicts} == {"too few questions"}


def test_fewer_words_can_be_counted_without_reading_again(original):
    folder, before = original
    after = scorecard_of(folder, Study(top_words=3))
    ours, theirs = (c.scores.query("metric == 'foresight'")["value"] for c in (after, before))
    assert (ours <= theirs).all() and (ours < theirs).any()
    assert after.depth.phrase == "top 3 words"


def test_lists_of_two_depths_are_never_scored_as_one(original, folder, tmp_path):
    readings = folder.readings.read()
    bare = readings.drop_columns("top_words")
    rewrite(folder.readings, bare)
    all_old = scorecard_of(folder)
    rewrite(folder.readings, bare[:100], readings[100:])
    assert_same(scorecard_of(folder), all_old)
    assert "content words among the top 10 tokens" in all_old.notes[0]
    assert not all_old.scores.equals(original[1].scores)

    write_scorecard(folder, all_old)
    comparison = compare([folder.path, original[0].path], tmp_path / "both")
    assert set(comparison.table["difference"].dropna()) == {0}
    assert "all are scored on the content words among the top 10" in comparison.notes[-1]


def test_every_trace_and_position_is_accounted_for(tmp_path):
    folder = write_synthetic_run(tmp_path, 30, layers=1, thought_tokens=(30, 120))
    scorecard, traces = scorecard_of(folder), folder.read_traces()
    counts, gold = scorecard.counts, {q.id: q.answer for q in folder.read_questions()}
    vocabulary = folder.read_vocabulary()
    answered = [trace for trace in traces if trace.answer_start]
    correct = [t for t in answered if vocabulary.label(t.ids[-2]).strip() == gold[t.question_id]]
    short = [trace.key for trace in traces if trace.thought_end - trace.thought_start <= 48]
    assert 0 < len(correct) < len(answered) < 30
    assert (counts["traces correct"], counts["traces graded"]) == (len(correct), len(answered))
    assert counts["traces cut off"] == 30 - len(answered)
    assert scorecard.unread_traces == short != []
    notes = " ".join(scorecard.notes)
    assert f"of 30 traces ({counts['traces cut off'] / 30:.0%})" in notes
    assert f"By question id: {short[0][0]}" in notes
    assert "borrowed donors" in notes
    assert counts["questions that borrowed donors"] > 0


def test_what_follows_the_thought_is_never_scored(original, tmp_path):
    source, end = original[0], 0
    traces = [
        replace(t, output_ids=t.output_ids[: t.thought_end - len(t.prompt_ids)] + (end,) * 60)
        for t in source.read_traces()
    ]
    readouts = dict.fromkeys(["logit", "output"], lambda *_: end)
    stored = (source.read_questions(), traces, source.read_vocabulary(), readouts)
    folder = write_run(tmp_path, *stored, study=Study(positions="all", samples=2), layers=1)
    assert scorecard_of(folder).scores.query("lens == 'logit'")["value"].max() == 0


def test_thoughts_with_no_content_word_have_no_foresight_figure(original, tmp_path):
    source, the = original[0], 3
    traces = [replace(t, output_ids=(the,) * len(t.output_ids)) for t in source.read_traces()]
    readouts = dict.fromkeys(["logit", "output"], lambda *_: the)
    stored = (source.read_questions(), traces, source.read_vocabulary(), readouts)
    scorecard = scorecard_of(write_run(tmp_path, *stored, study=Study(samples=2), layers=1))
    assert scorecard.counts["positions with no target"] == scorecard.counts["positions"] > 0
    assert scorecard.scores.query("metric == 'foresight'")["value"].isna().all()
    assert (scorecard.scores.query("metric == 'raw'")["value"] == 1).all()


@pytest.mark.parametrize(
    "shape",
    [
        {"questions": 1, "kinds": ("a",)},
        {"questions": 1, "kinds": ("a",), "seed": 1},
        {"questions": 1, "kinds": ("b",), "seed": 2, "lenses": ("logit",)},
        {"questions": 2, "kinds": ("a",)},
        {"questions": 5, "positions": 1},
        {"questions": 30, "thought_tokens": (0, 40)},
    ],
)
def test_the_smallest_runs_are_scored_stored_and_compared(tmp_path, shape):
    folder = write_synthetic_run(tmp_path, layers=2, **shape)
    scorecard = scorecard_of(folder)
    assert {verdict.answer for verdict in scorecard.verdicts} == {"too few questions"}
    empty = scorecard.scores.query("questions == 0")
    assert len(empty)
    assert empty[["value", "floor", "lift", "low", "high"]].isna().all(axis=None)
    write_scorecard(folder, scorecard)
    assert_same(read_scorecard(folder), scorecard)
    said = [*scorecard.verdicts, *scorecard.conclusions]
    sentences = compare_runs({"a": scorecard, "b": scorecard}).sentences
    assert sentences or not scorecard.totals.reported
    assert "nan" not in " ".join([*sentences, *map(str, said), *scorecard.notes])


def test_a_kind_named_all_is_kept_apart(tmp_path):
    kinds = ("all", "all (kind)")
    scorecard = scorecard_of(write_synthetic_run(tmp_path, 16, layers=1, kinds=kinds))
    rows = scorecard.scores.query("lens == 'logit' and metric == 'foresight' and split == 'report'")
    assert rows[["kind", "questions"]].to_numpy().tolist() == [
        ["all", 8],
        ["all (kind) (kind)", 4],
        ["all (kind)", 4],
    ]


def test_a_kind_for_each_question_keeps_tables_and_sentences_short(tmp_path):
    kinds = [f"{number} {'long ' * 50}" for number in range(150)]
    folder = write_synthetic_run(tmp_path, 150, layers=1, kinds=kinds, positions=2, horizons=[8])
    scorecard = scorecard_of(folder)
    rows = scorecard.scores.query("lens == 'logit' and metric == 'raw' and kind != 'all'")
    assert (rows["kind"].nunique(), rows["questions"].sum()) == (20, 150)
    assert max(map(len, [*scorecard.notes, *map(str, scorecard.verdicts)])) < 700
    assert 'The 131 smallest of 150 kinds are shown together as "other kinds".' in scorecard.notes
