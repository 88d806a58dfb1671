"""One driver's writes. A step is applied as soon as it is known, and committed before anything depends on it."""

from workflow.common.codes import ResumeCause
from workflow.common.text import Json
from workflow.ledger.operation import Operation
from workflow.ledger.storage import verdict_event
from workflow.log.steps import Resumed, Step, changed
from workflow.loop.actions import Write
from workflow.loop.fold import apply
from workflow.runtime.claimed import ClaimedTask
from workflow.store.commit import Append, Appended, CommitPart, Opening, OutsideVerdict, Release, Unchanged, append_all


class Lost(Exception):
    """The task has another driver, or was cancelled. Nothing more may be written or started for it."""


class Journal:
    """The steps, operations and parts that a task has staged. Only its driver holds it.

    Once a commit has failed, the task's state is ahead of its log. The journal then refuses all use, and a driver
    that goes on must read the log again.
    """

    def __init__(self, task: ClaimedTask, token: int) -> None:
        self.token = token
        self.stored_seq = task.state.seq
        self.new_task: Json = {}  # the row to insert with the first commit
        self.was_woken = False  # by the very commit that released it
        self._task = task
        self._is_usable = True
        self._steps: list[Step] = []
        self._operations: list[Operation] = []
        self._parts: list[CommitPart] = []

    @property
    def has_staged(self) -> bool:
        return bool(self._steps or self._operations)

    @property
    def only_woke(self) -> bool:
        """Whether all that is staged is that the task woke."""
        first = self._steps[0] if len(self._steps) == 1 and not self._operations else None
        return isinstance(first, Resumed) and first.cause is ResumeCause.WAKE

    def stage(self, write: Write) -> None:
        if not self._is_usable:
            raise RuntimeError(_UNUSABLE)
        task = self._task
        for step in write.steps:
            step = self._stamped(step)
            apply(task.state, step)
            self._steps.append(step)
        self._parts += write.parts
        if write.replays:
            self._parts.append(Unchanged(write.replays))
        if write.operation is not None:
            self._operations.append(write.operation)
            task.observed.operations.pop(write.operation.id, None)
            if write.verdict:
                reason = f"The reconciler was asked for task {task.state.task_id}."
                self._parts.append(OutsideVerdict(verdict_event(write.operation, write.verdict, task.worker, reason)))

    def discard_staged(self) -> None:
        """Drop the staged steps. The state has seen them, so only the last commit may follow."""
        self._steps = []

    async def commit(self, *, start: Opening | None = None, release: Release | None = None) -> bool:
        """Store what is staged. False if all but `start` was stored. Raises Lost or Stale, with nothing stored."""
        if not self._is_usable:
            raise RuntimeError(_UNUSABLE)
        self._is_usable = False  # until it is known to have been stored
        task, state, steps, operations, parts = self._task, self._task.state, self._steps, self._operations, self._parts
        self._steps, self._operations, self._parts = [], [], []
        for observer in task.observers:
            observer.before_commit(steps, parts)
        start = start and start._replace(step=self._stamped(start.step))
        append = Append(state.task_id, self.token, self.stored_seq, steps, state.tool_errors, operations, start)
        append.release, append.new_task, append.parts = release, self.new_task, parts
        outcome = await task.store.writer.submit_async(append_all, append)
        if outcome is Appended.FENCED:
            raise Lost
        if start and outcome is Appended.STORED:
            apply(state, start.step)
            steps.append(start.step)
        self.new_task, self.stored_seq, self._is_usable = {}, state.seq, True
        for observer in task.observers:
            observer.stored(steps)
        if append.woken:
            self.was_woken = state.task_id in append.woken
            task.resources.on_woken(append.woken)
        return outcome is Appended.STORED

    def _stamped(self, step: Step) -> Step:
        task = self._task
        step = changed(step, seq=task.state.seq + 1, at=task.now(), actor=task.worker, agent_version=task.agent.version)
        return task.masker.mask(step)


_UNUSABLE = "This journal has a commit that failed or is under way"
