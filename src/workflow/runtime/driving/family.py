"""Starts a task's children, undos and notices, and takes in what its children did."""

from contextlib import suppress
from functools import partial

from workflow.common.codes import AttemptOutcome, CallError, Failure, Role, Status
from workflow.common.text import Json, dumps, loads
from workflow.definition.agent import Agent
from workflow.definition.tool import Tool
from workflow.features.tracing.observer import with_caller
from workflow.ledger.ending import AttemptEnd
from workflow.ledger.operation import Awaiting, Refused
from workflow.log import steps
from workflow.log.steps import changed
from workflow.loop import family, outcomes
from workflow.loop.actions import Attempt, Write
from workflow.loop.redo import REDO
from workflow.loop.state import Call, State
from workflow.loop.task import Task
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.submission import submission
from workflow.store import family as stored
from workflow.store.appends import Append
from workflow.store.tasks import read_log


class Family:
    def __init__(self, held: HeldTask) -> None:
        self._held, self._agent = held, held.prepared.agent

    async def read_subject(self) -> None:
        """The task that an undo or a notice is about, as it stood then."""
        held = self._held
        if held.state.submitted and (about := held.state.submitted.about):
            task = Task.of(await self._read(*about))
            agent = held.resources.agents.get(task.agent)
            held.subject = agent.typed(task) if agent else task

    async def start_child(self, attempt: Attempt, child: Agent, input: str) -> None:
        """The child and its pending operation are staged together. No code runs in between, so nothing is in doubt."""
        held, call, now = self._held, attempt.call, self._held.moment()
        before = attempt.operation or held.new_operations.get(call.operation_id or "")
        opened = outcomes.started(held.state, attempt, before, held.journal.worker, "", None, now)
        if isinstance(opened, Refused) or (started := opened[1]) is None:
            raise RuntimeError(f"The child of call {call.call_id} cannot be started")
        first, row = await self._first_step(call, child, input)
        first = changed(first, caller=held.state.task_id, answers=started.id, on_blocked=self._on_blocked())
        task_id = family.child_id(started.id, held.state)
        held.stage(opened[0])
        ended = outcomes.finished(
            held.state, call, started, AttemptEnd(AttemptOutcome.PENDING, awaiting=Awaiting()), now
        )
        # The two changes are stored as one.
        pending = ended.operation and ended.operation._replace(version=started.version)
        held.write(Write(ended.steps, pending))
        held.observed.operations[started.id] = pending
        held.observed.just_planned.discard(call.call_id)
        self._start(stored.queued(task_id, first, held.journal.masker, held.journal.worker, now.at, row))

    async def _first_step(self, call: Call, child: Agent, input: str) -> tuple[steps.Submitted, Json]:
        state, parent = self._held.state, self._held.state.submitted
        if call.step.undoes:
            return family.without_model(await self._read(call.step.undoes), Role.UNDO, child.name), {}
        new = submission(
            child,
            input,
            tenant=state.tenant,
            context=state.submission.get("context"),
            metadata=state.submission.get("metadata"),
            batch=state.batch,
            priority=parent.priority if parent else 0,
        )
        siblings = sum(
            bool((tool := self._agent.tools.get(each.tool)) and tool.child) for each in state.open_calls.values()
        )
        first = changed(
            new.step,
            role=Role.CHILD,
            limits=family.share_of(state, child.limits, max(siblings, 1), self._held.now()),
            sensitive=state.sensitive | dict(new.step.sensitive or {}) or None,
            mask=list(dict.fromkeys([*((parent and parent.mask) or ()), *(new.step.mask or ())])) or None,
        )
        return first, {name: new.row.get(name) for name in ("batch", "priority", "salt")}

    async def collect(self, call: Call) -> None:
        child = await self._read(family.child_id(call.operation_id, self._held.state))
        self._held.stage(family.child_ended(call, child))

    async def list_undos(self) -> None:
        """Stages a call for each, the newest first."""
        held, subject = self._held, self._held.subject
        if subject is None:
            raise RuntimeError(f"Task {held.state.task_id} is about no task")
        if subject.erased:
            erased = f"Task {subject.id} was erased, so what it did cannot be undone. Check the other system."
            held.write(Write([steps.Failed(code=Failure.TOOL_FAILED, message=erased)]))
            return
        with_effects = filter(_has_effect, subject.state.calls.values())
        gone = {call.call_id for call in with_effects if held.observed.tool_for(call) is None}
        made = [call for call in subject.state.calls.values() if call.call_id in gone or self._can_undo(call)]
        standing = await held.store.read_async(
            partial(stored.standing, owner=subject.id, calls=made[::-1], now=held.moment())
        )
        for call in standing:
            if call.call_id in gone:
                message = (
                    f"The agent no longer has the tool {call.tool}, so operation {call.operation_id} was not undone. "
                    "If that tool had an undo, restore it and retry."
                )
                self._cannot_undo(call, CallError.UNKNOWN_TOOL, message)
                continue
            tool = self._agent.tools[self._name(call)]
            if tool.undo and call.is_replayed and (why := await self._why_only_its_maker(call, tool.undo)):
                self._cannot_undo(call, CallError.TOOL_EXECUTION_FAILED, why)
                continue
            target = family.child_id(call.operation_id, subject.state) if tool.child else call.operation_id
            arguments = tool.undo.arguments_from(call.values) if tool.undo else {"input": f"Undo task {target}."}
            self._stage_undo((tool.undo or tool).name, target, arguments)
        if not held.state.own_calls:
            held.write(family.ending_of(held.state))

    def _can_undo(self, call: Call) -> bool:
        return _has_effect(call) and self._agent.can_undo(self._name(call))

    async def _why_only_its_maker(self, replayed: Call, undo: Tool) -> str | None:
        """The maker's arguments are not copied here, since erasing the maker would leave the copy behind."""
        held, id = self._held, replayed.operation_id or ""
        maker, arguments = await held.store.read_async(partial(stored.maker_of, operation_id=id, now=held.moment()))
        if arguments is None:
            return f"Task {maker} was erased, so its operation {id} cannot be undone. Check the other system."
        ours, theirs = (dumps(undo.arguments_from(each)) for each in (replayed.values, loads(arguments)))
        with suppress(ValueError):
            if ours == theirs or undo.parse(ours) == undo.parse(theirs):
                return None
        return f"Task {maker} made operation {id} with other arguments. To undo it, run: workflow undo {maker}"

    def _cannot_undo(self, call: Call, code: CallError, message: str) -> None:
        """The call that stands for its undo is answered in the commit that makes it, so nothing ever runs it."""
        stand_in = self._stage_undo(call.tool, call.operation_id, {})
        self._held.write(outcomes.refusal(self._held.state, stand_in, code, message))

    def _stage_undo(self, tool: str, target: str | None, arguments: Json) -> Call:
        held = self._held
        call_id = f"undo_{held.state.seq + 1}"
        held.stage(steps.FunctionCall(call_id=call_id, tool=tool, turn=0, undoes=target, content=dumps(arguments)))
        return held.state.calls[call_id]

    def _name(self, call: Call) -> str:
        """Its tool's name today."""
        terms = self._held.observed.tool_for(call)
        return terms.name if terms else call.tool

    def blocked(self) -> None:
        """Call it once the step that blocks the task is staged."""
        held = self._held
        if held.state.role is not Role.NOTICE and (hook := self._on_blocked()):
            self._start(stored.notice(held.state, *hook, held.journal.masker, held.journal.worker, held.now()))

    def finished(self) -> None:
        """Stages what the task's end sets going. A cancellation has done that itself."""
        held, state, agent = self._held, self._held.state, self._agent
        if state.status is Status.CANCELLED:
            return
        masker, worker = held.journal.masker, held.journal.worker
        held.journal.answer = stored.answer(state, masker, worker, held.moment())
        if state.has_no_model:
            return
        if state.ended_by_tool and any(map(self._can_undo, state.calls.values())):
            self._start(stored.undo(state, 0, masker, worker, held.now()))
        # The row's end was told once, perhaps by a mail to its customer.
        if agent.on_finished and REDO not in state.submission:
            self._start(stored.notice(state, agent.name, agent.on_finished.name, masker, worker, held.now()))

    def _on_blocked(self) -> tuple[str, str] | None:
        first, own = self._held.state.submitted, self._agent.on_blocked
        return (self._agent.name, own.name) if own else first.on_blocked if first else None

    def _start(self, new: Append) -> None:
        new.steps = [with_caller(step) for step in new.steps]
        self._held.journal.new_tasks.append(new)

    async def _read(self, task_id: str, through_seq: int | None = None) -> State:
        """What is sensitive in that task is from then on hidden in this one."""
        log, masker = await self._held.store.read_async(partial(read_log, task_id=task_id)), self._held.journal.masker
        for step in log.all_steps() if masker else ():
            masker.learn(step)
        return log.state(through_seq)


def _has_effect(call: Call) -> bool:
    """Whether it may have made an effect, or was given one."""
    return bool(call.operation_id) and (call.attempt > 0 or (call.is_replayed and not call.is_child))
