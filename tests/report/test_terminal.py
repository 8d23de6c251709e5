import pytest

from forelens import compare
from forelens.console import printable
from forelens.questions.question_set import QuestionSet
from forelens.records import Question
from forelens.report import terminal
from forelens.report.content import headline_scores
from forelens.report.results import scored_in_memory
from tests.report.samples import HOSTILE, HOSTILE_NAMES, SHOWN, make_peek
from tests.support.synthetic_runs import write_synthetic_run


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def unwrapped(text):
    return " ".join(text.split())


def test_results_fit_80_columns_and_say_what_was_found_and_lost(results, capsys):
    terminal.print_results(results)
    *lines, where = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert where == f"Report: {results.report_path}"
    row = headline_scores(results.scorecard).query("lens == 'jacobian' and metric == 'foresight'")
    assert f"{row['lift'].item():+.3f}" in next(x for x in lines if x.startswith("jacobian"))
    text = unwrapped("\n".join(lines))
    assert "1. Does the state hold words before they are written? Yes. The Jacobian lens" in text
    assert f"{results.scorecard.counts['traces cut off']} of 48 thoughts were cut off" in text
    assert len(lines) < 35


def test_many_lenses_lose_their_worst_rows_and_no_answer(tmp_path, capsys):
    lenses = ("logit", "jacobian", *(f"lens{number}" for number in range(16)))
    folder = write_synthetic_run(tmp_path, lenses=lenses, layers=2)
    terminal.print_results(scored_in_memory(folder, folder.read_manifest().study))
    out = capsys.readouterr().out
    assert len(out.splitlines()) == 35 and "more rows." in out and "5. Does the model use" in out


def test_findings_give_one_table_and_only_their_own_verdicts(results, capsys):
    terminal.print_findings(results, "steer")
    text = unwrapped(capsys.readouterr().out)
    assert "jacobian -0.800 [-0.850, -0.750]" in text and "at dose 1" in text
    assert "Does the model use a word that it holds? Yes. By 0.8." in text
    assert "Entities of several tokens: 3" in text and "Thinking" not in text


def test_hostile_names_show_literally(hostile, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    terminal.print_results(hostile)
    terminal.print_comparison(compare([hostile, hostile], tmp_path))
    text = capsys.readouterr().out
    assert "\x1b" not in text
    assert all(printable(name) in text for name in (*HOSTILE_NAMES, "=hostile (1)"))


@pytest.mark.parametrize(("written", "shown"), list(zip(HOSTILE, SHOWN, strict=True)))
def test_a_hostile_thought_shows_literally(tmp_path, capsys, written, shown):
    terminal.print_peek(make_peek(tmp_path, track=False, texts=[written], thought_tokens=(60, 60)))
    text = capsys.readouterr().out
    assert "\x1b" not in text
    assert unwrapped(text).count(shown) == 2


def test_a_tracked_word_is_drawn_by_layer_and_position(tmp_path, capsys):
    peek = make_peek(tmp_path, thought_tokens=(300, 300))
    terminal.print_peek(peek)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    picture = text.split("through jacobian")[1]
    assert "layer 1       █···" in picture
    assert f"Best: rank 1 at layer 1, position {peek.thought.positions[2]}." in picture


def test_questions_show_their_mapping_and_what_was_shortened(capsys):
    questions = [Question("007", "[bold]" + "long " * 100), Question("b", "Why?", answer="=1")]
    terminal.print_questions(QuestionSet(questions, {"question": "Prompt"}, ["1 row was empty."]))
    text = unwrapped(capsys.readouterr().out)
    for part in ("2 questions, 1 with", "question Prompt", "[bold]long", "206 more", "1 row was"):
        assert part in text


def test_a_rank_map_is_drawn_in_the_narrowest_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "12")
    terminal.print_peek(make_peek(tmp_path))
    assert "Best:" in capsys.readouterr().out
