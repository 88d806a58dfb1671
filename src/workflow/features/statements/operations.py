"""The log's side: one tool's operations, with the values of the matched fields.

It reads the audit views, so an auditor's role will do. Only a value that they mask is read from the tables.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, select, text
from sqlalchemy.exc import ProgrammingError

from workflow.common.errors import InputError
from workflow.common.paging import in_pages
from workflow.common.text import MASK, Json, loads
from workflow.database.snapshots import ROWS_AT_ONCE, streamed
from workflow.database.tables import operations, steps
from workflow.features.batches.reading.cells import quoted
from workflow.features.statements.matches import ARGUMENTS, RESULT, Match
from workflow.ledger import envelope
from workflow.ledger.operation import OperationStatus
from workflow.log.codec import Kind
from workflow.store.first_calls import AS_RUN

_MAX_NAMES_SHOWN = 40
# Any other outcome may have been stored long after the effect, as an operator's verdict is.
_TIME = "CASE WHEN o.status = 'succeeded' AND o.settled_by = 'tool' THEN o.settled_at ELSE o.started_at END"


@dataclass(frozen=True, slots=True)
class Scope:
    """The operations that a statement should show. Its times are spelled as the views' are."""

    tool: str
    tenant: str | None
    since: str | None
    until: str | None

    @property
    def condition(self) -> str:
        """SQL that holds for those of the tool's operations that are in it, and is never null."""
        parts = {
            "COALESCE(o.tenant, '') = :tenant": self.tenant,
            f"{_TIME} >= :since": self.since,
            f"{_TIME} < :until": self.until,
        }
        return " AND ".join(part for part, value in parts.items() if value) or "1 = 1"

    def bound(self, sql: str) -> Any:
        values = {name: getattr(self, name) for name in self.__slots__ if f":{name}" in sql}
        return text(sql).params(values)


class Logged(NamedTuple):
    """One operation, with a value for each match."""

    id: str
    task_id: str
    tenant: str | None
    status: str
    attempts: int
    at: str
    undone_by: str | None
    values: list[Any]
    lacking: list[int]  # the matches whose arguments or result the log does not hold: erased, or yet to come


class ToolOperations:
    """Reads one tool's operations from one snapshot, and marks the matches that turn out to be sensitive."""

    def __init__(self, connection: Connection, scope: Scope, matches: Sequence[Match]) -> None:
        self._connection, self._scope, self._matches = connection, scope, matches
        self._sources = {match.source for match in matches}
        self._has_erased = False
        # For each field that no operation has had so far, the names that they had in its place.
        self._unseen: dict[str, set[str] | None] = {
            match.field: None for match in matches if match.source in (ARGUMENTS, RESULT)
        }

    def check_scope(self) -> None:
        """Raises InputError for a tool or a tenant that has no operation: a slip must not pass for a quiet day."""
        scope, view = self._scope, "FROM workflow_audit_operations"
        if not self._names(f"SELECT tool {view} WHERE tool = :tool LIMIT 1"):
            tools = self._names(f"SELECT DISTINCT tool {view} WHERE tool <> '' ORDER BY tool LIMIT {_MAX_NAMES_SHOWN}")
            advice = f"Use one of: {', '.join(tools)}." if tools else "It has none at all. Check --db."
            raise InputError(f"The log has no operation of the tool {quoted(scope.tool)}. {advice}")
        if scope.tenant and not self._names(f"SELECT tool {view} WHERE tool = :tool AND tenant = :tenant LIMIT 1"):
            raise InputError(
                f"The log has no operation of {scope.tool} for the tenant {quoted(scope.tenant)}. Check its spelling."
            )

    def _names(self, sql: str) -> list[str]:
        return list(self._connection.scalars(self._scope.bound(sql)))

    def check_fields(self) -> None:
        """Raises InputError for a field that no operation has. Call it once those in scope are read."""
        # A quiet day may lack a field that other days have.
        for _ in self.read(in_scope=False) if self._unseen else ():
            if not self._unseen:
                break
        for field, names in self._unseen.items():
            if names is not None:
                known = ", ".join(sorted(names)) or field.partition(".")[0]
                raise InputError(f"No operation of {self._scope.tool} has {field}. Use one of: {known}.")
        # Where every value is erased, nothing says that the field is not sensitive.
        for match in self._matches:
            match.is_sensitive |= match.field in self._unseen and self._has_erased

    def read(self, *, in_scope: bool) -> Iterator[Logged]:
        """The operations in the scope, or else the tool's others."""
        query = self._scope.bound(f"""
            SELECT o.operation_id, o.task_id, o.tenant, o.status, o.attempts, CAST({_TIME} AS text), o.undone_by,
                {"o.final_arguments" if ARGUMENTS in self._sources else "NULL"},
                {"o.result" if RESULT in self._sources else "NULL"}
            FROM workflow_audit_operations o
            WHERE o.tool = :tool AND {"" if in_scope else "NOT"} ({self._scope.condition})
        """)
        for rows in in_pages(streamed(self._connection, query), ROWS_AT_ONCE):
            page = [
                self._with_values(Logged._make([*row, [], []]), arguments, result) for *row, arguments, result in rows
            ]
            yield from self._unmasked(page)

    def _with_values(self, operation: Logged, arguments: str | None, result: str | None) -> Logged:
        sources: Json = {"operation_id": operation.id, "tenant": operation.tenant}
        sources |= {name: loads(json) for name, json in ((ARGUMENTS, arguments), (RESULT, result)) if json is not None}
        values = [self._value(each, sources[each.source]) if each.source in sources else None for each in self._matches]
        lacking = [place for place, match in enumerate(self._matches) if match.source not in sources]
        self._has_erased |= bool(lacking) and operation.status == OperationStatus.SUCCEEDED
        return operation._replace(values=values, lacking=lacking)

    def _value(self, match: Match, value: Any) -> Any:
        path = match.path
        for depth, name in enumerate(path):
            if value == MASK:
                break
            members = {str(place): each for place, each in enumerate(value)} if isinstance(value, list) else value
            if not (isinstance(members, dict) and name in members):
                if match.field in self._unseen:
                    names = self._unseen[match.field] = self._unseen[match.field] or set()
                    # Below a sensitive field, even the names are hidden.
                    if isinstance(members, dict) and len(names) < _MAX_NAMES_SHOWN and not match.is_sensitive:
                        names.update(".".join([match.source, *path[:depth], each]) for each in members)
                return None
            value = members[name]
        self._unseen.pop(match.field, None)
        return value

    def _unmasked(self, page: list[Logged]) -> Iterable[Logged]:
        masked = set()
        for operation in page:
            for match, value in zip(self._matches, operation.values, strict=True):
                if isinstance(value, str | dict | list) and MASK in str(value):
                    match.is_sensitive = True
                    masked.add(operation.id)
        if not masked:
            return page
        try:
            exact = _exact_content(self._connection, masked)
        except ProgrammingError:
            field = next(match.field for match in self._matches if match.is_sensitive)
            raise InputError(
                f"{field} is sensitive, and this database role sees only its mask. Leave that match out, or use a "
                "role that may read the log's tables."
            ) from None
        return (self._with_values(each, *exact[each.id]) if each.id in masked else each for each in page)


def _exact_content(connection: Connection, ids: set[str]) -> dict[str, tuple[str | None, str | None]]:
    """The arguments that ran and the result, unmasked, by operation."""
    outputs = steps.alias("outputs")
    of_call = (steps.c.task_id == operations.c.task_id) & (steps.c.call_id == operations.c.call_id)
    of_output = (outputs.c.task_id == operations.c.task_id) & (outputs.c.seq == operations.c.output_seq)
    query = (
        select(operations.c.id, AS_RUN, operations.c.result, outputs.c.content)
        .outerjoin_from(operations, steps, of_call & (steps.c.kind == Kind.FUNCTION_CALL))
        .outerjoin(outputs, of_output)
        .where(operations.c.id.in_(ids))
    )
    return {
        id: (arguments, envelope.data_of(output) if output else result)
        for id, arguments, result, output in connection.execute(query)
    }
