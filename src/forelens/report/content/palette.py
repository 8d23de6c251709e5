"""Colours that stay apart for colour-blind readers, on a light page and on a dark one."""

from collections.abc import Iterable
from itertools import cycle

from forelens.names import FREQUENT, NEXT_TOKEN, OUTPUT

# After Okabe and Ito.
_HUES = ("#2f83c5", "#e08e00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b5a818", "#8f6bd1")
_USUAL = dict(zip(("jacobian", "logit", "tuned"), _HUES, strict=False))
_DARK, _MID, _PALE = "#68707b", "#878e98", "#a6acb4"
_CONTROLS = {
    OUTPUT: _DARK,
    NEXT_TOKEN: _MID,
    FREQUENT: _PALE,
    # `random` is drawn beside each of the other two, which never meet.
    "unrelated": _DARK,
    "random": _PALE,
    "none": _DARK,
}

Palette = dict[str, str]


def palette_for(names: Iterable[str]) -> Palette:
    """Lenses get hues, the same in every report where they can. Controls get greys, and go last."""
    distinct = list(dict.fromkeys(names))
    lenses = [name for name in distinct if name not in _CONTROLS]
    taken = {_USUAL.get(name) for name in lenses}
    spare = cycle([hue for hue in _HUES if hue not in taken])
    hues = {name: _USUAL.get(name) or next(spare) for name in lenses}
    return hues | {name: grey for name, grey in _CONTROLS.items() if name in distinct}
