"""What the user has said about how to read the rows, and what reading them has found."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field

from workflow.common.errors import InputError
from workflow.features.batches.reading.cells import column_name, quoted

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet")


@dataclass(slots=True, kw_only=True)
class Reading:
    """One reading of one file."""

    needed: list[str]  # the columns that a header must name
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    ignored: frozenset[str] = frozenset()  # names, or places counted from 1
    hidden_rows: str | None = None
    quoting: str | None = None
    has_options: bool = True  # False for a command that has none of the above, so that no message offers one
    # Found:
    unit: str = "line"  # what a record's place counts
    columns: dict[str, None] = field(default_factory=dict)  # in the file's order, less the ignored
    dropped: set[str] = field(default_factory=set)  # what of `ignored` the file had, with the names of those places
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("--format", self.format, FORMATS),
            ("--hidden-rows", self.hidden_rows, ("run", "skip")),
            ("--quoting", self.quoting, ("csv", "none")),
        ):
            if value not in (None, *choices):
                raise InputError(f"{option} cannot be {value!r}. Use one of: {', '.join(choices)}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"There is no text encoding {self.encoding!r}. Give --encoding one such as windows-1252 or gbk."
            ) from None

    def keeps(self, name: str, place: int | None = None) -> bool:
        """Whether a column is read. `place` is given for a column of a table."""
        if asked := self.ignored & {name, str(place or name)}:
            self.dropped |= asked | {name}
            return False
        if name:
            self.columns[name] = None
        return True

    def way_on(self, advice: str) -> str:
        """The end of a message that names an option."""
        return f" {advice}" if self.has_options else ""

    def ignoring(self, column: str | int) -> str:
        if column in self.needed or column in ("id", "tenant"):
            return ""
        word = column if isinstance(column, int) or column.isidentifier() else quoted(column)
        return self.way_on(f"To leave the column out, add --ignore-column {word}.")


def ignored_columns(given: Iterable[str | int] | str) -> frozenset[str]:
    return frozenset(column_name(str(each)) for each in ([given] if isinstance(given, str | int) else given)) - {""}
