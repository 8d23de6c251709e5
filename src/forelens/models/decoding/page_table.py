"""Which page of the KV cache holds which stretch of which row. There are no tensors here."""

import heapq

PAGE = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PageTable:
    """Rows that start alike share their full pages, by reference count. Page 0 is no row's."""

    def __init__(self, pages: int) -> None:
        self.rows: dict[int, list[int]] = {}
        self._references = [0] * pages
        # The lowest free page goes first, as pages that are never touched cost a CPU nothing.
        self._free = list(range(1, pages))
        self.touched = 1

    @property
    def free(self) -> int:
        return len(self._free)

    def shortfall(self, slot: int, tokens: int) -> int:
        return max(0, pages_for(tokens) - len(self.rows.get(slot, ())))

    def grow(self, slot: int, tokens: int) -> list[int]:
        """The row's pages, once it has enough for `tokens`."""
        pages = self.rows.setdefault(slot, [])
        while len(pages) * PAGE < tokens:
            pages.append(page := heapq.heappop(self._free))
            self._references[page] = 1
            self.touched = max(self.touched, page + 1)
        return pages

    def fork(self, source: int, slot: int, tokens: int) -> list[tuple[int, int]]:
        """Start a row with the first `tokens` of another. Gives the page to copy, and where to.

        A page that is partly filled is copied, as both rows will write to it.
        """
        full = tokens // PAGE
        self.rows[slot] = self.rows[source][:full]
        for page in self.rows[slot]:
            self._references[page] += 1
        return list(zip(self.rows[source][full:], self.grow(slot, tokens)[full:], strict=False))

    def release(self, slot: int) -> None:
        for page in self.rows.pop(slot):
            self._references[page] -= 1
            if not self._references[page]:
                heapq.heappush(self._free, page)
