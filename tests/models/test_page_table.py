from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.models.decoding.page_table import PageTable, pages_for

growths = st.tuples(st.integers(0, 5), st.integers(1, 200))
releases = st.sets(st.integers(0, 5))


@settings(derandomize=True)
@given(st.lists(growths | releases, max_size=30))
def test_pages_stay_packed_and_keep_their_contents(actions):
    table, contents = PageTable(), {}
    for action in actions:
        if isinstance(action, tuple):
            slot, tokens = action
            pages = table.grow(slot, tokens)
            assert len(pages) >= pages_for(tokens)
            contents |= {page: (slot, column) for column, page in enumerate(pages)}
        else:
            moved, gaps = table.release([slot for slot in action if slot in table.rows])
            contents |= {gap: contents[page] for page, gap in zip(moved, gaps, strict=True)}
        held = {p: (slot, c) for slot, row in table.rows.items() for c, p in enumerate(row)}
        assert sorted(held) == list(range(1, table.used))
        assert held.items() <= contents.items()
