"""Collect what a reader assumed and skipped."""

_PLACES_SHOWN = 3


class Notes:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, sentence: str) -> None:
        self._places[sentence] = []

    def count(self, what: str, place: str) -> None:
        """Count one more of `what` (such as "Empty rows skipped") at `place` ("line 4")."""
        self._places.setdefault(what, []).append(place)

    def sentences(self) -> list[str]:
        return [_tally(what, places) if places else what for what, places in self._places.items()]


def _tally(what: str, places: list[str]) -> str:
    more = ", ..." if len(places) > _PLACES_SHOWN else ""
    return f"{what}: {len(places):,} ({', '.join(places[:_PLACES_SHOWN])}{more})."
