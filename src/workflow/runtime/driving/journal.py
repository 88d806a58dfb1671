"""One driver's writes. A step is applied as soon as it is known, and committed before anything depends on it."""

from collections.abc import Callable, Sequence
from functools import partial

from workflow.common.codes import ResumeCause
from workflow.common.text import Json
from workflow.database.store import Store
from workflow.features.masking.earlier_steps import EarlierSteps
from workflow.features.masking.masker import Masker
from workflow.features.threads.threads import ThreadKey, let_next_in
from workflow.features.tracing.observer import Observer
from workflow.features.undo.storage import Reliance
from workflow.ledger.operation import Operation
from workflow.ledger.storage import verdict_event
from workflow.log.steps import Resumed, Step, changed
from workflow.loop.actions import Write
from workflow.loop.fold import apply
from workflow.loop.state import State
from workflow.store.appends import Append, Appended, ChildOutcome, Opening, Registered, Release, append_all


class Lost(Exception):
    """The task has another driver, or was cancelled. Nothing more may be written or started for it."""


class Journal:
    def __init__(
        self,
        store: Store,
        state: State,
        token: int,
        masker: Masker,
        observer: Observer,
        on_woken: Callable[[Sequence[str]], None],
    ) -> None:
        """`on_woken` hears of the other tasks that a commit has made due."""
        self.state, self.token, self.masker, self.observer = state, token, masker, observer
        self.salt: str | None = None  # the task's own
        self.earlier = EarlierSteps(masker, [state.task_id]) if masker else None
        self.new_task: Json = {}  # the row to insert with the first commit
        self.keyed_by: set[Registered] = set()  # checked with the next commit
        self.also_watched: dict[str, int] = {}  # versions of the operations that the release does not name
        self.reliances: list[Reliance] = []
        self.new_tasks: list[Append] = []
        self.answer: ChildOutcome | None = None
        self.worker = store.writer.id
        self._store, self._on_woken = store, on_woken
        self.stored_seq = state.seq
        self.was_woken = False  # by the very commit that released it
        self._steps: list[Step] = []
        self._operations: list[Operation] = []
        self._events: list[Json] = []

    @property
    def has_staged(self) -> bool:
        return bool(self._steps or self._operations)

    @property
    def only_woke(self) -> bool:
        """Whether all that is staged is that the task woke."""
        first = self._steps[0] if len(self._steps) == 1 and not self._operations else None
        return isinstance(first, Resumed) and first.cause is ResumeCause.WAKE

    def stage(self, write: Write) -> None:
        for step in write.steps:
            step = self._stamped(step)
            apply(self.state, step)
            self._steps.append(step)
        if write.replays:
            self.reliances.append(Reliance(self.state.task_id, write.replays))
        if write.operation is not None:
            self._operations.append(write.operation)
            if write.verdict:
                reason = f"The reconciler was asked for task {self.state.task_id}."
                self._events.append(verdict_event(write.operation, write.verdict, self.worker, reason))

    def discard_staged(self) -> None:
        """Only before the last commit: the state has seen them."""
        self._steps = []

    async def commit(self, *, start: Opening | None = None, release: Release | None = None) -> bool:
        """False if all but `start` was stored. Raises Lost or Stale, with nothing stored."""
        mask_earlier = self.earlier.catch_up(self._steps) if self.earlier else None
        state, steps = self.state, self.observer.before_commit(self._steps)
        start = start and start._replace(step=self._stamped(start.step))
        append = Append(state.task_id, self.token, self.stored_seq, steps, state.tool_errors, self._operations, start)
        append.release, append.new_task, append.events = release, self.new_task, self._events
        append.mask_earlier = mask_earlier
        append.batch = state.batch
        if state.thread is not None and release and release.finished_at is not None:
            thread = ThreadKey(state.thread, state.tenant)
            append.let_next_in = partial(let_next_in, thread=thread, actor=self.worker, now=self._store.clock.moment())
        append.also_watched = self.also_watched
        append.reliances, append.new_tasks, append.answer = self.reliances, self.new_tasks, self.answer
        self.reliances, self.new_tasks, self.answer = [], [], None
        append.keyed_by, self.keyed_by = self.keyed_by, set()
        self._steps, self._operations, self._events = [], [], []
        outcome = await self._store.writer.submit_async(append_all, append)
        if outcome is Appended.FENCED:
            raise Lost
        if start and outcome is Appended.STORED:
            apply(state, start.step)
            steps.append(start.step)
        self.new_task, self.stored_seq = {}, state.seq
        if self.earlier:
            self.earlier.add(steps)
        self.observer.stored(steps)
        if append.woken:
            self.was_woken = state.task_id in append.woken
            self._on_woken(append.woken)
        return outcome is Appended.STORED

    def _stamped(self, step: Step) -> Step:
        step = changed(step, seq=self.state.seq + 1, at=self._store.clock.now(), actor=self.worker)
        return self.masker.mask(step) if self.masker else step
