"""Reads the records of a file in any of the formats, and gathers its problems."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from workflow.batch.cells import BadLine, Record
from workflow.batch.delimited import read_delimited
from workflow.batch.json_lines import read_json_lines
from workflow.core.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson")
# Enough to show the pattern, and still one screen.
MAX_PROBLEMS_SHOWN = 20


class Problems:
    """A file's bad lines, gathered into one error that shows the first few and counts the rest."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._shown: list[str] = []
        self._count = 0

    def add(self, problem: BadLine) -> None:
        self._count += 1
        if self._count <= MAX_PROBLEMS_SHOWN:
            self._shown.append(str(problem))

    def raise_if_any(self) -> None:
        if self._count:
            title = f"{self._path} has {self._count:,} problem{'s' if self._count > 1 else ''}, so nothing was run:"
            rest = self._count - len(self._shown)
            raise InputError("\n  ".join([title, *self._shown, *([f"and {rest:,} more."] if rest else [])]))


def read_records(path: Path, needed: list[str]) -> Iterator[Record | BadLine]:
    try:
        before = path.stat()
        if not stat.S_ISREG(before.st_mode):
            raise InputError(f"{path} is a folder, a pipe or a device. Give the name of a file.")
        match path.suffix.lower():
            case suffix if suffix in JSON_SUFFIXES:
                yield from read_json_lines(path)
            case ".csv" | ".tsv" | ".txt":
                yield from read_delimited(path, needed)
            case ".xlsx":
                from workflow.batch.workbook import read_workbook  # openpyxl is slow to import.

                yield from read_workbook(path, needed)
            case ".xls" | ".xlsb" | ".xlsm" | ".ods" | ".numbers":
                raise InputError(f'Cannot read {path.suffix} files. Save {path} as .xlsx, or as "CSV UTF-8".')
            case _:
                raise InputError(
                    f"Cannot tell the format of {path}. Use .jsonl (one JSON object on each line), .csv, .tsv or .xlsx."
                )
        after = path.stat()
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise InputError(f"{path} changed while it was being read. Wait until it is complete, then try again.")
    except BadLine as problem:
        yield problem
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
