from hypothesis import given, settings
from hypothesis import strategies as st

from forelens.decoding.kv_cache import PageTable
from forelens.decoding.paged_attention import PAGE

PAGES = 40
slots = st.integers(0, 5)
actions = st.tuples(
    st.sampled_from(["write", "fork", "release"]), slots, slots, st.integers(1, 300)
)


@settings(derandomize=True)
@given(st.lists(actions, max_size=30))
def test_no_row_disturbs_another_and_no_page_is_lost(actions):
    table, texts = PageTable(PAGES), {}
    memory = [[None] * PAGE for _ in range(PAGES)]
    for number, (action, slot, source, tokens) in enumerate(actions):
        if action == "write":
            pages, text = table.grow(slot, tokens), texts.setdefault(slot, [])
            for position in range(len(text), tokens):
                text.append(number)
                memory[pages[position // PAGE]][position % PAGE] = number
        elif action == "fork" and source in texts and slot not in texts:
            texts[slot] = texts[source][:tokens]
            for copied, page in table.fork(source, slot, len(texts[slot])):
                memory[page] = list(memory[copied])
        elif action == "release" and texts.pop(slot, None):
            table.release(slot)
        for row, text in texts.items():
            assert [token for page in table.rows[row] for token in memory[page]][
                : len(text)
            ] == text
        held = {page for pages in table.rows.values() for page in pages}
        assert 0 not in held
        assert len(held) + table.free == PAGES - 1
