"""What the ledger knows of whether a tool's service answers."""

from sqlalchemy import Connection, select

from workflow.database.tables import operations
from workflow.ledger.operation import BY_DELIVERY, BY_LATE_RESULT, BY_TIMEOUT, BY_TOOL, OperationStatus

_ANSWERED = (BY_TOOL, BY_LATE_RESULT, BY_DELIVERY, BY_TIMEOUT)


def latest_were_cut_off(connection: Connection, tool: str, count: int) -> bool:
    """Whether or not someone has since found out what came of them."""
    ended = select(operations.c.status, operations.c.settled_by).where(
        operations.c.tool == tool, operations.c.status != OperationStatus.STARTED.value
    )
    latest = connection.execute(ended.order_by(operations.c.started_at.desc()).limit(count)).all()
    return count == sum(
        status == OperationStatus.UNKNOWN or (by is not None and by not in _ANSWERED) for status, by in latest
    )
