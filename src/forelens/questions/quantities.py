"""Numbers and formulas as people and models write them, and whether two are the same."""

import re
import threading
from fractions import Fraction
from functools import lru_cache
from typing import Any

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS.split())} | {
    word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)
}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_SMALL = (
    rf"(?:(?:{_TENS.replace(' ', '|')})[- ](?:{'|'.join(_UNITS.split()[1:10])})"
    rf"|{'|'.join(_WORD_VALUES)})\b"
)
_SCALE = rf"(?:{'|'.join(SCALES)})\b"
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
# The lookarounds pass over digits that are part of a name or a formula: CO2, x^2, 2\sqrt{2}.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-|\b(?:minus|negative) )?"
    rf"(?:(?<![A-Za-z\d.^_{{/])(?:(?P<whole>\d{{1,9}}) (?=\d{{1,3}}/\d))?(?P<digits>(?>{_DECIMAL}))"
    r"(?:/(?P<divisor>[1-9]\d{0,99}))?+"
    r"(?:(?:e| ?[x*×] ?10\^[{(]?)(?P<exponent>[-+]?\d{1,3})[})]?)?+(?![\d^\\/])"
    rf"(?: (?P<scale>{_SCALE}))?"
    rf"|\b(?P<words>{_SMALL}(?: {_SCALE}(?:(?: and)? {_SMALL})?){{0,6}}))"
    r"(?P<percent> ?(?:%|per ?cent\b))?",
    re.IGNORECASE | re.ASCII,
)

_FRACTION = re.compile(r"(?:(?<=\d)()|)\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\^\{?\\circ\}?|\\(?:left|right)\b|\\[!,; ]|\\?\$|[°€£¥]|\\(?=%)")
_RAISED = re.compile("[⁻⁰¹²³⁴-⁹]+")
_PLAIN_DIGITS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_SIGNS = {
    "−": "-",
    "{,}": ",",
    r"\times": "×",
    r"\cdot": "×",
    "½": " 1/2",
    "¼": " 1/4",
    "¾": " 3/4",
}

# Answers are often rounded to six digits.
PRECISION = Fraction(1, 10**6)
LONGEST_FORMULA = 400
TIMEOUT_SECONDS = 2


def undecorated(text: str) -> str:
    """`text` without currency and degree signs or LaTeX's spacing and fonts."""
    for sign, plain in _SIGNS.items():
        text = text.replace(sign, plain)
    text = re.sub(r"(?<![\w)] )(?<![\w)])–(?=\$?\d)|(?<=is )–(?=\$?\d)", "-", text)
    text = re.sub(r"(\$[\d.]+)[kK]\b", r"\1 thousand", text)
    text = _RAISED.sub(lambda raised: "^" + raised[0].translate(_PLAIN_DIGITS), text)
    text = _FRACTION.sub(lambda m: m.expand(" " * (m[1] is not None) + r"\2\3/\4\5"), text)
    return _DECORATION.sub("", _TEXT_COMMAND.sub(r" \1", text)).strip()


def number_forms(text: str) -> list[str]:
    """`text` and, if it is a number, that in digits and as one word."""
    if (value := as_number(text)) is None:
        return [text]
    return [text, str(value), *(word for word, own in _WORD_VALUES.items() if own == value)]


def value_of(number: re.Match[str]) -> Fraction:
    """The value of a match of `NUMBER`, without any percent sign."""
    if number["words"]:
        total = part = 0
        for word in re.split("[- ]", number["words"].lower()):
            if word == "hundred":
                part *= 100
            elif word in SCALES:
                total, part = total + part * SCALES[word], 0
            else:
                part += _WORD_VALUES.get(word, 0)
        size = Fraction(total + part)
    else:
        size = Fraction(number["digits"].replace(",", "")) / int(number["divisor"] or 1)
        size = (size + int(number["whole"] or 0)) * Fraction(10) ** int(number["exponent"] or 0)
        size *= SCALES.get((number["scale"] or "").lower(), 1)
    return -size if number["minus"] else size


def as_number(text: str) -> Fraction | None:
    """The value of `text`, if it is one number and nothing more."""
    number = NUMBER.fullmatch(undecorated(text))
    return value_of(number) if number else None


def same_number(stated: re.Match[str], gold: re.Match[str], question: str) -> bool:
    said, wanted = value_of(stated), value_of(gold)
    readings = [said]
    # A workbook stores the 75% that it shows as 0.75. A whole 5 is no 500%.
    if stated["percent"] and not gold["percent"] and (wanted.denominator > 1 or wanted == 1):
        readings.append(said / 100)
    if gold["percent"] and not stated["percent"]:
        readings.append(said * 100)
    if (scale := (stated["scale"] or "").lower()) and scale in question.lower():
        readings.append(said / SCALES[scale])
    exact = wanted.denominator == 1
    return any(abs(each - wanted) <= (0 if exact else PRECISION * abs(wanted)) for each in readings)


def same_formula(stated: str, gold: str) -> bool:
    """Whether they are written alike, or math-verify finds them equal."""
    if _compact(stated) == _compact(gold):
        return True
    if max(len(stated), len(gold)) > LONGEST_FORMULA:
        return False
    from math_verify import verify  # It takes a second to import.

    return verify(_parsed(gold), _parsed(stated), timeout_seconds=_timeout())


def _compact(formula: str) -> str:
    return re.sub(r"\s|\.$", "", re.sub(r"\\[dt]frac", r"\\frac", undecorated(formula)))


@lru_cache(maxsize=4096)
def _parsed(formula: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    for sign, command in {"π": r"\pi ", "√": r"\sqrt ", "×": r"\times ", "∞": r"\infty "}.items():
        formula = formula.replace(sign, command)
    formula = re.sub(r"(?<!\\)\bsqrt\(([^()]*)\)", r"\\sqrt{\1}", formula.strip("$. "))
    formula = re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi ", formula)
    return parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig()], parsing_timeout=_timeout())


def _timeout() -> int | None:
    """Its timer is a signal, which only the main thread can take."""
    return TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
