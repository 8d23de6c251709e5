"""Which page holds which stretch of which row. There are no tensors here."""

from collections.abc import Sequence

from forelens.models.decoding.paged_attention import PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PageTable:
    """The pages in use are always the lowest, so a step never reads a free one."""

    def __init__(self) -> None:
        self.rows: dict[int, list[int]] = {}
        self._holders = [-1]  # Page 0 is no row's.

    @property
    def used(self) -> int:
        return len(self._holders)

    def shortfall(self, slot: int, tokens: int) -> int:
        return max(0, pages_for(tokens) - len(self.rows.get(slot, ())))

    def grow(self, slot: int, tokens: int) -> list[int]:
        """The row's pages, once it has enough for `tokens`."""
        more = self.shortfall(slot, tokens)
        pages = self.rows.setdefault(slot, [])
        pages.extend(range(self.used, self.used + more))
        self._holders.extend([slot] * more)
        return pages

    def release(self, slots: Sequence[int]) -> tuple[list[int], list[int]]:
        """Free these rows. Gives the pages that must be moved, and the gaps that they fill."""
        freed = {page for slot in slots for page in self.rows.pop(slot)}
        kept = self.used - len(freed)
        gaps = sorted(page for page in freed if page < kept)
        moved = [page for page in range(kept, self.used) if page not in freed]
        for page, gap in zip(moved, gaps, strict=True):
            holder = self._holders[gap] = self._holders[page]
            pages = self.rows[holder]
            pages[pages.index(page)] = gap
        del self._holders[kept:]
        return moved, gaps
