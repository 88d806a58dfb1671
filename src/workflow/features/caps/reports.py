"""How much of each cap is spent, for `stats` and the page. It only reads, and needs no app."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Double, Select, cast, column, exists, func, select, table

from workflow.common.paging import in_pages
from workflow.common.text import MASK, Json, loads
from workflow.database.tables import cap_entries, cap_totals, caps, operations, tasks
from workflow.definition.caps import Cap
from workflow.features.caps.amounts import EXACT, UNKNOWN
from workflow.features.caps.registering import CapRow, meter_from, read_salt
from workflow.features.caps.tally import PAGE, Tally
from workflow.store.query import EVERY_TASK, TaskQuery

NEARLY = Decimal("0.8")
# For each cap, since one per customer may have any number of sums.
MAX_SHOWN = 20

_entry, _total = cap_entries.c, cap_totals.c


@dataclass(frozen=True, slots=True)
class SpentCap:
    """One sum of a cap. The log has only a hash of its `per`, so it goes by an operation that counts towards it."""

    tool: str
    cap: str  # in words
    tenant: str | None
    limit: str  # this and `spent` are exact decimals
    spent: str | None  # None if the parameter is sensitive, or an amount is not known
    has_unknown_amount: bool  # so it lets no call through
    operation_id: str


class CapSum(NamedTuple):
    figures: SpentCap
    is_nearly_spent: bool
    task_id: str | None  # that of its operation
    per: list[str]  # whose sum it is, as that operation's masked arguments say


class CapUse(NamedTuple):
    tool: str
    cap: Cap
    sums: list[CapSum]  # the fullest first


def nearly_spent(connection: Connection, now: float) -> list[SpentCap]:
    return [each.figures for use in read_caps(connection, now, EVERY_TASK, NEARLY) for each in use.sums]


def read_caps(connection: Connection, now: float, scope: TaskQuery, share: Decimal = Decimal(0)) -> list[CapUse]:
    """Each cap, with its fullest sums of those that have reached this share of the limit.

    A scope leaves out each sum that a task outside it counts towards, and then each cap that has no sum.
    """
    rows = connection.execute(select(caps).where(caps.c.is_active == 1).order_by(caps.c.tool, caps.c.id)).all()
    uses = [_use(connection, row, now, scope, share) for row in rows]
    return [use for use in uses if use.sums or not scope.conditions()]


def _read_arguments(connection: Connection, operation_ids: Sequence[str]) -> dict[str, Json]:
    """By operation, the masked arguments that it ran with. Those that cannot be read are left out."""
    view = table("workflow_audit_operations", column("operation_id"), column("final_arguments"))
    found = {}
    for id, text in connection.execute(select(view).where(view.c.operation_id.in_(operation_ids))):
        with suppress(ValueError):
            if isinstance(arguments := loads(text or ""), dict):
                found[id] = arguments
    return found


def _use(connection: Connection, row: CapRow, now: float, scope: TaskQuery, share: Decimal) -> CapUse:
    meter = meter_from(row, read_salt(connection))
    tally, found = Tally(meter, now), []
    tally.take_changes(connection)
    highest = _highest_sums(connection, tally, now, scope, share)
    ids = [_counted_in(connection, tally, bucket, now) for _, bucket in highest]
    calls = _read_arguments(connection, ids) if ids else {}
    for (spent, _), operation_id in zip(highest, ids, strict=True):
        arguments = calls.get(operation_id, {})
        owner = select(operations.c.tenant, operations.c.task_id).where(operations.c.id == operation_id)
        tenant, task_id = connection.execute(owner).first() or (None, None)
        is_unknown, limit = spent >= UNKNOWN, f"{meter.cap.limit:f}"
        # A pattern, or another tool that declares a field of that name, can mask the amount too.
        is_hidden = loads(row.declared)["hidden"] or MASK in str(arguments.get(meter.cap.of or ""))
        shown = None if is_unknown or is_hidden else f"{spent.normalize(EXACT):f}"
        figures = SpentCap(row.tool, str(meter.cap), tenant, limit, shown, is_unknown, operation_id)
        per = [str(arguments[name]) for name in meter.cap.per if name in arguments]
        found.append(CapSum(figures, spent >= EXACT.multiply(meter.cap.limit, NEARLY), task_id, per))
    return CapUse(row.tool, meter.cap, found)


def _in_window(tally: Tally, now: float) -> Select[Any]:
    return select(_entry.operation_id).where(_entry.cap == tally.meter.id, _entry.leaves_at > now)


def _highest_sums(
    connection: Connection, tally: Tally, now: float, scope: TaskQuery, share: Decimal
) -> list[tuple[Decimal, str]]:
    """Each with its bucket. A stored total is never too low, so only the highest of those need be worked out."""
    threshold, is_inside = EXACT.multiply(tally.meter.cap.limit, share), _is_inside(scope)
    sums: list[tuple[Decimal, str]] = []
    done: set[str] = set()
    for at_most in _upper_bounds(connection, tally, now, threshold, is_inside):
        new = [bucket for bucket in at_most if bucket not in done]
        done.update(new)
        for bucket in new if is_inside is None else _wholly_inside(connection, tally, new, now, is_inside):
            if len(sums) == MAX_SHOWN and at_most[bucket] <= sums[-1][0]:
                return sums
            if (spent := tally.spent(connection, [bucket])) and spent >= threshold:
                sums = sorted([*sums, (spent, bucket)], reverse=True)[:MAX_SHOWN]
    return sums


def _is_inside(scope: TaskQuery) -> ColumnElement[bool] | None:
    """Whether an operation is in scope. None if all are."""
    conditions = scope.conditions()
    if scope.tenant is not None and len(conditions) == 1:  # a tenant's effect is its own even if its task was lost
        return func.coalesce(operations.c.tenant, "") == scope.tenant
    return exists().where(tasks.c.id == operations.c.task_id, *conditions) if conditions else None


def _upper_bounds(
    connection: Connection, tally: Tally, now: float, threshold: Decimal, is_inside: ColumnElement[bool] | None
) -> Iterator[dict[str, Decimal]]:
    """Pages of buckets, each with the most that its sum can be, the highest first. A bucket may come twice."""
    for buckets in in_pages([bucket for bucket, more in tally.differences.items() if more > 0], PAGE):
        yield dict.fromkeys(buckets, Decimal("Infinity"))
    amount = cast(_total.spent, Double)
    is_high = amount >= float(threshold) * 0.99  # with a margin for the rounding of floats
    high = select(_total.bucket, _total.spent).where(_total.cap == tally.meter.id, is_high).order_by(amount.desc())
    # These are mostly enough, and spare a look at the entries of every other sum.
    top = high.limit(PAGE).subquery()
    is_in_use = _in_window(tally, now).where(_entry.bucket == top.c.bucket).exists()
    first = connection.execute(select(top, is_in_use).order_by(cast(top.c.spent, Double).desc())).all()
    yield {bucket: Decimal(spent) for bucket, spent, is_used in first if is_used}
    if len(first) == PAGE:
        in_use = _in_window(tally, now).with_only_columns(_entry.bucket)
        if is_inside is not None:
            in_use = in_use.where(_entry.operation_id.in_(select(operations.c.id).where(is_inside)))
        for page in in_pages(connection.execute(high.where(_total.bucket.in_(in_use))).all(), PAGE):
            yield {row.bucket: Decimal(row.spent) for row in page}


def _wholly_inside(
    connection: Connection, tally: Tally, buckets: list[str], now: float, is_inside: ColumnElement[bool]
) -> list[str]:
    """Those of the sums that only operations in scope count towards."""
    outside = _in_window(tally, now).join(operations, operations.c.id == _entry.operation_id).where(~is_inside)
    shared = select(_total.bucket).where(_total.cap == tally.meter.id, _total.bucket.in_(buckets))
    left_out = set(connection.scalars(shared.where(outside.where(_entry.bucket == _total.bucket).exists())))
    changed = {each.operation_id: each.bucket for each in tally.changed.values() if each.leaves_at}
    for ids in in_pages(changed, PAGE):
        found = connection.scalars(select(operations.c.id).where(operations.c.id.in_(ids), ~is_inside))
        left_out |= {changed[id] for id in found}
    return [bucket for bucket in buckets if bucket not in left_out]


def _counted_in(connection: Connection, tally: Tally, bucket: str, now: float) -> str:
    """The id of a recent operation that counts towards the sum."""
    changed = [each for each in tally.changed.values() if each.bucket == bucket]
    if counted := [each.operation_id for each in changed if each.leaves_at]:
        return counted[-1]
    freed = {each.operation_id for each in changed}
    latest = _in_window(tally, now).where(_entry.bucket == bucket).order_by(_entry.leaves_at.desc())
    return next((id for id in connection.scalars(latest.limit(len(freed) + 1)).all() if id not in freed), "")
