"""A task as the operator reads it: how it stands, why, and the commands that move it on."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workflow.cli import hints
from workflow.cli.terminal import counted, one_line
from workflow.core.codes import FINISHED, BlockReason, Status
from workflow.core.text import Json, dumps
from workflow.ledger.operation import Operation, OperationStatus
from workflow.ledger.storage import read_operation
from workflow.loop.decide import background_response
from workflow.loop.task import Task, TaskHold

if TYPE_CHECKING:
    from workflow.engine.operator import Operator

# A row stays a row. `show` and `--json` have the whole text.
_SUMMARY_CHARS = 100
_MESSAGE_CHARS = 400

_RESOLUTIONS = (
    ("if it happened", ("--applied", "{}")),
    ("if not, try again", ("--not-applied",)),
    ("if not, give up", ("--failed",)),
)


def find_operation(operator: "Operator", operation_id: str) -> Operation | None:
    store = operator.open()
    return store.read(lambda connection: read_operation(connection, operation_id, store.clock.now()))


def unknown_of(operator: "Operator", task: Task) -> list[str]:
    """The operations that this task attempted and whose outcome nobody knows."""
    state = task.state
    ids = [call.operation_id for call in state.open_calls.values() if call.attempt]
    ids += [state.hosted_doubt, state.request.operation_id if state.request else None]
    found = (find_operation(operator, id) for id in dict.fromkeys(filter(None, ids)))
    return [each.id for each in found if each and each.task_id == task.id and each.status is OperationStatus.UNKNOWN]


def as_object(task: Task, unknown: Sequence[str] = ()) -> Json:
    """`unknown` is the task's operations whose outcome nobody knows."""
    found: Json = task.to_json() | {"unknown_operations": list(unknown)}
    if task.blocked and task.blocked.command:
        found["blocked"]["command"] = hints.completed(task.blocked.command)
    return found


def answer_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else dumps(answer)


def summary(task: Task) -> str:
    if task.erased:
        return "(erased)"
    if hold := task.blocked or task.waiting:
        until = f" until {hold.until:%Y-%m-%d %H:%M:%S} UTC" if hold.until else ""
        return one_line(f"{hold.reason}{until}{': ' if hold.message else ''}{hold.message}", _MESSAGE_CHARS)
    if task.error:
        return one_line(f"{task.error.code}: {task.error.message}", _MESSAGE_CHARS)
    if task.status is Status.COMPLETED:
        return one_line(answer_text(task.answer), _SUMMARY_CHARS) + tool_errors(task)
    return ""


def tool_errors(task: Task) -> str:
    codes = ", ".join(dict.fromkeys(failure.code for failure in task.tool_errors))
    return one_line(f" [{counted(len(task.tool_errors), 'tool error')}: {codes}]") if codes else ""


def outcome(task: Task, unknown: Sequence[str] = ()) -> str:
    """One line, and under it whatever a person has to do."""
    return "\n".join([f"{task.id}  {task.status}  {summary(task)}".rstrip(), *details(task, unknown)])


def details(task: Task, unknown: Sequence[str] = ()) -> list[str]:
    pairs = _unblocking(task, task.blocked) if task.blocked else []
    if task.status in FINISHED:
        for operation_id in unknown:
            call = next((call for call in task.calls[::-1] if call.operation_id == operation_id), None)
            pairs.append(("outcome unknown", call_text(call.tool, call.arguments) if call else "a hosted MCP call"))
            pairs += [
                ("if it happened", hints.command("resolve", "--applied", "{}", ids=[operation_id])),
                ("if not", hints.command("resolve", "--failed", ids=[operation_id])),
            ]
    if is_generating(task):
        pairs.append(("background response", "still to be cancelled upstream"))
        pairs.append(("to cancel it", hints.with_app("resume", ids=[task.id])))
    width = max((len(label) for label, _ in pairs), default=0) + 1
    return [one_line(f"    {f'{label}:':<{width}} {text}") for label, text in pairs]


def is_generating(task: Task) -> bool:
    """Whether a cancelled task's background response may still be running, and costing money."""
    return task.status is Status.CANCELLED and bool(background_response(task.state))


def call_text(tool: str, arguments: Any) -> str:
    """Never cut short: an approval is for these exact arguments."""
    return one_line(f"{tool} {dumps(arguments)}" if arguments is not None else tool)


def tally(counts: Mapping[Status, int]) -> str:
    parts = [f"{counts[status]:,} {status}" for status in Status if counts.get(status)]
    return f"{counted(sum(counts.values()), 'task')}{': ' if parts else ''}{', '.join(parts)}"


def _unblocking(task: Task, hold: TaskHold) -> list[tuple[str, str]]:
    pairs = [("call", call_text(hold.tool, hold.arguments))] if hold.tool else []
    if hold.reason == BlockReason.OUTCOME_UNKNOWN:
        ids = [hold.operation_id or ""]
        stored, retry = task.state.open_calls.get(hold.call_id or ""), hints.command("retry", ids=[task.id])
        if stored and (stored.unanswered_asks or stored.asked_too_early):
            pairs.append(("to ask again", retry))
        elif stored and stored.policy and stored.policy.window:
            pairs.append(("inside its window", retry))
        return pairs + [(when, hints.command("resolve", *verdict, ids=ids)) for when, verdict in _RESOLUTIONS]
    if hold.reason == BlockReason.APPROVAL:
        call = ("--call", hold.call_id or "")
        return pairs + [(f"to {name}", hints.command(name, *call, ids=[task.id])) for name in ("approve", "deny")]
    if hold.reason == BlockReason.TOOL_CHANGED:
        pairs.append(("once it is restored", hints.with_app("resume", ids=[task.id])))
    else:
        pairs.append(("once it is fixed", hints.command("retry", ids=[task.id])))
    return [*pairs, ("to give up", hints.command("cancel", ids=[task.id]))]
