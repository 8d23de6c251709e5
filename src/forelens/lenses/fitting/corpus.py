"""Cut a corpus into prompts, as was done for the released lenses."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from forelens.errors import InputError
from forelens.hub import local_path
from forelens.inputs.json_files import json_records
from forelens.inputs.text import read_text
from forelens.limits import CORPUS_FILE_BYTES, check_file

WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-103-raw-v1/train-00000-of-00002.parquet"
PIECE_CHARACTERS = 2000


def corpus_pieces(source: str | Path | None) -> Iterator[str]:
    """Consecutive pieces of 2,000 characters. Empty rows and `= headings =` are no part of them."""
    text = ""
    for row in _rows(source or WIKITEXT):
        row = row.strip()
        if not row or row.startswith("="):
            continue
        text = f"{text} {row}"
        whole = len(text) - len(text) % PIECE_CHARACTERS
        for start in range(0, whole, PIECE_CHARACTERS):
            yield text[start : start + PIECE_CHARACTERS].strip()
        text = text[whole:]
    if text.strip():
        yield text.strip()


def _rows(source: str | Path) -> Iterator[str]:
    try:
        path = local_path(source, InputError)
    except InputError as error:
        raise InputError(f"{error} --corpus takes any text file.") from error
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
        yield from read_text(path, CORPUS_FILE_BYTES, "corpus").text.split("\n")
