"""Checks what the views show of one task, beyond its steps' own content, against those steps. No I/O.

A task's row, its operations' rows and the masks can be changed without touching a guard, so none is taken on trust.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workflow.audit.breach import Breach
from workflow.common.codes import FINISHED, AttemptOutcome, Decision, Verdict
from workflow.features.masking.hidden_values import only_hides, only_masks
from workflow.features.masking.remasking import Shown, first_shown, first_shown_cell
from workflow.features.retention.erasing import ERASE
from workflow.ledger import envelope
from workflow.ledger.operation import (
    BY_DELIVERY,
    BY_LATE_RESULT,
    BY_RECONCILER,
    BY_RESPONSE,
    BY_ROLLBACK,
    BY_TIMEOUT,
    BY_TOOL,
    OperationStatus,
)
from workflow.ledger.policy import Effect
from workflow.ledger.storage import DELIVER, LATE_SUCCESS, RESOLVE
from workflow.log import steps as typed
from workflow.log.masking import shown_key
from workflow.loop.state import State
from workflow.store.tasks import TaskRow

# An operation's time is read just before that of the step which records it.
_SLACK_SECONDS = 1.0
_SETTLED = (OperationStatus.SUCCEEDED, OperationStatus.FAILED)
_OF_A_SETTLEMENT = ("settled_at", "settled_by", "output_seq", "result", "masked_result")
_SETTLERS = {LATE_SUCCESS: BY_LATE_RESULT, DELIVER: BY_DELIVERY}


class ShownCheck:
    def __init__(
        self,
        row: TaskRow,
        steps: Sequence[typed.Step],
        state: State,
        events: Sequence[Any],
        operation_events: Mapping[str, Sequence[Any]],
    ) -> None:
        self._row, self._steps, self._state = row, steps, state
        self._events, self._operation_events = events, operation_events

    def breaches(self, operations: Mapping[str, Any], masked_again: Mapping[int, str]) -> Iterator[Breach]:
        """`masked_again` holds the steps' `first_shown`, by their numbers."""
        task_id, of_operation = self._row.id, dict[str, list[typed.Step]]()
        for name in self._task_differences():
            yield Breach("task_row", task_id, f"The row's {name} is not what its steps imply.")
        for step in self._steps:
            if (step.masked is not None or step.seq in masked_again) and not _is_faithful(
                step.content, (step.masked, step.message, step.trace), masked_again.get(step.seq)
            ):
                yield Breach("mask", task_id, "What is shown of the step is not what is stored.", step.seq)
            if operation_id := getattr(step, "operation_id", None):
                of_operation.setdefault(operation_id, []).append(step)
        for event in self._events:
            if not _is_faithful(event.content, (event.masked, event.message, None), event.first_shown):
                message = f"What is shown of the {event.action} is not what is stored."
                yield Breach("mask", task_id, message, None, event.operation_id)
        for operation_id, steps in of_operation.items():
            for name in (
                self._operation_differences(operations[operation_id], steps) if operation_id in operations else ()
            ):
                message = f"The operation's {name} is not what the steps imply."
                yield Breach("operation_row", task_id, message, steps[0].seq, operation_id)

    def _task_differences(self) -> list[str]:
        row, state, first = self._row, self._state, self._steps[0]
        implied: dict[str, object] = {}
        if isinstance(first, typed.Submitted):
            link = typed.link_of(self._steps)
            implied = {"created_at": first.at, "batch": first.batch, "thread": first.thread}
            implied["parent_id"] = link.parent[0] if link and link.parent else None
        if row.finished_at is not None and state.status in FINISHED and state.halt:
            implied["finished_at"] = state.halt.at
        if (erased := [event.at for event in self._events if event.action == ERASE]) or row.erased_at is None:
            implied["erased_at"] = erased[0] if erased else None
        return [name for name, value in implied.items() if getattr(row, name) != value]

    def _operation_differences(self, stored: Any, steps: Sequence[typed.Step]) -> Iterator[str]:
        first = next((step for step in steps if isinstance(step, typed.ToolStarted | typed.RequestSent)), None)
        is_first = isinstance(first, typed.RequestSent) or (first is not None and first.attempt == 1)
        if first and is_first and not _is_within(stored.started_at, self._before(first), first):
            yield "started_at"
        if stored.task_id != self._row.id:
            return
        own = [step for step in steps if getattr(step, "call_id", None) == stored.call_id]
        plan = next((step for step in reversed(own) if isinstance(step, typed.ToolPlanned)), None)
        if stored.key != (shown_key(plan.masked or plan.content) if plan else None):
            yield "key"
        if stored.status not in _SETTLED:
            yield from (name for name in _OF_A_SETTLEMENT if getattr(stored, name) is not None)
            return
        events = self._operation_events.get(stored.id, ())
        if stored.settled_by == BY_LATE_RESULT and stored.attempt > 1 and not events:
            return  # an earlier task's attempt succeeded late, and that task has been pruned
        settlements = (*self._by_events(events), *self._by_steps(stored, own))
        if not (spans := [span for by, *span in settlements if by == stored.settled_by]):
            yield "settled_by"
        elif not any(_is_within(stored.settled_at, *span) for span in spans):
            yield "settled_at"
        if not self._has_its_result(stored, own, events):
            yield "result"

    def _before(self, step: typed.Step) -> typed.Step:
        return self._steps[max(0, min(step.seq, len(self._steps)) - 2)]

    @staticmethod
    def _by_events(events: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
        """Who may have settled it, and the two events or steps that the time of that lies between."""
        for event in events:
            yield _SETTLERS.get(event.action, f"operator:{event.actor}"), event, event
            if event.action == DELIVER and event.status == Verdict.FAILED:
                yield BY_DELIVERY, event, None  # an error that comes early is kept until it can count
            if event.action == RESOLVE and event.origin is None:
                yield BY_RECONCILER, event, event

    def _by_steps(self, stored: Any, own: Sequence[typed.Step]) -> Iterator[tuple[str, Any, Any]]:
        start = next((s for s in reversed(own) if isinstance(s, typed.ToolStarted | typed.RequestSent)), None)
        later = [step for step in own if start is None or step.seq > start.seq]
        for step in later:
            if isinstance(step, typed.Reconciled) and step.by == BY_RECONCILER:
                yield BY_RECONCILER, self._before(step), step
            elif start and isinstance(step, typed.ToolFinished):
                yield BY_TOOL, start, step
                if stored.status == OperationStatus.FAILED:
                    yield BY_TIMEOUT, step, None  # a cancelled task's wait runs out with no step
            elif start and isinstance(step, typed.RequestEnded):
                yield from ((by, start, step) for by in (BY_RESPONSE, BY_TOOL))
        if start and stored.effect == Effect.TRANSACTIONAL:
            # It commits by itself, and a step says so later or never.
            cancels = (s for s in self._steps if isinstance(s, typed.Decided) and s.action is Decision.CANCEL)
            end = next(iter([*later, *cancels]), None)
            yield (BY_TOOL if stored.status == OperationStatus.SUCCEEDED else BY_ROLLBACK), start, end

    def _has_its_result(self, stored: Any, own: Sequence[typed.Step], events: Sequence[Any]) -> bool:
        in_row = (stored.result, stored.masked_result)
        if stored.status != OperationStatus.SUCCEEDED:
            return (stored.output_seq, *in_row) == (None, None, None)
        if stored.output_seq is not None or self._row.erased_at is not None:
            return in_row == (None, None)
        if stored.settled_by not in (BY_TOOL, BY_RESPONSE):
            given = (e for e in events if e.action == LATE_SUCCESS or e.status == Verdict.APPLIED)
            # Another task's event is masked again, and erased, with that task.
            return any(
                in_row == (e.content, e.masked) or (e.task_id != stored.task_id and e.content in (None, stored.result))
                for e in given
            )
        if stored.call_id is None:
            return in_row == (None, None)
        if stored.effect != Effect.TRANSACTIONAL or stored.result is None:
            return False
        has_finished = any(isinstance(s, typed.ToolFinished) and s.outcome is AttemptOutcome.OK for s in own)
        output = next((s.content for s in own if has_finished and isinstance(s, typed.FunctionCallOutput)), None)
        is_told = output is None or output.endswith(envelope.DATA_KEY + stored.result + envelope.SUCCESS_TAIL)
        return is_told and _is_faithful(stored.result, (stored.masked_result, None, None), None)


def _is_within(at: float | None, earlier: Any, later: Any) -> bool:
    """With no `later`, any time since will do. A clock may have been set back between the two."""
    if at is None or later is None:
        return at is not None and at >= earlier.at - _SLACK_SECONDS
    slack = 0.0 if earlier is later and not isinstance(later, typed.Step) else _SLACK_SECONDS
    return bool(min(earlier.at, later.at) - slack <= at <= max(earlier.at, later.at) + slack)


def _is_faithful(content: str | None, shown: Shown, cell: str | None) -> bool:
    if shown[0] is not None and (content is None or not only_masks(content, shown[0])):
        return False
    if cell is None:
        return True
    first = first_shown(cell)
    return cell == first_shown_cell(first, shown) and all(map(only_hides, first[1:], shown[1:]))
