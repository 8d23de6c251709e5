"""Keep users' and models' text inert in terminals and spreadsheets."""

import re

# Control characters other than tab and newline, direction overrides, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str) -> str:
    """`text` with anything that a terminal would act on spelled out, such as `\\x1b`."""
    return _ACTIVE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def spreadsheet_text(text: str) -> str:
    """`text`, behind an apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
