from dataclasses import replace

import pyarrow as pa
import pytest

import forelens as fl
from forelens.errors import SettingsError
from forelens.records import Vocabulary
from forelens.report import explorer
from forelens.report.examples import Example, select_examples
from forelens.report.explorer import kept_readouts
from forelens.scoring.words import Words
from forelens.store.folder import RunFolder
from tests.report.samples import SHOWN, make_peek
from tests.support.browser import PHONE, opened
from tests.support.tiny_models import tiny_model


def pick(page, question_id):
    option = page.locator(".picker option", has_text=f"{question_id}:")
    number = option.get_attribute("value")
    page.locator(".picker").select_option(number)
    page.wait_for_selector(f"#explorer[data-thought='{number}']")


def position_shown(page):
    return int(page.locator(".where").inner_text().split()[1].rstrip(","))


def held_thoughts(results):
    return explorer.pack_thoughts(RunFolder(results.path), results.manifest, results.scorecard)


def test_a_picked_trace_shows_its_stored_readings_and_what_they_foresaw(browser, results):
    folder = RunFolder(results.path)
    vocabulary = folder.read_vocabulary()
    words = Words(vocabulary)
    trace = next(trace for trace in folder.read_traces() if trace.question_id == "q007")
    layer = results.scorecard.chosen_layers["jacobian"]["foresight"]
    stored = results.readings.query("question_id == 'q007' and lens == 'jacobian'")
    stored = stored[stored["layer"] == layer].sort_values("position")
    foreseen_anywhere = 0
    with opened(browser, results.report_path) as page:
        pick(page, "q007")
        thought = vocabulary.text(trace.ids[trace.thought_start : trace.thought_end])
        assert page.locator(".thought").text_content() == thought
        page.locator(".thought").press("Home")
        for row in stored.itertuples():
            assert position_shown(page) == row.position
            readout = page.locator(".readout", has_text="jacobian")
            best = row.top_ids[0]
            shown = [best, *(word for word in row.top_words[:10] if word != words.of_token[best])]
            labels = [vocabulary.label(token).strip() or "↵" for token in shown]
            assert readout.locator(".word bdi").all_text_contents() == labels
            targets = words.targets(trace.ids, row.position)
            foreseen = [
                label
                for label, token in zip(labels, shown, strict=True)
                if words.of_token[token] in targets
            ]
            assert readout.locator(".foreseen bdi").all_text_contents() == foreseen
            lags = [f"+{targets[w]}" for w in words.of_token[shown] if w in targets]
            assert readout.locator(".foreseen small").all_inner_texts() == lags
            assert set(foreseen) <= set(page.locator(".thought .foreseen").all_text_contents())
            assert not foreseen or page.locator(".thought .current.foresaw").count() == 1
            foreseen_anywhere += len(foreseen)
            page.keyboard.press("ArrowRight")
    assert foreseen_anywhere


def test_hovering_moves_the_position_until_a_click_holds_it(browser, results):
    with opened(browser, results.report_path) as page:
        marks = page.locator(".thought .read")
        marks.nth(3).hover()
        hovered = position_shown(page)
        marks.nth(5).click()
        clicked = position_shown(page)
        marks.nth(3).hover()
        assert hovered < clicked == position_shown(page)
        page.locator(".every-layer summary").click()
        page.locator(".by-layer tbody tr").last.locator("td").first.click()
        assert page.locator(".readout option:checked").first.inner_text() == "layer 0"


def test_a_layer_is_picked_by_keyboard_and_kept_for_the_next_question(browser, results):
    stored = results.readings.query("question_id == 'q007' and lens == 'logit' and layer == 1")
    with opened(browser, results.report_path) as page:
        for key in ("Home", "ArrowDown"):
            page.get_by_label("Layer of logit").press(key)
        pick(page, "q007")
        assert page.locator(".readout option:checked").first.inner_text() == "layer 1"
        best = stored.set_index("position")["top_ids"][position_shown(page)][0]
        label = results.vocabulary.label(best).strip() or "↵"
        assert page.locator(".readout bdi").first.inner_text() == label


def test_what_only_the_output_holds_is_not_painted_as_foreseen(browser, tmp_path):
    peek = make_peek(tmp_path / "run", track=False)
    view, rows = peek.thought, peek.readings.to_pandas()
    target = {
        p: [view.word_at[t[0]]] * 10
        for p, t in zip(view.positions, view.targets, strict=True)
        if len(t)
    }
    nothing = [view.words.of_token[peek.trace.ids[0]]] * 10
    for column in ("top_ids", "top_words"):
        rows[column] = [
            target.get(row.position, nothing) if row.lens == "output" else nothing
            for row in rows.itertuples()
        ]
    only_output = replace(peek, readings=pa.Table.from_pandas(rows, peek.readings.schema))
    with opened(browser, only_output.save(tmp_path / "peek.html")) as page:
        page.locator(f".thought [data-at='{min(target) - view.positions[0]}']").click()
        assert page.locator(".thought .written").count() > 0
        assert page.locator(":is(.thought, .readouts) .foreseen").count() == 0


def test_no_mark_cuts_up_a_character(browser, tmp_path):
    text, family = "東京へ行く مرحبا بالعالم 👨‍👩‍👧 🇯🇵\r\nend", "👨‍👩‍👧"
    peek = fl.peek(text, tiny_model(), raw=True, lenses="logit")
    with opened(browser, peek.save(tmp_path / "peek.html")) as page:
        page.wait_for_selector("#explorer[data-thought]")
        assert page.locator(".thought").text_content() == text.replace("\r", "")
        assert {family, "🇯🇵", "東"} <= set(page.locator(".thought span").all_text_contents())
        assert page.locator(".thought .blank").all_text_contents() == ["\n"]
        page.locator(".thought").press("Home")
        assert page.locator(".thought .current").text_content() == "東"


def test_tapping_a_token_or_an_example_goes_there(browser, results):
    with opened(browser, results.report_path, PHONE, has_touch=True) as page:
        page.locator(".thought .read").nth(4).tap()
        assert page.locator(".thought .current").get_attribute("data-at") == "4"
        page.get_by_text("More examples").tap()
        example = page.locator(".examples button").last
        example.tap()
        page.wait_for_selector(f"[data-thought='{example.get_attribute('data-example')}']")
        word = example.locator(".foreseen").text_content()
        assert word in page.locator(".thought .foreseen").all_text_contents()


def test_hostile_questions_and_thoughts_show_literally(browser, hostile):
    with opened(browser, hostile.report_path) as page:
        for number, shown in enumerate(SHOWN):
            pick(page, f"q{number:03}")
            assert page.locator("#explorer .question").text_content() == shown
            assert shown in page.locator(".thought").text_content()


def test_targets_are_those_that_are_scored(results):
    for thought in list(held_thoughts(results))[:5]:
        for position, written in zip(thought.positions, thought.targets, strict=True):
            lags = thought.words.targets(thought.trace.ids, position).values()
            assert (written - position).tolist() == list(lags)


@pytest.mark.parametrize(
    ("earlier", "alike"),
    [(" Italy", True), (" It|al|y", True), (" vital", False), (" It", False)],
)
def test_an_example_that_resembles_an_earlier_word_is_known(results, earlier, alike):
    pieces = f"{earlier}|'s| end|.| The| Italian| Italics".encode().split(b"|")
    view = next(iter(held_thoughts(results)))
    trace = replace(view.trace, prompt_ids=(), output_ids=tuple(range(len(pieces))))
    view = replace(view, trace=trace, vocabulary=Vocabulary(tuple(pieces), frozenset()))
    case = Example(view, 0, 0, "logit", 1, written=pieces.index(b" Italian"))
    assert case.resembles_an_earlier_word == alike


def test_the_worked_example_is_a_target_that_the_leading_lens_held(browser, results):
    case = select_examples(list(held_thoughts(results)), "jacobian")[0]
    trace, words = case.view.trace, case.view.words
    word = words.of_token[trace.ids[case.written]]
    assert words.targets(trace.ids, case.position)[word] == case.lag
    where = f"position == {case.position} and lens == 'jacobian' and layer == {case.layer}"
    rows = results.readings.query(f"question_id == '{trace.question_id}' and {where}")
    assert rows["top_words"].item()[case.rank - 1] == word
    with opened(browser, results.report_path) as page:
        assert page.locator("#example .words .foreseen").inner_text() == words.label(word)
        page.locator("#example button").click()
        page.wait_for_selector(f"[data-thought='{case.thought}']")
        assert position_shown(page) == case.position


def test_a_full_explorer_takes_reported_questions_of_each_kind_in_turn(results, monkeypatch):
    monkeypatch.setattr(explorer, "MOST_BYTES", 100_000)
    held = held_thoughts(results)
    assert 4 <= len(held) < 24
    assert sum(map(len, held.values())) <= 100_000
    assert {results.scorecard.split[thought.question.id] for thought in held} == {"report"}
    assert len({thought.question.kind for thought in list(held)[:4]}) == 4


@pytest.mark.slow
def test_a_long_thought_keeps_every_position_and_says_how_many_layers_it_lost(browser, tmp_path):
    peek = make_peek(tmp_path / "run", layers=35, thought_tokens=(8000, 8000))
    assert set(peek.thought.focus.values()) <= set(kept_readouts(peek.thought))
    file = peek.save(tmp_path / "peek.html")
    assert file.stat().st_size < 5_000_000
    with opened(browser, file) as page:
        page.wait_for_selector("#explorer[data-thought]")
        assert page.locator(".thought .read").count() == len(peek.thought.positions) > 7900
        assert "of 71 lens layers left out" in page.locator(".about").inner_text()


def test_a_peek_maps_the_rank_of_a_tracked_word(browser, tmp_path):
    peek = make_peek(tmp_path / "run")
    with opened(browser, peek.save(tmp_path / "peek.html")) as page:
        page.wait_for_selector("#explorer[data-thought]")
        assert page.locator("h1").inner_text() == "One thought of tiny"
        for key in ("Home", "ArrowRight", "ArrowRight"):
            page.locator(".thought").press(key)
        told = page.locator(".rank-map output").all_text_contents()
        position = peek.thought.positions[2]
        where = f"position {position}, after {peek.thought.texts[position].strip()}"
        assert told == [f"Rank 5,000 at layer 4, {where}", f"Rank 1 at layer 1, {where}"]
        peak = page.locator("canvas").last.evaluate(
            "canvas => [...canvas.getContext('2d').getImageData(2, 3, 1, 1).data]"
        )
        assert peak == [0xFD, 0xE7, 0x25, 0xFF]


def test_a_rank_map_tells_of_a_cell_and_a_click_holds_it(browser, tmp_path):
    peek = make_peek(tmp_path / "run")
    positions = peek.thought.positions
    with opened(browser, peek.save(tmp_path / "peek.html"), has_touch=True) as page:
        page.wait_for_selector("#explorer[data-thought]")
        canvas, told = page.locator("canvas").last, page.locator(".rank-map output").last
        box = canvas.bounding_box()

        def cell(column, row):
            return {
                "x": box["width"] * (column + 0.5) / len(positions),
                "y": box["height"] * (row + 0.5) / 5,
            }

        canvas.hover(position=cell(7, 0))
        assert told.inner_text().startswith(f"Rank 5,000 at layer 4, position {positions[7]},")
        canvas.dispatch_event("pointermove", {"pointerType": "touch", "clientX": box["x"] + 300})
        assert position_shown(page) == positions[7]
        canvas.click(position=cell(2, 3))
        canvas.hover(position=cell(9, 0))
        assert told.inner_text().startswith(f"Rank 1 at layer 1, position {positions[2]},")
        for key in ("ArrowUp", "ArrowRight"):
            canvas.press(key)
        assert told.inner_text().startswith(f"Rank 5,000 at layer 2, position {positions[3]},")


def test_a_peek_replaces_only_an_earlier_peek(results, tmp_path):
    peek = make_peek(tmp_path / "run")
    assert peek.save(peek.save(tmp_path / "peek.html")).exists()
    with pytest.raises(SettingsError, match="left alone"):
        peek.save(results.report_path)


def test_a_thought_says_that_it_was_re_tokenised(browser, tmp_path):
    peek = make_peek(tmp_path / "run", track=False)
    imported = replace(peek, trace=replace(peek.trace, retokenised=True))
    with opened(browser, imported.save(tmp_path / "peek.html")) as page:
        page.wait_for_selector("#explorer[data-thought]")
        assert "re-tokenised from text" in page.locator(".about").inner_text()


def test_a_peek_at_an_empty_thought_still_shows_its_question(browser, tmp_path):
    peek = make_peek(tmp_path / "run", track=False)
    trace = replace(peek.trace, thought_end=peek.trace.thought_start)
    empty = replace(peek, trace=trace, readings=peek.readings.slice(0, 0))
    with opened(browser, empty.save(tmp_path / "peek.html")) as page:
        page.wait_for_selector("#explorer[data-thought]")
        assert "0 tokens · 0 read" in page.locator(".about").inner_text()


@pytest.mark.parametrize("shown", ["results", "peek"])
def test_a_notebook_cell_holds_a_working_explorer(browser, results, tmp_path, shown):
    value = results if shown == "results" else make_peek(tmp_path / "run")
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{value._repr_html_()}", encoding="utf-8")
    with opened(browser, notebook) as page:
        assert page.frame_locator("iframe").locator(".where .current").text_content()
