"""Exact values of numbers as people and models write them: 1,080, 025, 3/4, twenty-one."""

import re
from fractions import Fraction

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
