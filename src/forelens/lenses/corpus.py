"""Cut a corpus into prompts that come from different documents.

Neighbouring passages have much the same Jacobian, so a second one adds little to the mean.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from forelens.errors import (
    CORPUS_FILE_BYTES,
    InputError,
    check_file,
)
from forelens.hub import local_path
from forelens.seeds import stream
from forelens.textfiles import announced, json_records, read_text

WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-103-raw-v1/train-00000-of-00002.parquet"
PIECE_CHARACTERS = 2000

_TITLE = re.compile(r"= [^=]+ =")
_RECORD_SUFFIXES = (".parquet", ".json", ".jsonl")


def corpus_pieces(source: str | Path | None) -> Iterator[str]:
    """Pieces of 2,000 characters: the start of every document, then one more of each, and so on.

    A longer list begins with the shorter one, so a fit can be extended.
    """
    try:
        path = local_path(source or WIKITEXT, InputError)
    except InputError as error:
        raise InputError(f"{error} --corpus takes any text file.") from error
    later = []
    for document in _documents(path):
        first, *rest = _pieces(document)
        later.append(rest)
        yield first
    for one_of_each in zip_longest(*later):
        yield from filter(None, one_of_each)


def _pieces(document: str) -> list[str]:
    """The first, then those of the middle in a seeded order, then the last, which may be short."""
    starts = range(0, len(document), PIECE_CHARACTERS)
    pieces = [document[start : start + PIECE_CHARACTERS].strip() for start in starts]
    middle = pieces[1:-1]
    stream("corpus").shuffle(middle)
    pieces[1:-1] = middle
    return pieces


def _documents(path: Path) -> Iterator[str]:
    """A `= Title =` row starts a document, as does each record of a file that has no such rows.

    One that is shorter than a piece runs on into the next. Headings are no part of the text.
    """
    each_row_starts_one = path.suffix.lower() in _RECORD_SUFFIXES
    rows: list[str] = []
    length = 0
    for row in map(str.strip, _rows(path)):
        is_title = bool(_TITLE.fullmatch(row))
        each_row_starts_one &= not is_title
        if (is_title or each_row_starts_one) and length >= PIECE_CHARACTERS:
            yield " ".join(rows)
            rows, length = [], 0
        if row and not row.startswith("="):
            rows.append(row)
            length += len(row) + 1
    if rows:
        yield " ".join(rows)


def _rows(path: Path) -> Iterator[str]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        check_file(path, CORPUS_FILE_BYTES, "corpus")
        try:
            for batch in pq.ParquetFile(path).iter_batches(1024, columns=["text"]):
                yield from batch["text"].cast(pa.string()).drop_null().to_pylist()
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"{path} is not a Parquet file with a `text` column.") from error
    elif suffix in (".json", ".jsonl"):
        for line, record in json_records(path, CORPUS_FILE_BYTES, "corpus"):
            if not isinstance(record.get("text"), str):
                raise InputError(f"{path}, line {line} has no `text`. Each record needs one.")
            yield record["text"]
    else:
        yield from announced(read_text(path, CORPUS_FILE_BYTES, "corpus"), path).split("\n")
