"""The results file that is about to be replaced. Once a row is pruned, it has the only copy of that row's answer."""

import csv
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from zipfile import BadZipFile

from workflow.common.errors import WorkflowError
from workflow.common.text import Json, csv_cell, dumps, loads
from workflow.features.batches.reading.cells import MAX_ROW_CHARS
from workflow.features.batches.results.records import RowResult


class EarlierResults:
    """Looks up the records of an earlier output, which is read only once a pruned row is met. Close it afterwards."""

    def __init__(self, path: Path, suffix: str) -> None:
        self._path, self._suffix = path, suffix
        self._index = sqlite3.connect("")

    def close(self) -> None:
        self._index.close()

    def of(self, result: RowResult) -> Json | None:
        """The earlier record of a pruned row, if it tells how that row ended."""
        if not (result.is_pruned and result.task and self._is_indexed):
            return None
        id = csv_cell(result.id) if self._suffix == ".csv" else result.id
        found = self._index.execute("SELECT record FROM records WHERE id = ?", (id,)).fetchone()
        record: Json = loads(found[0]) if found else {}
        return record if record.get("status") == result.task.status else None

    @cached_property
    def _is_indexed(self) -> bool:
        if not self._path.exists():
            return False
        self._index.execute("CREATE TABLE records (id TEXT PRIMARY KEY, record TEXT)")
        try:
            records = ((record["id"], dumps(record)) for record in self._records())
            self._index.executemany("INSERT OR IGNORE INTO records VALUES (?, ?)", records)
        except (ValueError, LookupError, TypeError, SyntaxError, csv.Error, BadZipFile, sqlite3.ProgrammingError):
            raise WorkflowError(
                f"{self._path} may have the only answers of rows that were pruned, but it is no longer as it was "
                "written, so it was left alone. The rows have run. Run the same command with another --output."
            ) from None
        return True

    def _records(self) -> Iterator[Json]:
        if self._suffix == ".xlsx":
            from openpyxl import load_workbook
            from openpyxl.utils.escape import unescape

            with (
                self._path.open("rb") as binary,
                closing(load_workbook(binary, read_only=True, data_only=True)) as book,
            ):
                rows = book["Results"].iter_rows(values_only=True)
                header = [str(heading) for heading in next(rows, ())]
                for row in filter(any, rows):
                    cells = (unescape(cell) if isinstance(cell, str) else cell for cell in row)
                    yield dict(zip(header, cells, strict=False))
            return
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.DictReader(file) if self._suffix == ".csv" else map(loads, file)
