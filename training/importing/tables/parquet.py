"""A table in a Parquet file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from turnout.heads.errors import TurnoutError
from turnout.training.importing.tables.columns import Columns, Row
from turnout.training.importing.tables.grid import Grid

ROWS_AT_A_TIME = 1024
TRACES_AT_A_TIME = 32  # Or rows with images.


def read_parquet(path: Path, columns: Columns, every_column: bool) -> Grid:
    """Without `every_column`, only the wanted ones are read, since others may hold images or embeddings."""
    with _opened(path) as file:
        header, class_names = file.schema_arrow.names, _class_names(file.schema_arrow)
    if columns.missing_from(header):
        raise columns.not_found(str(path), [header])
    if not every_column:
        positions = {column.position_in(header) for column in columns}
        header = [name for position, name in enumerate(header) if position in positions]
    has_images = columns.image is not None and columns.image.position_in(header) is not None
    rows_at_a_time = TRACES_AT_A_TIME if has_images else ROWS_AT_A_TIME

    def rows() -> Iterator[Row]:
        number = 0
        with _opened(path) as file:
            for batch in file.iter_batches(rows_at_a_time, columns=header, use_threads=False):
                values = [_values(batch[name], class_names.get(name)) for name in header]
                for cells in zip(*values, strict=True):
                    number += 1
                    yield f"{path}:{number}", cells

    return Grid(str(path), header, rows)


def parquet_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its values by column, for a file of traces."""
    number = 0
    with _opened(path) as file:
        for batch in file.iter_batches(TRACES_AT_A_TIME, use_threads=False):
            for record in batch.to_pylist():
                number += 1
                yield f"{path}:{number}", record


@contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    try:
        with ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        raise TurnoutError(f"{path} cannot be read as Parquet: {error}") from None


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """By column. Hugging Face's `datasets` stores a class as a number, and the numbers' names in the metadata."""
    names = {}
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            for column, feature in features.items():
                match feature:
                    case {"_type": "ClassLabel", "names": list(listed)}:
                        names[column] = dict(enumerate(listed))
    return names


def _values(column: pa.Array, class_names: dict[int, str] | None) -> list[Any]:
    if pa.types.is_timestamp(column.type):  # Python's times have no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    if class_names and pa.types.is_integer(column.type):
        return [class_names.get(number) for number in column.to_pylist()]  # -1 is a row with no label.
    return column.to_pylist()
