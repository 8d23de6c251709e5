"""What `read`, `track` and `states` are given: texts, positions, layers and words, in any form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import pandas as pd
import pyarrow as pa

from forelens.console import notify
from forelens.errors import SettingsError
from forelens.model.chat import Chat
from forelens.records import Question, Trace
from forelens.scoring.following import FollowedWord, follow
from forelens.scoring.positions import read_positions
from forelens.settings import Study, layers_among
from forelens.store.tables import TRACES, to_records

Text = Trace | tuple[int, ...]
"""A trace, or the ids of any other text."""


def as_texts(given: Any, chat: Chat) -> list[Text]:
    """One text or several. A string is taken as it stands, and a question as its prompt."""
    if isinstance(given, pd.DataFrame):
        if missing := [name for name in TRACES.names if name not in given]:
            raise SettingsError(
                f"This table has no {missing[0]}, so it is not `results.traces`. Pass that, or "
                "one column of texts."
            )
        given = to_records(pa.Table.from_pandas(given[TRACES.names], TRACES), Trace)
    given = _listed(given)
    several = isinstance(given, list) and not (given and _is_whole(given[0]))
    return [_text(number, each, chat) for number, each in enumerate(given if several else [given])]


def ids_of(text: Text) -> tuple[int, ...]:
    return text.ids if isinstance(text, Trace) else text


def _text(number: int, given: Any, chat: Chat) -> Text:
    if isinstance(given, str | Question):
        given = chat.encode_raw(given) if isinstance(given, str) else chat.prompt_ids(given)
    ids = given.ids if isinstance(given, Trace) else _listed(given)
    if not (isinstance(ids, list | tuple) and all(map(_is_whole, ids))):
        raise SettingsError(f"Text {number} is {given!r:.60}. Give a string, token ids or a trace.")
    if not ids:
        raise SettingsError(f"Text {number} is empty. Leave it out.")
    if not 0 <= min(ids) <= max(ids) < len(chat.vocabulary):
        raise SettingsError(f"Text {number} has an id that is not in this model's vocabulary.")
    if chat.context is not None and len(ids) > chat.context:
        raise SettingsError(
            f"Text {number} takes {len(ids):,} tokens, and the model's context holds "
            f"{chat.context:,}. Shorten it."
        )
    return given if isinstance(given, Trace) else tuple(ids)


def as_positions(given: Any, texts: Sequence[Text], study: Study) -> list[list[int]]:
    """Each text's positions, counted from its start. `study` has a trace's default ones."""
    given = _listed(given)
    each = given if _is_nested(given) else [given] * len(texts)
    _require_one_each("positions", each, texts)
    positions = [_positions(n, _listed(at), texts[n], study) for n, at in enumerate(each)]
    if unread := positions.count([]):
        notify(f"{unread:,} of {len(texts):,} texts are too short to have a position to read.")
    return positions


def _positions(number: int, given: Any, text: Text, study: Study) -> list[int]:
    every = range(len(ids_of(text)))
    is_count = _is_whole(given) and given > 0
    if isinstance(text, Trace) and (given is None or given == "all" or is_count):
        return read_positions(text, replace(study, positions=given) if given else study)
    if given is None or given == "all" or isinstance(given, slice):
        return list(every[given] if isinstance(given, slice) else every)
    given = [given] if _is_whole(given) and given < 0 else given
    if not (isinstance(given, list) and all(map(_is_whole, given))):
        raise SettingsError(
            f'positions must be a list such as [3, -1], a slice or "all", not {given!r:.60}. A '
            "count is for traces alone."
        )
    if outside := [at for at in given if not -len(every) <= at < len(every)]:
        raise SettingsError(
            f"Text {number} has {len(every):,} tokens, and no position {outside[0]}. A slice takes "
            "what each text has."
        )
    return [every[at] for at in given]


def as_layers(given: Any, blocks: int) -> list[int]:
    """All of them for None. A negative one counts back from the last block."""
    given = _listed(given)
    given = [given] if _is_whole(given) else given
    if isinstance(given, list):
        given = [at + blocks if _is_whole(at) and -blocks <= at < 0 else at for at in given]
    return layers_among(range(blocks), given)


def as_words(given: Any, texts: Sequence[Text], chat: Chat) -> list[list[FollowedWord]]:
    """Each text's words, from one list for all or a list for each."""
    given = [given] if isinstance(given, str) else _listed(given)
    lists = list(map(_listed, given)) if _is_nested(given) else [given] * len(texts)
    _require_one_each("words", lists, texts)
    for words in lists:
        if not (given and isinstance(words, list) and all(isinstance(w, str) for w in words)):
            raise SettingsError(
                f"words must be a list of strings, or such a list for each text, not {words!r:.60}."
            )
    distinct = {word for words in lists for word in words}
    followed = {word: follow(word, chat.vocabulary, chat.encode) for word in distinct}
    return [[followed[word] for word in dict.fromkeys(words)] for words in lists]


def _require_one_each(name: str, lists: Sequence[object], texts: Sequence[Text]) -> None:
    if len(lists) != len(texts):
        raise SettingsError(
            f"There are {len(lists):,} lists of {name} and {len(texts):,} texts. Give one list for "
            "all the texts, or one for each."
        )


def _listed(given: Any) -> Any:
    """A collection, a tensor or a column as a list, and anything else as it is."""
    if hasattr(given, "tolist"):
        return given.tolist()
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_collection else given


def _is_nested(given: Any) -> bool:
    return bool(isinstance(given, list) and given) and isinstance(_listed(given[0]), list | slice)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
