"""The amounts of the effects that `recover` puts back, whose calls the log has lost.

Each is stored as an entry for attempt 0, in the transaction that stores its operation.
A tally takes the amount from there.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from workflow.common.text import Json, dumps
from workflow.database import bulk
from workflow.database.tables import cap_entries, caps
from workflow.definition.tool import Tool
from workflow.features.caps.amounts import UNKNOWN, meters_of
from workflow.features.caps.tally import Entry, call_hash, new_entry, read_entries
from workflow.ledger.operation import NO_TASK, Operation

_NO_CALL = call_hash(NO_TASK, None)


def has_caps(connection: Connection) -> bool:
    return connection.scalar(select(caps.c.id).where(caps.c.is_active == 1).limit(1)) is not None


def amounts_in_log(connection: Connection, found: Sequence[Operation]) -> list[Entry]:
    """What the damaged log had counted for these operations."""
    made_by = {each.id: call_hash(each.task_id, each.call_id) for each in found}
    latest = {
        (entry.cap, entry.operation_id): entry._replace(attempt=0, made_by=_NO_CALL, leaves_at=None, has_landed=None)
        for cap_id in connection.scalars(select(caps.c.id)).all()
        for entry in read_entries(connection, cap_id, made_by)
        if entry.made_by == made_by[entry.operation_id]
    }
    return list(latest.values())


def amounts_in_row(tool: Tool, salt: str, effect: Operation, given: Json, now: float) -> list[Entry]:
    """What a row of `recover --from` says. An argument that it leaves out is unknown, whatever its default."""
    found = []
    for meter in meters_of(tool, salt):
        spending = meter.of_stored_call(effect.tenant, dumps(given))
        if meter.cap.of and meter.cap.of not in given:
            spending = spending._replace(amount=UNKNOWN)
        if not given.keys() >= set(meter.cap.per):
            spending = spending._replace(bucket=meter.bucket_of_any(effect.tenant))
        found.append(new_entry(meter, effect.id, 0, _NO_CALL, spending, now))
    return found


def keep_amounts(connection: Connection, entries: Sequence[Entry]) -> None:
    bulk.put(connection, cap_entries, [each._asdict() for each in entries])
