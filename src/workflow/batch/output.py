"""The results file: one record per task, replaced whole or not at all.

`.jsonl` (or `.ndjson`) holds each task's whole JSON object, exactly.

`.csv` is for people: commas, CRLF, and UTF-8 with the byte order mark that Excel needs to show Chinese. It always
has the columns in CSV_COLUMNS. A structured answer and `tool_errors` are JSON in one cell, and text that a
spreadsheet would run as a formula gains a leading apostrophe.
"""

import csv
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from workflow.core.errors import InputError, WorkflowError
from workflow.core.spreadsheet import csv_cell
from workflow.core.text import dumps, printable

# Each column, and where its value is in a task's object.
CSV_COLUMNS = {
    "id": ("id",),
    "status": ("status",),
    "answer": ("answer",),
    "error_code": ("error", "code"),
    "error_message": ("error", "message"),
    "tool_errors": ("tool_errors",),
    "blocked_reason": ("blocked", "reason"),
    "blocked_operation_id": ("blocked", "operation_id"),
    "blocked_call_id": ("blocked", "call_id"),
    "blocked_message": ("blocked", "message"),
    "blocked_command": ("blocked", "command"),
    "input_tokens": ("usage", "input_tokens"),
    "output_tokens": ("usage", "output_tokens"),
    "total_tokens": ("usage", "total_tokens"),
}


def check_output(path: str | os.PathLike[str], input_path: str | os.PathLike[str]) -> None:
    """Raise InputError now for an output that could not be written after hours of work, or that is the input."""
    path = Path(path)
    _is_csv(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"The output {path} is not a regular file. Give the name of a file.")
        if path.exists() and os.path.exists(input_path) and path.samefile(input_path):
            raise InputError(f"The output {path} is the input file, and would replace it. Choose another name.")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and that you may write to."
        ) from None


def write_output(path: str | os.PathLike[str], records: Iterable[Mapping[str, Any]]) -> None:
    """Write the records one at a time, in the format that the extension names.

    An earlier file stays until the new one is whole and on disk, and passes on its permissions. A symbolic link is
    followed. A full disk or a locked file raises WorkflowError.
    """
    is_csv = _is_csv(Path(path))
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".workflow-{uuid.uuid4().hex}.tmp")
    try:
        try:
            with draft.open("x", encoding="utf-8-sig" if is_csv else "utf-8", newline="") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                (_write_csv if is_csv else _write_json_lines)(file, records)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise WorkflowError(
            f"Cannot write {path}: {error.strerror or error}. The results are safe in the database. "
            "Free some space or close the program that holds the file, then run the same command again."
        ) from None


def _is_csv(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell which format to write to {path}. End its name in .jsonl or .csv.")
    return path.suffix.lower() == ".csv"


def _write_json_lines(file: TextIO, records: Iterable[Mapping[str, Any]]) -> None:
    # `printable` also escapes U+2028, at which some readers would split the line.
    file.writelines(printable(dumps(record)) + "\n" for record in records)


def _write_csv(file: TextIO, records: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(file)
    writer.writerow(CSV_COLUMNS)
    for record in records:
        # An empty cell is easier to filter on than "[]".
        record = {**record, "tool_errors": record.get("tool_errors") or None}
        writer.writerow(csv_cell(_pick(record, keys)) for keys in CSV_COLUMNS.values())


def _pick(value: Any, keys: tuple[str, ...]) -> object:
    for key in keys:
        value = None if value is None else value.get(key)
    return value
