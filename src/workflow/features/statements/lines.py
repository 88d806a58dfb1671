"""The statement's side: its lines, read by the readers of batches."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workflow.common.errors import InputError
from workflow.features.batches.reading.cells import BadLine, as_text, cell_of, listed_columns, quoted
from workflow.features.batches.reading.files import Problems, records_of
from workflow.features.batches.reading.objects import read_objects
from workflow.features.batches.reading.source import Reading, source_name


class Line(NamedTuple):
    """One line of a statement, with a cell for each match. An empty cell is None."""

    number: int
    cells: list[Any]


class Statement:
    """A file or some rows, which can be read once. `only` has the columns and values that choose its lines."""

    def __init__(self, source: Any, columns: Sequence[str], only: Sequence[tuple[str, str]], **how: Any) -> None:
        self._columns = columns
        self._only = {column: {value.casefold() for name, value in only if name == column} for column, _ in only}
        needed = list(dict.fromkeys([*columns, *self._only]))
        self.reading = Reading(needed=needed, used=needed, is_statement=True, matched=columns, **how)
        if isinstance(source, str | os.PathLike):
            self.name, self._records = source_name(Path(source)), records_of(Path(source), self.reading)
        else:
            self.name, self._records = "The statement", read_objects(source, self.reading)
        self.left_out = 0

    def lines(self) -> Iterator[Line]:
        """Each chosen line. At the end, it raises InputError if any was unreadable, or a column was never there."""
        problems, count = Problems(self.name, self.reading), 0
        unseen = dict.fromkeys(self.reading.needed)
        for record in self._records:
            if isinstance(record, BadLine):
                problems.add(record)
                continue
            values = record.unformatted or record.values
            unseen = {column: None for column in unseen if cell_of(values, column) is None}
            if all(as_text(cell_of(values, column)).casefold() in wanted for column, wanted in self._only.items()):
                count += 1
                yield Line(record.line, [cell_of(values, column) for column in self._columns])
            else:
                self.left_out += 1
        problems.raise_if_any()
        lacking = [column for column in unseen if column not in self.reading.columns]
        if lacking and count + self.left_out:
            found = listed_columns(self.reading.columns)
            raise InputError(f"{self.name} has no column {quoted(lacking[0])}. Its columns are: {found}.")
        if self.left_out and not count:
            raise InputError(
                f"--only leaves out every line of {self.name}. Check its values against the statement's own."
            )
