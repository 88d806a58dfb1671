"""Rows that have types already: Python mappings, data frames and Parquet. Each is read as its JSON would be."""

import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time
from typing import Any

from pydantic_core import to_jsonable_python

from workflow.common.errors import InputError
from workflow.features.batches.reading.cells import BadLine, Record, quoted
from workflow.features.batches.reading.json_rows import JsonRows, unique_keys
from workflow.features.batches.reading.options import Reading
from workflow.features.batches.reading.source import Source

_ROWS_AT_ONCE = 256
_PARQUET_BUFFER_BYTES = 1 << 20


def read_objects(rows: Any, reading: Reading) -> Iterator[Record | BadLine]:
    reading.unit = "row"
    json_rows = JsonRows(reading)
    for number, row in enumerate(_mappings(rows), 1):
        try:
            if not hasattr(row, "keys"):
                raise ValueError(f'it is a {type(row).__name__}. Give each row as a mapping: {{"input": "..."}}.')
            kept = (name for name in row.keys() if json_rows.keeps(str(name)))  # noqa: SIM118 (a sqlite3.Row)
            yield json_rows.record(number, unique_keys([(str(name), _plain(name, row[name])) for name in kept]))
        except ValueError as error:
            yield BadLine(number, str(error))


def read_parquet(source: Source) -> Iterator[Record | BadLine]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError("Parquet needs an extra. Run: pip install 'responses-workflow[parquet]'") from None
    try:
        with source.open() as file:
            table = parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            # Where pandas keeps an index that has no name.
            names = [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]
            groups = table.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
            yield from read_objects((row for group in groups for row in group.to_pylist()), source.reading)
    except (ArrowException, OSError):
        raise InputError(f"{source.name} is damaged, or is not a Parquet file. Export it again.") from None


def _mappings(rows: Any) -> Any:
    if hasattr(rows, "itertuples"):
        return _of_pandas(rows)
    if hasattr(rows, "iter_rows") and hasattr(rows, "schema"):  # Polars
        return iter(rows.iter_rows(named=True))
    if hasattr(rows, "to_batches"):  # Arrow
        return (row for group in rows.to_batches(_ROWS_AT_ONCE) for row in group.to_pylist())
    if isinstance(rows, Mapping | bytes) or hasattr(rows, "read") or not isinstance(rows, Iterable):
        raise InputError(f"The rows are a {type(rows).__name__}. Give a path, an iterable of mappings or a DataFrame.")
    return rows


def _of_pandas(frame: Any) -> Iterator[dict[str, Any]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"The DataFrame has several columns named {quoted(str(twice))}. Rename or drop all but one.")
    for row in frame.itertuples(index=False, name=None):
        yield dict(zip(frame.columns, row, strict=True))


def _plain(name: object, value: Any) -> Any:
    if type(value) in (str, int, bool):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        value = value.date()  # as in a workbook, since pandas has no type for a day
    if isinstance(value, date):
        return value.isoformat()
    try:
        plain = to_jsonable_python(sorted(value) if isinstance(value, set) else value, fallback=_of_numpy)
    except (ValueError, TypeError):
        raise ValueError(
            f"{quoted(str(name))} holds a {type(value).__name__}, which has no JSON form. "
            "Convert it, or name the column in --ignore-column."
        ) from None
    if isinstance(plain, float):
        # One missing value makes pandas turn a column of whole numbers into floats.
        return None if math.isnan(plain) else int(plain) if plain.is_integer() and abs(plain) < 2**53 else plain
    return plain


def _of_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()
