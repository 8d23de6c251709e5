"""Read a Parquet file's rows, unless they would unpack to too much."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from forelens.errors import InputError
from forelens.inputs.cells import Row, flattened
from forelens.limits import QUESTION_FILE_BYTES, QUESTION_FILE_CELLS, check_unpacked


def parquet_rows(path: Path) -> list[Row]:
    try:
        with pq.ParquetFile(path) as file:
            _check_declared_size(file.metadata, path)
            # Repeated values are stored once, so only decoding shows their size.
            batches, size = [], 0
            for batch in file.iter_batches(batch_size=256):
                batches.append(batch)
                size += batch.nbytes
                check_unpacked(path, size, QUESTION_FILE_BYTES)
        records = [record for batch in batches for record in batch.to_pylist()]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"Can't read {path} as Parquet ({error}). Check that it is complete."
        ) from error
    return [Row(f"row {number}", flattened(record)) for number, record in enumerate(records, 1)]


def _check_declared_size(metadata: pq.FileMetaData, path: Path) -> None:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    check_unpacked(path, sum(group.total_byte_size for group in groups), QUESTION_FILE_BYTES)
    cells = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    if cells > QUESTION_FILE_CELLS:
        raise InputError(
            f"{path} unpacks to more than {QUESTION_FILE_CELLS:,} cells. Use a part of it."
        )
