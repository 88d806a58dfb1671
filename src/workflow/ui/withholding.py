"""Finds the steps of a task that hold a copy of what another task did, where the viewer may not see that one."""

from collections.abc import Iterable

from workflow.audit.conversation import read_status_and_task
from workflow.audit.delays import has_shared_cause
from workflow.common.codes import Role
from workflow.features.children.rules import task_id_for
from workflow.ledger.identity import child_ids
from workflow.log import steps
from workflow.log.steps import Step
from workflow.loop.state import State
from workflow.store.tasks import Log, read_rows, redos_of
from workflow.ui.visit import Visit


def withheld(visit: Visit, log: Log, state: State, seqs: Iterable[int]) -> set[int]:
    """Those of the steps whose text must not be shown."""
    if not visit.may_hide_tasks:
        return set()
    wanted = set(seqs)
    sources = {step.seq: _sources(visit, log, state, step) for step in log.steps if step.seq in wanted}
    owners = read_status_and_task(visit.connection, {id for _, id in sources.values() if id})
    tasks = {seq: [*ids, *owners.get(operation_id or "", ())[1:]] for seq, (ids, operation_id) in sources.items()}
    seen = visit.seen(id for ids in tasks.values() for id in ids)
    shared = {step.seq for step in log.steps if visit.is_scoped and step.seq in wanted and has_shared_cause(step)}
    return shared | {seq for seq, ids in tasks.items() if any(id and id not in seen for id in ids)}


def of_hidden_children(visit: Visit, operation_ids: Iterable[str | None]) -> set[str]:
    """Those of the operations that a hidden task carries out. Their results and errors are that task's."""
    made_by = {child: id for id in operation_ids if id for child in child_ids(id)}
    children = read_rows(visit.connection, list(made_by))
    return {made_by[id] for id in children.keys() - visit.seen(children).keys()}


def _sources(visit: Visit, log: Log, state: State, step: Step) -> tuple[list[str], str | None]:
    """The tasks that a step quotes, and the operation whose task it quotes."""
    match step:
        case steps.FunctionCallOutput() | steps.ChildEnded() if call := state.calls.get(step.call_id):
            if call.is_child and (call.attempt or call.is_replayed):
                return [task_id_for(call)], None
            return [], call.operation_id if call.is_replayed else call.same_as
        case steps.Completed() | steps.Failed() if state.role is Role.CALL:  # its outcome is that of its call
            outputs = [call.output for call in state.calls.values() if call.output and call.output.seq < step.seq]
            return _sources(visit, log, state, outputs[-1]) if outputs else ([], None)
        case steps.Failed() if state.role is Role.UNDO:  # it repeats its calls' errors
            return [task_id_for(call) for call in state.calls.values() if call.is_child and call.attempt], None
        case steps.Blocked():
            return [], step.lookalike
        case steps.Noted() | steps.Continued() if log.row.parent_id:
            return [log.row.parent_id], None
        case steps.Submitted() if (first := log.row.redo_of) and steps.REDO in state.submission:
            redos = redos_of(visit.connection, [first])
            return [first, *(row.id for row in redos if row.created_at < log.row.created_at)], None
    return [], None
