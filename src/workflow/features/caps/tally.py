"""The sums of one cap, kept in step with the operations.

Each attempt has an entry, which outlasts an erasure. A total is the sum of the entries whose `leaves_at` is set.
Whatever changes an operation only adds a row to `workflow_cap_changes`, with no app and no lock. Whoever next needs a
sum takes those rows in, so a check costs as much as has changed since the one before, however much is stored.

Only the holder of the cap's row in `workflow_caps` changes entries and totals. It locks nothing else afterwards.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Text, bindparam, func, select, tuple_

from workflow.common.paging import in_pages
from workflow.common.text import Json, loads
from workflow.database import bulk
from workflow.database.tables import cap_changes, cap_entries, cap_totals, caps, operations, steps
from workflow.features.caps.amounts import EXACT, UNKNOWN, Meter, Spending
from workflow.ledger.identity import fingerprint
from workflow.ledger.operation import FAILED, NO_TASK, SUCCEEDED, UNSETTLED
from workflow.store.first_calls import AS_RUN
from workflow.store.registry import next_operations

PAGE = 500
# The `leaves_at` of an unsettled operation. JSON has no infinity.
NEVER = 1e18
# A check drops this many entries that have left the window, and more only for as long as its call does not fit.
_EXPIRED_AT_ONCE = 50
_OPERATIONS_IN_A_PAGE = 2000

_entry, _operation, _undos = cap_entries.c, operations.c, operations.alias("undos")
_CAP, _IDS = bindparam("of_cap", type_=Text), bindparam("ids", type_=Text, expanding=True)
_OF_ITS_CALL = (steps.c.task_id == _operation.task_id, steps.c.call_id == _operation.call_id)
_STATES = select(
    *(_operation[name] for name in ("id", "tenant", "status", "attempt", "task_id", "call_id")),
    func.coalesce(_operation.settled_at, _operation.started_at).label("started_by"),
    select(_undos.c.status).where(_undos.c.id == _operation.undo_id).scalar_subquery().label("undo_status"),
).where(_operation.id.in_(_IDS))
_CALLS = select(
    _operation.id,
    select(AS_RUN).where(*_OF_ITS_CALL, steps.c.kind == "function_call").scalar_subquery().label("arguments"),
    select(func.max(steps.c.at)).where(*_OF_ITS_CALL, steps.c.kind == "tool_started").scalar_subquery().label("at"),
).where(_operation.id.in_(_IDS))
_ENTRIES = select(cap_entries).where(_entry.cap == _CAP, _entry.operation_id.in_(_IDS))
_CHANGES = select(cap_changes).where(cap_changes.c.cap == _CAP).limit(bindparam("most"))
_DROP_CHANGE = cap_changes.delete().where(
    cap_changes.c.cap == _CAP, cap_changes.c.operation_id == bindparam("id"), cap_changes.c.stamp == bindparam("seen")
)
_TOTALS = select(cap_totals.c.bucket, cap_totals.c.spent).where(cap_totals.c.cap == _CAP, cap_totals.c.bucket.in_(_IDS))
_EXPIRY_ORDER = (_entry.leaves_at, _entry.operation_id, _entry.attempt)
_EXPIRED = (
    select(cap_entries)
    .where(_entry.cap == _CAP, _entry.bucket == bindparam("in_bucket"), _entry.leaves_at <= bindparam("now"))
    .where(tuple_(*_EXPIRY_ORDER) > tuple_(*map(bindparam, ("after_at", "after_id", "after_attempt"))))
    .order_by(*_EXPIRY_ORDER)
    .limit(bindparam("most"))
)


class Entry(NamedTuple):
    """What one attempt adds to a cap."""

    cap: str
    operation_id: str
    attempt: int
    made_by: str  # see `call_hash`
    bucket: str
    amount: str
    started_at: float
    leaves_at: float | None = None  # None while it is not in its total
    has_landed: int | None = None  # it succeeded late, against what had been settled

    @property
    def key(self) -> tuple[str, int]:
        return self.operation_id, self.attempt


def call_hash(task_id: str, call_id: str | None) -> str:
    """The same for the attempts of one call, which have the same arguments."""
    return fingerprint([task_id, call_id], 12)


def new_entry(meter: Meter, operation_id: str, attempt: int, made_by: str, spending: Spending, at: float) -> Entry:
    return Entry(meter.id, operation_id, attempt, made_by, spending.bucket, str(spending.amount), at)


def read_entries(connection: Connection, cap_id: str, operation_ids: Collection[str]) -> list[Entry]:
    """Sorted here: the writer forbids sorts, so for an ORDER BY Postgres would read all of the cap's index."""
    rows = connection.execute(_ENTRIES, {"of_cap": cap_id, "ids": list(operation_ids)})
    return sorted((Entry(*row) for row in rows), key=lambda entry: entry.key)


def page_to_count(connection: Connection, meter: Meter, after: str, now: float) -> tuple[list[str], str]:
    """Those of the log's next operations that a new cap has to count, and the id to go on after. Empty at the end."""
    within, last = next_operations(connection, meter.operation, after, _OPERATIONS_IN_A_PAGE)
    is_entered = select(_entry.cap).where(_entry.cap == meter.id, _entry.operation_id == _operation.id).exists()
    may_count = (func.coalesce(_operation.settled_at, now) > now - meter.cap.window) | is_entered
    found = select(_operation.id).where(*within, _operation.tool + "" == meter.operation, may_count)
    return list(connection.scalars(found)), last


class Tally:
    """A cap's sums as of `now`. It writes nothing before `store`, which needs the cap's lock."""

    def __init__(self, meter: Meter, now: float) -> None:
        self.meter, self._id, self._now = meter, meter.id, now
        self.differences: dict[str, Decimal] = defaultdict(Decimal)  # from the stored totals, by bucket
        self.changed: dict[tuple[str, int], Entry] = {}  # by operation and attempt
        self._taken: list[Row[*tuple[Any, ...]]] = []
        self._expired_through: dict[str, tuple[float, str, int]] = {}  # by bucket

    def take_changes(self, connection: Connection, most: int = 2**31 - 1, starts: Sequence[Entry] = ()) -> bool:
        """Count what has changed, and return whether that was all. `starts` are those of this very transaction."""
        self._taken = list(connection.execute(_CHANGES, {"of_cap": self._id, "most": most}))
        landed = {(row.operation_id, row.landed) for row in self._taken if row.landed}
        self.changed |= {each.key: each for each in starts}
        ids = {row.operation_id for row in self._taken} | {each.operation_id for each in starts}
        self.count(connection, ids, landed)
        return len(self._taken) < most

    def count(self, connection: Connection, ids: Iterable[str], landed: Collection[tuple[str, int]] = ()) -> None:
        """Bring these operations' entries in line with how the operations stand."""
        for page in in_pages(sorted(ids), PAGE):
            states = connection.execute(_STATES, {"ids": page}).all()
            entries: dict[str, dict[int, Entry]] = defaultdict(dict)
            for entry in read_entries(connection, self._id, page):
                entries[entry.operation_id][entry.attempt] = self.changed.get(entry.key, entry)
            for state in states:
                if staged := self.changed.get((state.id, state.attempt)):
                    entries[state.id][state.attempt] = staged
            lacking = [each for each in states if _stands(each) and each.attempt not in entries[each.id]]
            for entry in self._measure(connection, lacking, entries) if lacking else ():
                entries[entry.operation_id][entry.attempt] = entry
            for state in states:
                for entry in entries[state.id].values():
                    flagged = entry._replace(has_landed=1) if entry.key in landed else entry
                    self._replace(entry, flagged._replace(leaves_at=self._leaves_at(flagged, state)))

    def spent(self, connection: Connection, buckets: Collection[str], enough: Decimal | None = None) -> Decimal:
        """The sum over these buckets. Once it is known to be at most `enough`, the answer may be too high."""
        stored = self._totals(connection, buckets)

        def total() -> Decimal:
            found = Decimal(0)
            for bucket in buckets:
                found = EXACT.add(found, EXACT.add(stored.get(bucket, 0), self.differences.get(bucket, 0)))
            return found

        most, left = _EXPIRED_AT_ONCE, set(stored)
        while left:
            left, most = {bucket for bucket in left if self._expire(connection, bucket, most)}, PAGE
            if enough is not None and total() <= enough:
                break
        return total()

    def store(self, connection: Connection) -> None:
        bulk.put(connection, cap_entries, [entry._asdict() for entry in self.changed.values()])
        for buckets in in_pages([bucket for bucket, difference in self.differences.items() if difference], PAGE):
            stored = self._totals(connection, buckets)
            sums = {each: EXACT.add(stored.get(each, 0), self.differences[each]).normalize(EXACT) for each in buckets}
            rows = [{"cap": self._id, "bucket": bucket, "spent": f"{spent:f}"} for bucket, spent in sums.items()]
            bulk.put(connection, cap_totals, rows)
        if self._taken:
            rows = [{"of_cap": self._id, "id": row.operation_id, "seen": row.stamp} for row in self._taken]
            connection.execute(_DROP_CHANGE, rows)

    def _totals(self, connection: Connection, buckets: Collection[str]) -> dict[str, Decimal]:
        rows = connection.execute(_TOTALS, {"of_cap": self._id, "ids": list(buckets)})
        return {row.bucket: Decimal(row.spent) for row in rows}

    def _leaves_at(self, entry: Entry, state: Row[*tuple[Any, ...]]) -> float | None:
        if entry.attempt == state.attempt and state.status in UNSETTLED:
            return NEVER
        # An undo reverses one effect, so another that landed beside it stays.
        counts = _stands(state) if entry.attempt == state.attempt else entry.has_landed
        leaves_at = entry.started_at + self.meter.cap.window
        return leaves_at if counts and leaves_at > self._now else None

    def _replace(self, old: Entry, new: Entry) -> None:
        if new != old:
            self.changed[new.key] = new
        if (old.leaves_at is None) != (new.leaves_at is None):
            change = EXACT.add if old.leaves_at is None else EXACT.subtract
            self.differences[new.bucket] = change(self.differences[new.bucket], Decimal(new.amount))

    def _expire(self, connection: Connection, bucket: str, most: int) -> bool:
        """Drop the bucket's oldest entries that have left the window. Returns whether there may be more."""
        after = self._expired_through.get(bucket, (-NEVER, "", 0))
        values: Json = dict(zip(("after_at", "after_id", "after_attempt"), after, strict=True))
        values |= {"of_cap": self._id, "in_bucket": bucket, "now": self._now, "most": most}
        rows = connection.execute(_EXPIRED, values).all()
        for row in rows:
            self._expired_through[bucket] = (row.leaves_at, row.operation_id, row.attempt)
            if (row.operation_id, row.attempt) not in self.changed:
                self._replace(Entry(*row), Entry(*row)._replace(leaves_at=None))
        return len(rows) == most

    def _measure(
        self,
        connection: Connection,
        states: Sequence[Row[*tuple[Any, ...]]],
        entries: Mapping[str, Mapping[int, Entry]],
    ) -> list[Entry]:
        """The entries for attempts that passed no check: reruns, put-back effects, and calls made without the cap."""
        calls = {row.id: row for row in connection.execute(_CALLS, {"ids": [each.id for each in states]})}
        erased = [id for id, call in calls.items() if call.arguments is None]
        remembered = self._under_other_caps(connection, erased) if erased else {}
        found = []
        for state in states:
            call, made_by = calls[state.id], call_hash(state.task_id, state.call_id)
            at = call.at or state.started_by
            if earlier := next((each for each in entries[state.id].values() if each.made_by == made_by), None):
                spending = Spending(earlier.bucket, Decimal(earlier.amount))
                at = earlier.started_at if state.task_id == NO_TASK else at
            elif call.arguments is not None and self.meter.tool is None:
                continue  # only the app can read it
            else:
                known = remembered.get((state.id, made_by), {})
                spending = self.meter.of_stored_call(state.tenant, call.arguments)._replace(**known)
            found.append(new_entry(self.meter, state.id, state.attempt, made_by, spending, at))
        return found

    def _under_other_caps(self, connection: Connection, ids: Sequence[str]) -> dict[tuple[str, str], Json]:
        """The fields of a `Spending` that the tool's other caps, past or present, have kept. By operation and call."""
        found: dict[tuple[str, str], Json] = defaultdict(dict)
        own, others = self.meter.cap, select(caps).where(caps.c.tool == self.meter.operation, caps.c.id != self._id)
        for row in connection.execute(others).all():
            other = loads(row.declared)
            for entry in read_entries(connection, row.id, ids):
                known = found[entry.operation_id, entry.made_by]
                if other["of"] == own.of and Decimal(entry.amount) < UNKNOWN:
                    known["amount"] = Decimal(entry.amount)
                if tuple(other["per"]) == own.per:
                    known["bucket"] = entry.bucket
        return found


def _stands(state: Row[*tuple[Any, ...]]) -> bool:
    """Whether the operation's effect is there, or may be."""
    return bool(state.status != FAILED and state.undo_status != SUCCEEDED)
