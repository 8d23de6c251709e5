import json
import tracemalloc

import pytest

from forelens import load_questions
from forelens.errors import InputError
from forelens.textfiles import json_records, json_values, read_text


def test_json_records_gives_lines_and_numbers(tmp_path):
    path = tmp_path / "r.json"
    path.write_text('[\n{"a": 1.10},\n\n{"a":\n[2]}]')
    assert list(json_records(path, 99, "file")) == [(2, {"a": 1.1}), (4, {"a": [2]})]
    as_typed = json_values(path.read_text(), path, numbers_as_text=True)
    assert [record["a"] for _, record in as_typed] == ["1.10", ["2"]]


def test_read_text_drops_the_mark_and_unifies_line_ends(tmp_path):
    path = tmp_path / "c.txt"
    path.write_bytes("é\r\nb\rc".encode("utf-16"))
    assert read_text(path, 99, "corpus") == ("é\nb\nc", "utf-16")


def test_json_lines_are_not_held_in_memory(tmp_path):
    path = tmp_path / "r.jsonl"
    path.write_text(
        (json.dumps({"text": "x" * 10_000}) + "\r\n\r\n") * 400, "utf-8-sig", newline=""
    )
    tracemalloc.start()
    try:
        lines = [line for line, _ in json_records(path, 10**7, "file")]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lines == list(range(1, 800, 2))
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "odd", ['{"a":\n"Les Misérables"}', '[{"a": "Les Misérables"}]', '{"a": "Les Misérables"},']
)
def test_a_late_irregular_record_loses_and_repeats_none(tmp_path, odd, encoding):
    path = tmp_path / "r.jsonl"
    path.write_text('{"a": "tea"}\n' * 1000 + odd + '\n{"a": "end"}', encoding)
    found = list(json_records(path, 10**6, "file"))
    assert [record["a"] for _, record in found] == ["tea"] * 1000 + ["Les Misérables", "end"]
    assert found[1000][0] == 1001


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ('{"a": ', "not valid JSON"),
        ("7", "not a JSON object"),
        ('{"a":' * 65 + "1" + "}" * 65, "nested more than 64"),
        ('{"a":' * 100_000, "nested more than 64"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_after_plain_lines_is_named(tmp_path, fault, message):
    path = tmp_path / "r.jsonl"
    path.write_text('{"a": 1}\n' * 2 + fault)
    with pytest.raises(InputError, match=f"line 3 is {message}"):
        list(json_records(path, 10**6, "file"))


@pytest.mark.parametrize(
    "line",
    ["Janet’s ducks lay eggs.", "Is the café open?", "What is 5 × 3 ÷ ½?", "It’s £5 – or €6?"],
)
def test_one_western_line_among_many_keeps_its_letters(tmp_path, line):
    plain = "".join(f"{q.text}\n" for q in load_questions().questions if q.text.isascii())
    text = f"{plain[:3000]}\n{line}\n{plain}"
    (tmp_path / "q.txt").write_text(text, "cp1252")
    assert read_text(tmp_path / "q.txt", 10**6, "file").text == text


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Какая столица России?", "cp1251"),
        ("日本の首都はどこですか?", "cp932"),
        ("中国的首都是哪里?", "gb18030"),
        ("한국의 수도는 어디입니까?", "cp949"),
        ("Ποια είναι η πρωτεύουσα της Ελλάδας;", "cp1253"),
        ("Türkiye'nin başkenti hangi şehirdir? Doğru yanıtı yazın.", "cp1254"),
        ("\x1b[31m", "utf-8"),
    ],
)
def test_a_file_in_another_script_keeps_its_letters(tmp_path, line, encoding):
    text = "id,question\n" + "".join(f"{n},{line}\n" for n in range(5))
    (tmp_path / "q.csv").write_text(text, encoding)
    assert read_text(tmp_path / "q.csv", 10**6, "file").text == text
