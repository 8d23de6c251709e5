"""The report in a real browser."""

import re
import zlib
from dataclasses import replace

import pandas as pd
import pytest

from forelens.console import printable
from forelens.report.content import headline_scores
from tests.report.samples import HOSTILE_NAMES, reported
from tests.support.browser import LAPTOP, PHONE, opened
from tests.support.synthetic_runs import write_synthetic_run


def flowing_text(page, selector):
    return " ".join(page.locator(selector).text_content().split())


def test_the_slider_shows_the_figures_of_scores_csv(browser, results):
    scores = pd.read_csv(results.path / "scores.csv")
    scores = scores.query("chosen and split == 'report' and kind == 'all'")
    with opened(browser, results.report_path) as page:
        page.locator("#horizon").press("Home")
        for horizon in results.study.horizons:
            assert page.locator("#horizon-shown").inner_text().split()[0] == str(horizon)
            shown = page.locator(".bar").evaluate_all(
                """bars => bars.map(bar => [
                    bar.parentElement.dataset.metric, bar.dataset.lens,
                    bar.querySelector(".value").textContent,
                    bar.querySelector(".detail").textContent.match(/-?\\d\\.\\d+/g),
                    bar.style.getPropertyValue("--value"),
                ])"""
            )
            assert len(shown) == 10
            rows = scores[scores["horizon"] == horizon].set_index(["metric", "lens"])
            for metric, lens, value, detail, length in shown:
                expected = rows.loc[
                    (metric, lens), ["value", "value", "floor", "lift", "low", "high"]
                ]
                assert [*map(float, (value, length, *detail))] == pytest.approx(
                    expected.tolist(), abs=0.00051
                )
            page.keyboard.press("ArrowRight")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_the_first_screen_gives_all_the_answers(browser, results, screen):
    with opened(browser, results.report_path, screen) as page:
        badges = page.locator(".answers .badge").all_inner_texts()
        assert badges == [each.answer for each in results.conclusions]
        for part in (".answers", ".picture") if screen == LAPTOP else (".answers",):
            box = page.locator(part).bounding_box()
            assert box["y"] + box["height"] <= screen["height"]


def test_the_page_runs_from_answers_to_evidence_and_loses_no_verdict(browser, results):
    with opened(browser, results.report_path) as page:
        assert page.locator("section").evaluate_all("all => all.map(section => section.id)") == [
            *("answers", "example", "traces", "horizons", "evidence", "steering", "thinking"),
            "details",
        ]
        text = flowing_text(page, "main")
        assert all(verdict.sentence in text for verdict in results.verdicts)
        assert "Jacobian 0.87, logit 0.86" in flowing_text(page, "#published")
        assert "holds 48 of the run’s 48 thoughts" in flowing_text(page, "#held")
        assert "24 are reported, 24 chose the layers." in flowing_text(page, "#run")
        assert {"Timing by layer", "Timing by lag"} <= set(
            map(str.strip, page.locator(".role-title-text").all_text_contents())
        )
        experiments = sum(
            page.locator(e).bounding_box()["height"] for e in ("#steering", "#thinking")
        )
        assert page.evaluate("document.documentElement.scrollHeight") - experiments <= 5500
        # Each kind has too few questions here.
        assert page.locator("#kinds").bounding_box()["height"] < 60


def test_a_charts_figures_are_text_that_the_keyboard_reaches(browser, results):
    rows = headline_scores(results.scorecard).query("lens == 'jacobian' and metric == 'timing'")
    row = rows.iloc[0]
    with opened(browser, results.report_path) as page:
        page.locator("#timing .chart summary").press("Enter")
        shown = page.locator("#timing tr", has_text="jacobian").inner_text()
        assert f"{row['lift']:+.3f} [{row['low']:.3f}, {row['high']:.3f}]" in shown


def test_an_experiment_gets_a_chart_for_each_question_and_folds_the_rest(browser, results):
    with opened(browser, results.report_path) as page:
        assert page.locator("#steering svg:visible").count() == 1
        assert "dose" in flowing_text(page, "#steering .more")
        assert "A new outcome" in flowing_text(page, "#thinking .more")
        assert "The dose is the share removed" in flowing_text(page, "#steering")
        assert "Entities of several tokens: 3" in flowing_text(page, "#steering")
        bar = page.locator("#steering-remove .role-mark [aria-label]").first
        bar.scroll_into_view_if_needed()
        # Scrolling hides the tooltip, and its event comes a frame later.
        page.evaluate("new Promise(requestAnimationFrame)")
        bar.hover()
        assert page.locator("#tooltip").inner_text() == "jacobian: -0.800 [-0.850, -0.750]"


def test_bars_and_intervals_are_printed(browser, results):
    with opened(browser, results.report_path, color_scheme="dark") as page:
        page.add_style_tag(content=".fill { background: #ff0000 !important }")
        streams = re.findall(rb"stream\n(.*?)\nendstream", page.pdf(), re.DOTALL)
        drawing = b"".join(zlib.decompress(each) for each in streams if each.startswith(b"x"))
        assert b"1 0 0 rg" in drawing


def test_after_back_the_controls_and_their_figures_agree(browser, results):
    with opened(browser, results.report_path) as page:
        page.locator("#horizon").press("Home")
        page.locator(".picker").select_option("5")
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector(f"[data-thought='{page.locator('.picker').input_value()}']")
        assert page.locator(".thought .current").count() == 1
        horizon = results.study.horizons[int(page.locator("#horizon").input_value())]
        assert page.locator("#horizon-shown").inner_text().split()[0] == str(horizon)


def test_charts_follow_a_dark_page(browser, results):
    with opened(browser, results.report_path, color_scheme="dark") as page:
        title = page.locator(".role-title-text text").first
        fill = title.evaluate("text => getComputedStyle(text).fill")
        assert fill == page.evaluate("getComputedStyle(document.body).color") != "rgb(31, 35, 40)"


def test_hostile_names_show_literally_and_fit_a_phone(browser, hostile):
    with opened(browser, hostile.report_path, PHONE) as page:
        page.wait_for_selector("#explorer[data-thought]")
        for name in map(printable, HOSTILE_NAMES):
            for part in ("#run", "[data-metric=raw]", "#details .more", "#layers"):
                assert name in flowing_text(page, part)
        assert page.locator("#published").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_doubts_are_shown_and_local_paths_are_not(browser, tmp_path):
    questions = "/home/some one/data/mine.csv"
    folder = write_synthetic_run(tmp_path / "run", 4, model="/home/someone/tiny", layers=2)
    manifest = folder.read_manifest()
    logit, jacobian = manifest.lenses
    doubtful = replace(jacobian, verified="unverified", source="C:\\Users\\someone\\lens.pt")
    folder.write_manifest(
        replace(
            manifest,
            study=replace(manifest.study, questions=questions),
            lenses=[logit, doubtful],
            notes=[f"{questions} has 2 empty rows, as has /home/someone/other.csv."],
        )
    )
    report = reported(folder).report_path
    assert not any(part in report.read_text() for part in ("/home/", "someone", str(tmp_path)))
    with opened(browser, report) as page:
        assert "mine.csv has 2 empty rows, as has other.csv." in flowing_text(page, "#run")
        assert "from lens.pt; unverified" in flowing_text(page, "#run")
        assert "unverified" in flowing_text(page, "[data-metric=raw] [data-lens=jacobian]")


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({"questions": 1, "lenses": ("logit",), "horizons": (8,)}, "holds 1 of"),
        ({"questions": 4, "thought_tokens": (21, 22)}, "holds 0 of"),
    ],
)
def test_a_run_with_nothing_to_score_reads_n_a(browser, tmp_path, settings, held):
    results = reported(write_synthetic_run(tmp_path, **settings))
    with opened(browser, results.report_path) as page:
        assert "n/a" in page.locator(".bar .detail").first.inner_text()
        assert held in flowing_text(page, "#held")
        assert not {"nan", "NaN", "None", "null"} & set(page.locator("main").inner_text().split())
