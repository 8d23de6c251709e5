"""Grade a reply: find the last answer that it states, and compare that with the gold answer."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from string import ascii_uppercase
from typing import Literal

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

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
# Models also write "####" before headings, so it must precede a bare number or end the reply.
_MARKER = re.compile(
    r"\banswer(?: to [^.?!\n]{1,200}?)? (?:is|would be|should be|must be)\b:?"
    r"(?! (?:correct|incorrect|wrong|not)\b)"
    r"|\banswer\s*[:=]|^#* *(?:final )?answer *$"
    r"|####(?= *[-$]*\d[\d,.]* *$|[^\n#]{1,200}\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_BREAK = re.compile(
    r"\n|(?<=[。！？])|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Mt)\.)\s+"
)
_COURTESY = re.compile(r"\b(?:hope (?:this|that)|let me know|feel free)\b", re.IGNORECASE)
_REASON = re.compile(r",? (?:because|since) |, (?:as|which) ")
_LAYOUT = re.compile(r"\*\*|`|\\[\[\]()]|\$\$")

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS.split())} | {
    word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)
}

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
# The lookarounds pass over digits that are part of a name or a formula: CO2, x^2, 2\sqrt{2}.
NUMBER = re.compile(
    rf"(?<![A-Za-z\d.^_{{/])(?P<minus>(?<!\))-)?(?P<digits>(?>{_DECIMAL}))"
    r"(?:/(?P<divisor>[1-9]\d{0,99}))?+(?![\d^\\/])"
    rf"|\b(?P<words>(?:{_TENS.replace(' ', '|')})[- ](?:{'|'.join(_UNITS.split()[1:10])})"
    rf"|{'|'.join(_WORD_VALUES)})\b(?![- ](?:hundred|thousand|million))",
    re.IGNORECASE | re.ASCII,
)
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\^\{?\\circ\}?|\\(?:left|right)\b|\\[!,; ]|\\?[$%]|[°€£]")


@dataclass(frozen=True)
class Statement:
    """The words in which a reply gives its answer."""

    text: str
    form: Literal["boxed", "announced", "sentence"]
    """In a box, after words such as "the answer is", or neither."""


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


def announced_answer(reply: str) -> Statement | None:
    """The last answer that `reply` boxes or announces."""
    reply = _LAYOUT.sub("", reply).strip()
    box_start, box = last_box(reply) or (-1, "")
    for marker in reversed(list(_MARKER.finditer(reply, box_start + 1))):
        sentence = _first_sentence(reply[marker.end() :])
        if sentence and not sentence.endswith(":"):
            return Statement(sentence, "announced")
    return Statement(box, "boxed") if box else None


def assertions(reply: str) -> list[str]:
    """The sentences of `reply`, without questions and closing courtesies."""
    sentences = (part.strip() for part in _SENTENCE_BREAK.split(_LAYOUT.sub("", reply)))
    return [
        sentence
        for sentence in sentences
        if re.search(r"\w", sentence)
        and not sentence.endswith(("?", "？"))
        and not _COURTESY.search(sentence)
    ]


def last_box(text: str) -> tuple[int, str] | None:
    r"""Where the last `\boxed{}` starts, and what it holds. None if it is absent or unclosed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    box, depth = boxes[-1], 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return box.start(), text[box.end() : brace.start()].strip()
    return None


def _first_sentence(text: str) -> str:
    """The first sentence of `text`, without any reason that it goes on to give."""
    sentence = _SENTENCE_BREAK.split(text.lstrip(), maxsplit=1)[0]
    return _REASON.split(sentence, maxsplit=1)[0].strip()


def undecorated(text: str) -> str:
    """`text` without currency, degree and percent signs or LaTeX's spacing and fonts."""
    text = _TEXT_COMMAND.sub(r" \1", text.replace("−", "-").replace("{,}", ","))
    return _DECORATION.sub("", _FRACTION.sub(r"\1\2/\3\4", text)).strip()


def value_of(number: re.Match[str]) -> Fraction:
    """The value of a match of `NUMBER`."""
    if number["words"]:
        words = re.split("[- ]", number["words"].lower())
        return Fraction(sum(_WORD_VALUES[word] for word in words))
    size = Fraction(number["digits"].replace(",", "")) / int(number["divisor"] or 1)
    return -size if number["minus"] else size


def as_number(text: str) -> Fraction | None:
    """The value of `text`, if it is one number and nothing more."""
    number = NUMBER.fullmatch(undecorated(text))
    return value_of(number) if number else None
