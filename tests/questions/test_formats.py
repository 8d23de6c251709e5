import datetime
import io
import json

import huggingface_hub
import openpyxl
import pandas as pd
import pytest

from forelens.errors import QUESTION_CHARACTERS, QUESTION_FILE_BYTES, InputError, SettingsError
from forelens.questions.question_set import load_questions

PAIRS = [("Who wrote Les Misérables?", "Hugo"), ("If x is 6, what is 7x?", "42")]
CSV = 'question,answer\nWho wrote Les Misérables?,Hugo\n"If x is 6, what is 7x?",42\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
ROWS = [("Question", "Answer"), PAIRS[0], (PAIRS[1][0], 42.0)]


def table(separator, rows=(("question", "answer"), *PAIRS)):
    return "".join(separator.join(row) + "\n" for row in rows)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def pairs(loaded):
    return [(question.text, question.answer) for question in loaded.questions]


SAME_QUESTIONS = {
    "plain.csv": CSV,
    "marked.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "CAPITALS.CSV": CSV.replace("question,answer", " QUESTION , Answer:"),
    "titled.csv": "Questions,\n,\n" + CSV + "\n,\n",
    "joined.csv": CSV.replace("Hugo\n", "Hugo\nquestion,answer\n"),
    "headless.csv": CSV.partition("\n")[2],
    "semicolons.csv": "sep=;\n" + table(";"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "unicode.txt": table("\t").encode("utf-16"),
    "headless.txt": table("\t", PAIRS),
    "lines.jsonl": RECORDS,
    "lines.json": RECORDS,
    "mixed.jsonl": [RECORDS[0], {"Question": PAIRS[1][0], "ANSWER": 42}],
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "questions": RECORDS}),
    "keyed.json": json.dumps(dict(enumerate(RECORDS))),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "plain.xlsx": workbook(Sheet=ROWS),
    "untidy.xlsx": workbook(Cover=[["Hello"]], Data=[["Quiz"], [], *[(None, *r) for r in ROWS]]),
}


@pytest.mark.parametrize("name", SAME_QUESTIONS)
def test_file_gives_the_same_questions_however_it_was_saved(load, name):
    assert pairs(load(name, SAME_QUESTIONS[name])) == PAIRS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Boë Lädâ-Ruçgîvé?", "utf-8"),
        ("Who is 👨‍🔧 ✅?", "utf-8"),
        ("Is São Paulo’s piñata “naïve”?", "cp1252"),
        ("Какая столица России?", "cp1251"),
        ("日本の首都はどこですか?", "cp932"),
    ],
)
def test_letters_survive_and_a_guessed_encoding_is_noted(load, text, encoding):
    loaded = load("q.csv", f"question,answer\nWhat is two and two?,4\n{text},x\n".encode(encoding))
    assert loaded.questions[1].text == text
    assert any(encoding in note for note in loaded.notes) == (encoding != "utf-8")


def test_cells_stay_as_typed(load):
    typed = ["NA", "None", "007", "1.10"]
    loaded = load("q.csv", "id,question,answer\n" + "".join(f"{x},Why?,{x}\n" for x in typed))
    assert [(q.id, q.answer) for q in loaded.questions] == [(x, x) for x in typed]
    assert pairs(load("q.jsonl", '{"question": "Why?", "answer": 1.10}')) == [("Why?", "1.10")]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("q.tsv", 'question\tanswer\n"Jaws" was made by?\tx\n', '"Jaws" was made by?'),
        ("q.csv", 'question,answer\n"Two\n""lines""?",x\n', 'Two\n"lines"?'),
        ("q.jsonl", '{"question": "a\u2028b", "answer": "x"}\n', "a\u2028b"),
        ("q.csv", f"question,answer\n{'x' * 200_000},x\n", "x" * 200_000),
    ],
    ids=["tsv quotes", "csv newline", "line separator", "long cell"],
)
def test_text_is_kept_whole(load, name, content, text):
    assert pairs(load(name, content)) == [(text, "x")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("q.txt", "Questions:\nA, or b?\n\nWhy?\n"), ("q.json", '["A, or b?", "", "Why?"]')],
)
def test_bare_questions_are_numbered_among_themselves(load, name, content):
    questions = load(name, content).questions
    assert [(q.id, q.text, q.answer) for q in questions] == [
        ("1", "A, or b?", None),
        ("2", "Why?", None),
    ]


def test_everything_skipped_or_changed_is_counted(load):
    text = "Quiz\nid,kind,question,answer,by\n1,sums,A?,1,me\n\n2,sums,,2\n1,Sums,B?,\n1#2,,C?,3\n"
    loaded = load("q.csv", text)
    assert [(q.id, q.kind) for q in loaded.questions] == [
        ("1", "sums"),
        ("1#2", "sums"),
        ("1#2#2", "general"),
    ]
    assert loaded.mapping == {role: role for role in ("id", "kind", "question", "answer")}
    assert set(loaded.notes) == {
        "Rows above the header skipped: 1 (line 1).",
        "Empty rows skipped: 1 (line 4).",
        "Rows with no question skipped: 1 (line 5).",
        "Questions with no answer, which can't be graded: 1 (line 6).",
        "Repeated ids given a suffix such as #2: 2 (line 6, line 7).",
        "Kind 'Sums' read as 'sums': 1 (line 6).",
        "Questions with no kind, called 'general': 1 (line 7).",
        "Columns that the model doesn't see, kept for results.traces: 'by'.",
    }


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Quiz\nFrage;Lösung\nWarum;darum\n", {"question": "frage", "answer": "Lösung"}),
        ("question,prompt,answer\nother,Warum,darum\n", {"question": "prompt"}),
        ("darum,Warum\n", {"question": "2", "answer": "1"}),
    ],
)
def test_flags_name_columns(load, text, columns):
    assert pairs(load("q.csv", text, columns=columns)) == [("Warum", "darum")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("q.csv", "Frage,Antwort\nx,y\n", {}, "--question-column one of: 'Frage', 'Antwort'"),
        ("q.csv", "question,prompt\nx,y\n", {}, "'question', 'prompt'.*--question-column"),
        ("q.csv", "question,answer,answer\nx,y,z\n", {}, "'answer #2'.*--answer-column"),
        ("q.csv", CSV, {"columns": {"kind": "topic"}}, "no column 'topic'.*--kind-column"),
        ("q.csv", CSV, {"columns": {"context": "answer"}}, "must not see.*--context-column"),
        ("q.csv", "q,solution\nx,y\n", {"columns": {"question": "solution"}}, "must not see"),
        ("q.csv", "question,answer\nIf x, why?,4\n", {}, "line 2 has more cells"),
        ("q.csv", 'question,answer\n"Why?,4\nHow?,5\n', {}, "line 2 has a stray or unclosed"),
        ("q.csv", "messages\n\"[{'role': 'user', 'content': 'x'}]\"\n", {}, "JSON Lines"),
        ("q.csv", "question,answer\n", {}, "holds no questions"),
        ("q.csv", b"PK\x03\x04\0\0\x08", {}, "not text"),
        ("q.csv", CSV, {"sheet": "A"}, "Leave out --sheet"),
        ("q.docx", CSV, {}, r"Use one of: \.csv"),
        ("q.jsonl", '{"question": "x"}\n\n{"question": ', {}, "line 3 is not valid JSON"),
        ("q.json", '[{"question": "x"},', {}, "ends before"),
        ("q.jsonl", [{"question": "\ud83d"}], {}, "line 1.*half of a Unicode character"),
        ("q.jsonl", '{"a":' * 65 + "1" + "}" * 65, {}, "nested more than 64"),
        ("q.json", "[" * 100_000, {}, "nested more than 64"),
        ("q.txt", "x" * (QUESTION_CHARACTERS + 1), {}, "line 1.*1,000,001 characters"),
        ("q.parquet", "PAR1", {}, "as Parquet"),
        ("q.xlsx", CSV, {}, "as a workbook"),
        ("q.xlsx", workbook(A=ROWS, B=ROWS), {}, "--sheet one of: 'A', 'B'"),
        ("q.xlsx", workbook(A=ROWS), {"sheet": "B"}, "no sheet 'B'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_refusal_names_the_cause(load, name, content, options, message):
    with pytest.raises(InputError, match=message):
        load(name, content, **options)


def test_unknown_role_is_refused():
    with pytest.raises(SettingsError, match="'riddle'"):
        load_questions(columns={"riddle": "x"})


def test_missing_and_oversized_files_are_refused(tmp_path):
    path = tmp_path / "q.csv"
    with pytest.raises(InputError, match="no question file"):
        load_questions(path)
    with path.open("wb") as file:
        file.truncate(QUESTION_FILE_BYTES + 1)
    with pytest.raises(InputError, match="may hold 512 MiB"):
        load_questions(path)


def test_sheet_with_a_far_cell_is_refused_before_it_is_laid_out(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "question", "stray"
    book.save(tmp_path / "q.xlsx")
    with pytest.raises(InputError, match="stray cells"):
        load_questions(tmp_path / "q.xlsx")


def test_parquet_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("forelens.questions.formats.QUESTION_FILE_BYTES", 100_000)
    pd.DataFrame({"question": ["x" * 1000] * 1000}).to_parquet(tmp_path / "q.parquet")
    with pytest.raises(InputError, match="unpacks to more"):
        load_questions(tmp_path / "q.parquet")


def test_workbook_warns_of_dates_and_uncomputed_formulas(load):
    rows = [ROWS[0], ("Three of four?", datetime.date(2024, 3, 4)), ("Sum?", "=1+1")]
    loaded = load("q.xlsx", workbook(A=ROWS, B=rows), sheet="b")
    assert pairs(loaded) == [("Three of four?", "2024-03-04"), ("Sum?", None)]
    notes = "\n".join(loaded.notes)
    assert "such as 3/4 into one): 1 (row 2)" in notes
    assert "saves their values: 1 (B3)" in notes
    assert "Read sheet 'B', and not 'A'" in notes


def test_hub_path_is_downloaded(tmp_path, monkeypatch):
    path, requests = tmp_path / "test.csv", []
    path.write_text(CSV, encoding="utf-8")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **k: requests.append(k) or path)
    assert pairs(load_questions("hf://datasets/me/quiz@v1/main/test.csv")) == PAIRS
    assert requests == [
        {
            "repo_id": "me/quiz",
            "filename": "main/test.csv",
            "repo_type": "dataset",
            "revision": "v1",
        }
    ]


def test_hub_faults_are_explained(monkeypatch):
    def fail(**_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"Can't load hf://.*can't be reached"):
        load_questions("hf://datasets/me/quiz/test.csv")
    with pytest.raises(InputError, match="names no file"):
        load_questions("hf://datasets/me/quiz")
