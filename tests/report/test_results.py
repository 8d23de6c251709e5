import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

from forelens import compare
from forelens.console import printable
from forelens.errors import RunError
from forelens.report.content import palette_for
from forelens.report.plots import Axis, bars, export_charts, lines, noted
from forelens.report.results import Results
from forelens.scoring.scorecard import write_scorecard
from tests.report.samples import HOSTILE_NAMES
from tests.support.browser import opened
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run


def test_loaded_results_equal_those_that_were_written(results):
    loaded = Results.load(results.path)
    assert (loaded.study, loaded.verdicts) == (results.study, results.verdicts)
    assert loaded.verdicts[-1].topic == "thinking"
    pd.testing.assert_frame_equal(loaded.scores, results.scores)
    pd.testing.assert_frame_equal(loaded.steering, results.steering)
    assert len(loaded.traces) == 48
    assert len(loaded.readings) == 48 * 16 * (2 * 5 + 1)
    assert "48 questions" in repr(loaded)


def test_loading_gives_the_horizons_and_margin_of_the_last_scoring(tmp_path):
    folder = write_synthetic_run(tmp_path, 4)
    study = replace(folder.read_manifest().study, horizons=(3, 9), margin=0.2)
    write_scorecard(folder, scorecard_of(folder, study))
    loaded = Results.load(tmp_path)
    assert loaded.study == study
    assert loaded.steering is loaded.thinking is None


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(RunError, match="not a forelens run"):
        Results.load(tmp_path)


def test_loading_and_printing_need_no_model_or_chart_library(results):
    script = (
        "import sys; from forelens import Results; from forelens.report import terminal;"
        "terminal.print_results(Results.load(sys.argv[1]));"
        "print({'torch', 'transformers', 'vl_convert'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, results.path], text=True)
    assert printed.endswith("set()\n")


def test_every_chart_on_the_page_is_exported(results):
    page = results.report_path.read_text(encoding="utf-8")
    svgs = [file.read_text(encoding="utf-8") for file in (results.path / "charts").glob("*.svg")]
    # The slider's two panels are exported at one horizon, and are not SVG on the page.
    assert sum(svg in page for svg in svgs) == page.count("<svg") == len(svgs) - 2
    pngs = [file.read_bytes() for file in (results.path / "charts").glob("*.png")]
    assert [png[:4] for png in pngs] == [b"\x89PNG"] * len(svgs)


def test_hostile_names_are_text_in_an_exported_chart(hostile):
    chart = ElementTree.parse(hostile.path / "charts" / "kinds-raw.svg")
    assert set(map(printable, HOSTILE_NAMES)) <= set(chart.getroot().itertext())


def test_a_character_that_xml_forbids_is_spelled_out(tmp_path):
    rows = noted(pd.DataFrame({"series": ["a\uffff"], "value": 0.5, "low": 0.4, "high": 0.6}))
    chart = bars("odd", rows, palette_for(rows["series"]), "b\ufffe", "", Axis())
    export_charts([chart], tmp_path)
    texts = set(ElementTree.parse(tmp_path / "charts" / "odd.svg").getroot().itertext())
    assert {"a\\uffff", "b\\ufffe"} <= texts


def drawn(chart, folder):
    export_charts([chart], folder)
    return ElementTree.parse(folder / "charts" / f"{chart.name}.svg").getroot()


def test_long_names_stay_apart_and_a_missing_value_is_not_zero(tmp_path):
    names = [
        f"{'a long name ' * 4}{middle}{' of a lens' * 4}{end}" for middle, end in ("ax", "bx", "ay")
    ]
    rows = noted(
        pd.DataFrame({"series": names, "value": [0, None, 0.5], "low": None, "high": None})
    )
    chart = bars(
        "long", rows.astype({"low": float, "high": float}), palette_for(names), "", "", Axis()
    )
    texts = [text.strip() for text in drawn(chart, tmp_path).itertext()]
    assert len({text for text in texts if text.startswith("a long")}) == 3
    assert {"0.000", "n/a", "0.500"} <= set(texts)
    assert chart.figures.to_numpy().tolist() == [
        [n, f] for n, f in zip(names, rows["note"], strict=True)
    ]


def test_intervals_at_a_few_doses_stand_side_by_side(tmp_path):
    rows = pd.DataFrame(
        {"series": [*"aabb"], "dose": [0, 1] * 2, "value": 0.5, "low": 0, "high": 1}
    )
    root = drawn(lines("doses", noted(rows), palette_for("ab"), "", "", Axis(), "dose"), tmp_path)
    marks = [each for each in root.iter() if "role-mark" in each.get("class", "")]
    assert not any("mark-area" in each.get("class") for each in marks)
    whiskers = next(each for each in marks if "mark-rule" in each.get("class"))
    assert len({each.get("transform") for each in whiskers}) == 4


def test_a_lens_keeps_its_colour_in_other_company():
    few, many = palette_for(["logit", "jacobian"]), palette_for(["mine", "output", *"abc", "logit"])
    assert few["logit"] == many["logit"]
    assert len(set(many.values())) == len(many)


def test_a_comparison_shows_its_sentences_and_keeps_names_inert(
    browser, results, hostile, tmp_path
):
    comparison = compare([results, hostile, results], tmp_path)
    assert list(comparison.runs) == ["plain (1)", "=hostile", "plain (3)"]
    same = comparison.table.query("run == 'plain (3)' and against_run == 'plain (1)'")
    assert same["paired"].all() and (same["difference"] == 0).all()
    assert "'=hostile" in set(pd.read_csv(tmp_path / "comparison.csv")["run"])
    with opened(browser, comparison.report_path) as page:
        answers = " ".join(page.locator("#differences").text_content().split())
        assert all(printable(sentence) in answers for sentence in comparison.sentences)
        assert "=hostile" in page.locator("#lifts").text_content()
