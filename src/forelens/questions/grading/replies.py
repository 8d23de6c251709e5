"""Whether the last answer that a reply states is the right one."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from string import ascii_uppercase

from forelens.questions.grading.numbers import NUMBER, as_number, undecorated, value_of
from forelens.questions.grading.statements import Statement, announced_answer, assertions
from forelens.records import Question

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_ARTICLES = ("a", "an", "the")
_FORMULA = re.compile(r"[\\^_{}=+<>]|^[(\[]|^[\W\d]*$")
_PERCENT = re.compile(r" ?(?:\\?%|per ?cent)")
_RESULT_CUE = re.compile(r"(?:=|\b(?:is|equals|get))[ :]*$")
_LETTER = re.compile(
    r"^\(?([A-Z])(?=[).:,]|$| is\b| -)"
    r"|\(([A-Z])\)|\b(?:[Oo]ption|[Cc]hoice|is) ([A-Z])\b"
)


def is_correct(reply: str, question: Question) -> bool | None:
    """Grade `reply`: the text after the thought, or all of it in prompted reasoning.

    None if the question has no gold answer.
    """
    if question.answer is None:
        return None
    if question.choices:
        return _chosen_letter(reply, question.choices) == question.answer
    golds = (question.answer, *question.aliases)
    return any(_states(reply, gold, asked=question.text) for gold in golds)


def matches(reply: str, answer: str, aliases: Sequence[str] = ()) -> bool:
    """Whether the last answer that `reply` states is `answer` or one of its `aliases`."""
    return any(_states(reply, gold, asked="") for gold in (answer, *aliases))


def _states(reply: str, gold: str, asked: str) -> bool:
    if (number := as_number(gold)) is not None:
        said = _stated_number(reply, asked)
        # A workbook stores the 75% that it shows as 0.75.
        return said == number or (said == 100 * number and said in _percentages(reply))
    stated = _final_statement(reply).text
    if _FORMULA.search(undecorated(gold)):
        result = re.split(r"=|\bis\b", stated)[-1]
        return _compact(gold) in (_compact(stated), _compact(result))
    if re.fullmatch("[A-Z]", gold):
        return _letters_in(stated) == {gold}
    return _affirms(stated, gold)


def _percentages(reply: str) -> set[Fraction]:
    return {value_of(n) for n in NUMBER.finditer(reply) if _PERCENT.match(reply, n.end())}


def _final_statement(reply: str) -> Statement:
    return announced_answer(reply) or Statement("".join(assertions(reply)[-1:]), "sentence")


def _stated_number(reply: str, asked: str) -> Fraction | None:
    statement = _final_statement(reply)
    result = undecorated(statement.text).rpartition("=")[2].strip()
    if statement.form == "boxed":
        return as_number(re.sub(r"(?<=\d)\s+[A-Za-z ]+$", "", result))
    if statement.form == "announced":
        first = NUMBER.search(result)
        return value_of(first) if first else None
    for sentence in map(undecorated, reversed(assertions(reply))):
        if numbers := list(NUMBER.finditer(sentence)):
            return _conclusion(numbers, asked)
    return None


def _conclusion(numbers: list[re.Match[str]], asked: str) -> Fraction:
    """The result among a sentence's numbers, some of which may only repeat the question."""
    given = {value_of(number) for number in NUMBER.finditer(undecorated(asked))}

    def weight(number: re.Match[str]) -> tuple[bool, bool, bool, int]:
        start = number.start()
        cued = _RESULT_CUE.search(number.string, max(start - 12, 0), start) is not None
        # "One" is more often a pronoun or an article than a result.
        return number.group().lower() != "one", cued, value_of(number) not in given, start

    return value_of(max(numbers, key=weight))


def _chosen_letter(reply: str, choices: Sequence[str]) -> str | None:
    """The one option that the reply names, by its letter or else by its text."""
    options = dict(zip(ascii_uppercase, choices, strict=False))
    named = _letters_in(_final_statement(reply).text) & options.keys()
    if not named:
        said = {letter: text for letter, text in options.items() if matches(reply, text)}
        # "New York City" also mentions the option "New York".
        named = {
            letter
            for letter, text in said.items()
            if not any(text != other and text in other for other in said.values())
        }
    return named.pop() if len(named) == 1 else None


def _letters_in(statement: str) -> set[str]:
    """The letters that `statement` gives as answers, unlike the A of "A good guess"."""
    text = undecorated(statement)
    if len(text.strip("().")) == 1:
        text = text.upper()
    return {"".join(groups) for groups in _LETTER.findall(text)}


def _affirms(statement: str, gold: str) -> bool:
    """Whether `gold` is in `statement` as whole words, and not just after "not"."""
    wanted = _words(gold)
    if len(wanted) > 1 and wanted[0] in _ARTICLES:
        del wanted[0]
    denial = "".join(f"(?<! not {article})" for article in _ARTICLES) + "(?<! not)"
    pattern = f"{denial} {' '.join(wanted)} "
    return re.search(pattern, f" {' '.join(_words(statement))} ") is not None


def _words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", undecorated(text)).casefold()
    return _WORD.findall(re.sub("[\u0300-\u036f]", "", letters))


def _compact(formula: str) -> str:
    return re.sub(r"\s|\.$", "", re.sub(r"\\[dt]frac", r"\\frac", undecorated(formula)))
