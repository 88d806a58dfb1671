"""A call's arguments in SQL, for what compares them with a later call's."""

from sqlalchemy import ColumnElement, func, select

from workflow.database.tables import steps
from workflow.log.codec import Kind

_edits = steps.alias("edits")
_LAST_EDIT = (
    select(_edits.c.content)
    .where(_edits.c.task_id == steps.c.task_id, _edits.c.seq > steps.c.seq, _edits.c.call_id == steps.c.call_id)
    .where(_edits.c.kind == Kind.CALL_EDITED.value)
    .order_by(_edits.c.seq.desc())
    .limit(1)
    .correlate(steps)
)
# For the row of a `function_call` step: the arguments that it ran with, which a person may have edited.
AS_RUN: ColumnElement[str] = func.coalesce(_LAST_EDIT.scalar_subquery(), steps.c.content).label("content")
