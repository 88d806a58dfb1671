"""Rows whose values have types: JSON, Python mappings, data frames and Parquet. Each is read as its JSON would be.

JSON has an object on each line, or an array of objects. Keys follow the header rule; nested values stay as they are.
"""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from itertools import count
from typing import Any

from pydantic_core import to_jsonable_python

from workflow.common.errors import InputError
from workflow.common.text import dumps
from workflow.definition.reading import MAX_INTEGER_DIGITS
from workflow.features.batches.reading.cells import (
    GARBLED,
    LIKE_THOUSANDS,
    MAX_ROW_CHARS,
    BadLine,
    Record,
    WrittenNumber,
    cell_of,
    clean,
    quoted,
)
from workflow.features.batches.reading.source import Reading, Source

# Far deeper than real context, and far from the recursion limit of whatever reads it later.
MAX_ROW_DEPTH = 64
_TOO_DEEP = f"it is nested more than {MAX_ROW_DEPTH} levels deep. Flatten it."
_PIECE_CHARS = 65_536
_COMMENTS = ("#", "//")
_BLANK = re.compile(r"\s*")
_BATCH_API_KEYS = {"custom_id", "body"}


_ROWS_AT_ONCE = 256
_PARQUET_BUFFER_BYTES = 1 << 20


class _RecordMaker:
    """Turns one file's objects into records."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._overridden: set[str] = set()

    def keeps(self, key: str) -> bool:
        reading = self._reading
        may_drop = reading.used is not None or (reading.ignored and reading.name_of(key) in reading.ignored)
        return not may_drop or reading.keeps(reading.name_of(key))

    def record(self, place: int, parsed: object) -> Record:
        """The record of one parsed row. Raises ValueError, with the cause and the fix."""
        if not isinstance(parsed, dict):
            raise ValueError(f"it is not a JSON object. Write each row as {_example(self._reading)}.")
        if parsed.keys() >= _BATCH_API_KEYS and self._reading.needs_input and "input" not in parsed:
            parsed = self._of_batch_api(parsed)
        named = ((self._reading.name_of(key), value) for key, value in parsed.items())
        values = _unique_keys([(k, clean(v) if isinstance(v, str) else v) for k, v in named if self._reading.keeps(k)])
        _check_value(values, MAX_ROW_DEPTH)
        filled = {name: value for name, value in values.items() if value not in (None, "")}
        return Record(place, filled, named=values.keys())

    def _of_batch_api(self, request: dict[str, Any]) -> dict[str, Any]:
        """A line of a Batch API input file, as a plain row."""
        body = request["body"]
        if not isinstance(body, dict) or "input" not in body or not str(request.get("url")).endswith("/responses"):
            raise ValueError('it is a Batch API request, but not for /v1/responses with an "input" in its body.')
        for name in sorted(body.keys() - self._overridden - {"input"}):
            self._overridden.add(name)
            self._reading.notes.append(f"The file's {quoted('body.' + name)} is not used: the agent's settings apply.")
        others = {key: value for key, value in request.items() if key not in ("method", "url", "body")}
        if "custom_id" not in self._reading.needed:
            others["id"] = others.pop("custom_id")
        return others | {"input": body["input"]}


def _example(reading: Reading) -> str:
    return dumps({next(iter(reading.parameters or ()), "input"): "..."}).replace(":", ": ")


def read_json(source: Source) -> Iterator[Record | BadLine]:
    texts = (clean(piece) for _, piece in source.pieces(_PIECE_CHARS))
    start = next((text for text in texts if text and not text.startswith(_COMMENTS)), "")
    if not start and (source.reading.format or source.suffix[1:]) == "json":
        raise BadLine(1, "it is empty. Check that it is the right file. With no rows, it should hold [].")
    if start.startswith("{") and (rows := _rows_in_lone_object(source)) is not None:
        yield from read_objects(rows, source.reading, is_json=True)
        return
    if not (start == "{" or start.startswith("[")):
        yield from _line_by_line(source)
        return
    source.reading.unit = "row"  # a whole array may be on one line
    try:
        yield from _spanning_lines(source)
    except BadLine:
        source.reading.unit = "line"  # of a fault in the text itself
        raise


def _rows_in_lone_object(source: Source) -> list[Any] | None:
    """The rows that a file of one object wraps, as an API's reply does. None for any other file.

    Raises InputError if that object is a table in another shape, or if it is unclear which list has the rows.
    """
    text, reading = _JsonText(source), source.reading
    try:
        whole = text.value()
        if text.next_character() or not isinstance(whole, dict) or whole.keys() >= _BATCH_API_KEYS:
            return None
    except BadLine:
        return None  # the reader of its lines says what is wrong
    as_one, wanted = "If it is one row, put it in [ ].", reading.needed or [*(reading.parameters or ())]
    lists = {path: rows for path, rows in _lists_in(whole) if any(_has_any(row, wanted, reading) for row in rows)}
    if len(lists) == 1 and not _has_any(whole, wanted, reading):
        path, rows = lists.popitem()
        reading.notes.append(f"Read the list {quoted(path)}.")
        return rows
    if lists and not all(_has_any(whole, [name], reading) for name in reading.needed):
        raise InputError(
            f"{source.name} is one object, and its rows may be in {', '.join(map(quoted, lists))}. "
            f"Save just the list of rows, as `jq .NAME` prints it. {as_one}"
        )
    if _is_table_by_columns(whole):
        raise InputError(
            f"{source.name} is one object, which looks like a whole table. Write a list with an object for each row, "
            f'as pandas does with to_json(orient="records"). {as_one}'
        )
    return None


def _lists_in(whole: dict[str, Any], levels_left: int = MAX_ROW_DEPTH) -> Iterator[tuple[str, list[Any]]]:
    """Each list that is reached through objects alone, with its path."""
    for key, value in whole.items():
        if isinstance(value, list):
            yield key, value
        elif isinstance(value, dict) and levels_left:
            yield from ((f"{key}.{path}", found) for path, found in _lists_in(value, levels_left - 1))


def _has_any(row: object, names: list[str], reading: Reading) -> bool:
    values = {reading.name_of(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    return any(name in values or cell_of(values, name) is not None for name in names)


def _is_table_by_columns(whole: dict[str, Any]) -> bool:
    """Whether every member is an object with the same keys, or a list of as many plain values; or it is split so."""
    members = list(whole.values())
    if members and all(isinstance(each, dict) for each in members):
        return all(each.keys() == members[0].keys() for each in members) and (
            len(members) > 1 or all(key.isdecimal() for key in members[0])
        )
    if members and all(isinstance(each, list) and not any(isinstance(v, dict) for v in each) for each in members):
        return len(set(map(len, members))) == 1 or whole.keys() >= {"columns", "data"}
    return False


def _line_by_line(source: Source) -> Iterator[Record | BadLine]:
    rows, decoder = _RecordMaker(source.reading), _decoder_for(source.reading)
    for line, text in enumerate(map(clean, source.lines()), 1):
        if text.startswith(_COMMENTS):
            yield BadLine(line, "it is a comment, which JSON Lines does not allow. Delete it.")
        elif text:
            try:
                yield rows.record(line, decoder.decode(text))
            except json.JSONDecodeError as error:
                cause = f"it is not JSON ({error.msg}: column {error.colno}). Put one whole object on each line."
                if line == 1 and not text.startswith("{"):
                    raise BadLine(line, cause + source.reading.option_hint("For a table, add --format csv.")) from None
                yield BadLine(line, cause)
            except RecursionError:
                yield BadLine(line, _TOO_DEEP)
            except ValueError as error:
                yield BadLine(line, str(error))


def _spanning_lines(source: Source) -> Iterator[Record | BadLine]:
    """The records of an array, or of indented objects one after another, as jq prints them."""
    rows, text = _RecordMaker(source.reading), _JsonText(source)
    in_array = text.take("[")
    for number in count(1):
        if text.take("]") if in_array else not text.next_character():
            break
        if in_array and number > 1 and not text.take(","):
            raise BadLine(text.line, "a comma or the closing ] is missing. The file may have been cut short.")
        parsed = text.value()
        try:
            yield rows.record(number, parsed)
        except ValueError as error:
            yield BadLine(number, str(error))
    if text.next_character():
        raise BadLine(text.line, "there is more after the array. Keep one array, or put one object on each line.")


class _JsonText:
    """Reads JSON values from a text, and holds about one of them at a time."""

    def __init__(self, source: Source) -> None:
        self._pieces, self._decoder = source.pieces(_PIECE_CHARS), _decoder_for(source.reading)
        self._held, self._at, self._first_line = "", 0, 1

    @property
    def line(self) -> int:
        return self._first_line + self._held.count("\n", 0, self._at)

    def next_character(self) -> str:
        while True:
            self._at = blank.end() if (blank := _BLANK.match(self._held, self._at)) else self._at
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self._at += found
        return found

    def value(self) -> object:
        self.next_character()
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._held, self._at)
                return value
            except json.JSONDecodeError as error:
                line = self._first_line + error.lineno - 1
                is_long = len(self._held) - self._at > MAX_ROW_CHARS
                if is_long or not self._read_more():
                    other = f", or its row has over {MAX_ROW_CHARS:,} characters" if is_long else ""
                    raise BadLine(line, f"it is not JSON ({error.msg}){other}. Correct it.") from None
            except RecursionError:
                raise BadLine(self.line, _TOO_DEEP) from None
            except ValueError as error:
                raise BadLine(self.line, str(error)) from None

    def _read_more(self) -> bool:
        """Hold more of the text, and return whether there was any.

        It at least doubles what is held, so that a long value is parsed only a few times.
        """
        parts = [self._held[self._at :]]
        wanted = max(len(parts[0]), _PIECE_CHARS)
        while wanted > 0 and (piece := next(self._pieces, None)):
            parts.append(piece[1])
            wanted -= len(piece[1])
        if len(parts) > 1:
            self._first_line, self._held, self._at = self.line, "".join(parts), 0
        return len(parts) > 1


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {quoted(key)} appears twice. Remove or rename one.")
        result[key] = value
    return result


def _decoder_for(reading: Reading) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=WrittenNumber if reading.parameters else None)


def _check_value(value: object, levels_left: int) -> None:
    """Raise ValueError for a value that is garbled, not finite or nested too deeply."""
    if isinstance(value, str) and GARBLED.search(value):
        raise ValueError("it is garbled: it holds NUL or half a character. Export it again.")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("it holds NaN or an infinite number. Write null, or put it in quotes.")
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(_TOO_DEEP)
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(member, levels_left - 1)


def read_objects(rows: Any, reading: Reading, *, is_json: bool = False) -> Iterator[Record | BadLine]:
    reading.unit = "row"
    maker = _RecordMaker(reading)
    for number, row in enumerate(_mappings(rows), 1):
        try:
            if is_json and reading.parameters:  # its numbers keep their digits
                yield maker.record(number, row)
                continue
            if hasattr(row, "_fields"):  # a named tuple, or a row of SQLAlchemy
                row = _unique_keys(list(zip(row._fields, row, strict=True)))
            if not hasattr(row, "keys"):
                raise ValueError(f"it is a {type(row).__name__}. Give each row as a mapping: {_example(reading)}.")
            kept = (name for name in row.keys() if maker.keeps(str(name)))  # noqa: SIM118 (a sqlite3.Row)
            yield maker.record(number, _unique_keys([(str(name), _value(name, row[name], reading)) for name in kept]))
        except ValueError as error:
            yield BadLine(number, str(error))


def readable_in_a_thread(rows: Any) -> Any:
    """The rows, made a plain iterable if they are an async one. Call it on their event loop, and read in a thread."""
    if isinstance(rows, Iterable) or not isinstance(rows, AsyncIterable):
        return rows
    loop, source = asyncio.get_running_loop(), aiter(rows)

    async def next_page() -> list[Any]:
        page: list[Any] = []
        with suppress(StopAsyncIteration):
            while len(page) < _ROWS_AT_ONCE:
                page.append(await anext(source))
        return page

    def each_row() -> Iterator[Any]:
        while True:
            yield from (page := asyncio.run_coroutine_threadsafe(next_page(), loop).result())
            if len(page) < _ROWS_AT_ONCE:
                return

    return each_row()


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


def _value(name: object, value: Any, reading: Reading) -> Any:
    if reading.is_statement and isinstance(value, Decimal) and LIKE_THOUSANDS.fullmatch(str(value)):
        return float(value)
    if type(value) not in (str, int, float) and reading.as_argument and not isinstance(value, date):
        if isinstance(value, Decimal) and abs(value.adjusted()) < MAX_INTEGER_DIGITS:
            return None if value.is_nan() else f"{value:f}"
        if reading.name_of(str(name)) in (reading.parameters or ()):
            with suppress(InputError):  # NaN and NumPy's types are known below
                value = reading.as_argument(value)
    return _as_json_value(name, value)


def _as_json_value(name: object, value: Any) -> Any:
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
