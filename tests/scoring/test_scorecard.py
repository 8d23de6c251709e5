import csv
import json
import math
from dataclasses import replace

import pandas as pd
import pytest

from forelens.errors import RunError
from forelens.records import Verdict
from forelens.scoring.scorecard import Findings, read_scorecard, write_scorecard
from tests.scoring.equality import assert_same
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run

KINDS = ("NA", "007", "=1+1", "'=1+1", "北京,\n\u2028", "")


@pytest.fixture
def run(tmp_path):
    folder = write_synthetic_run(tmp_path, 12, layers=1, kinds=KINDS, positions=3, horizons=[8])
    effects = pd.DataFrame({"direction": ["=cmd", "None"], "value": [-0.5, math.nan]})
    findings = Findings(
        effects, [Verdict("remove", "yes", "It does.", value=-0.5)], {"n": 1}, ["."]
    )
    scorecard = replace(scorecard_of(folder), experiments={"steering": findings})
    write_scorecard(folder, scorecard)
    return folder, scorecard


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_scorecard_comes_back_as_it_was_written(run):
    folder, scorecard = run
    assert set(scorecard.scores["kind"]) == {"all", *KINDS}
    assert_same(read_scorecard(folder), scorecard)


def test_spreadsheets_hold_no_formula_and_leave_missing_cells_empty(run):
    folder, _ = run
    rows = rows_of(folder.path / "scores.csv")
    assert list(rows[0])[:13] == [
        *("lens", "layer", "split", "kind", "metric", "horizon"),
        *("value", "floor", "lift", "low", "high", "positions", "questions"),
    ]
    assert {row["kind"] for row in rows} == {"all", *KINDS} - {"=1+1"}
    assert {(row["lens"], row["layer"]) for row in rows} == {
        *[("logit", "0"), ("jacobian", "0"), ("output", "1")],
        *[("next-token", ""), ("frequent", "")],
    }
    assert {row["low"] for row in rows if row["questions"] == "1"} == {""}
    assert rows_of(folder.path / "steering.csv")[0] == {"direction": "'=cmd", "value": "-0.5"}


def test_the_summary_is_strict_json(run):
    folder, scorecard = run
    unknown = Verdict("remove", "too few questions", "Unknown.", value=math.nan)
    write_scorecard(folder, replace(scorecard, verdicts=[unknown]))
    summary = json.loads((folder.path / "summary.json").read_text(encoding="utf-8"))
    assert summary["verdicts"][0]["value"] is None
    for name in ("split", "chosen_layers", "counts"):
        assert summary[name] == getattr(scorecard, name)


@pytest.mark.parametrize("name", ["summary.json", "scorecard/lags.parquet"])
@pytest.mark.parametrize("content", [None, "", "[]", "{}"])
def test_missing_or_damaged_scores_name_the_remedy(run, name, content):
    file = run[0].path / name
    file.unlink()
    if content is not None:
        file.write_text(content)
    with pytest.raises(RunError, match="forelens report"):
        read_scorecard(run[0])
