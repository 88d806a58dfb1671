"""One driver's writes. A step is applied as soon as it is known, and committed before anything depends on it."""

from collections.abc import Sequence

from workflow.core.text import Json
from workflow.database.store import Store
from workflow.ledger.operation import Operation
from workflow.log.masking import Masker
from workflow.log.steps import Step
from workflow.loop.fold import apply
from workflow.loop.state import State
from workflow.runtime.tracing.observer import Observer
from workflow.store.appends import Append, Appended, Release, append_all


class Lost(Exception):
    """The task has another driver, or was cancelled. Nothing more may be written or started for it."""


class Journal:
    def __init__(self, store: Store, state: State, token: int, masker: Masker, observer: Observer) -> None:
        self.state, self.token, self.masker, self.observer = state, token, masker, observer
        self.new_task: Json = {}  # the row to insert with the first commit
        self.worker = store.writer.id
        self._store = store
        self.stored_seq = state.seq
        self._steps: list[Step] = []
        self._operations: list[Operation] = []

    @property
    def staged(self) -> Sequence[Step]:
        return self._steps

    def stage(self, steps: Sequence[Step], operation: Operation | None = None) -> None:
        for step in steps:
            apply(self.state, self._stamped(step))
            self._steps.append(step)
        if operation is not None:
            self._operations.append(operation)

    def discard_staged(self) -> None:
        """Only before the last commit: the state has seen them."""
        self._steps = []

    async def commit(self, *, start: tuple[Step, Operation] | None = None, park: Release | None = None) -> bool:
        """False if all but `start` was stored. Raises Lost or Stale, with nothing stored."""
        state, steps, operations = self.state, self._steps, self._operations
        if start:
            self._stamped(start[0])
        self._steps, self._operations = [], []
        self.observer.before_commit(steps)
        append = Append(
            state.task_id,
            self.token,
            self.stored_seq,
            steps,
            state.tool_errors,
            operations,
            start,
            park,
            self.new_task,
        )
        outcome = await self._store.writer.submit_async(append_all, append)
        if outcome is Appended.FENCED:
            raise Lost
        if start and outcome is Appended.STORED:
            apply(state, start[0])
            steps.append(start[0])
        self.new_task, self.stored_seq = {}, state.seq
        self.observer.stored(steps)
        return outcome is Appended.STORED

    def _stamped(self, step: Step) -> Step:
        step.seq, step.at, step.actor = self.state.seq + 1, self._store.clock.now(), self.worker
        if self.masker:
            self.masker.mask(step)
        return step
