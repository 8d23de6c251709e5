"""The columns of the stored tables, and their conversion to and from records."""

from collections.abc import Iterable
from typing import Any, TypeVar

import pyarrow as pa

Record = TypeVar("Record")

IDS = pa.list_(pa.int32())
_TEXTS = pa.list_(pa.string())

QUESTIONS = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "kind": pa.string(),
        "answer": pa.string(),
        "aliases": _TEXTS,
        "choices": _TEXTS,
        "history": pa.list_(_TEXTS),
        "middle": pa.string(),
        "swap_to": pa.string(),
        "swap_answer": pa.string(),
    }
)
TRACES = pa.schema(
    {
        "question_id": pa.string(),
        "sample": pa.int32(),
        "kind": pa.string(),
        "prompt_ids": IDS,
        "output_ids": IDS,
        "thought_start": pa.int32(),
        "thought_end": pa.int32(),
        "answer_start": pa.int32(),
        "ending": pa.string(),
        "retokenised": pa.bool_(),
    }
)
READINGS = pa.schema(
    {
        "question_id": pa.string(),
        "sample": pa.int32(),
        "position": pa.int32(),
        "lens": pa.string(),
        "layer": pa.int16(),
        "top_ids": IDS,
        "top_logits": pa.list_(pa.float32()),
    }
)
# Scores and pages use the order of the top tokens, and not their logits.
READINGS_WITHOUT_LOGITS = [name for name in READINGS.names if name != "top_logits"]


def to_table(records: Iterable[Any], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_pylist([vars(record) for record in records], schema)


def to_records(table: pa.Table, record: type[Record]) -> list[Record]:
    return [
        record(**{name: _frozen(value) for name, value in row.items()}) for row in table.to_pylist()
    ]


def _frozen(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(map(tuple, value) if value and isinstance(value[0], list) else value)
