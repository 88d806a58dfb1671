"""What one process learns across its tasks, and from the log, about a tool that is down."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from sqlalchemy import Connection, select

from workflow.common.codes import AttemptOutcome
from workflow.database.store import Store
from workflow.database.tables import operations
from workflow.definition.tool import Tool
from workflow.ledger.operation import BY_DELIVERY, BY_LATE_RESULT, BY_TIMEOUT, BY_TOOL, OperationStatus
from workflow.ledger.policy import Effect

_TASKS_THAT_PAUSE_A_TOOL = 5
_FIRST_PAUSE_SECONDS, _MAX_TOOL_PAUSE_SECONDS = 2.0, 60.0
_FAILED_TRIALS_THAT_STOP_A_RUN = 3


class Breakers:
    """One breaker for each tool."""

    def __init__(self) -> None:
        self.paused_until: dict[str, float] = {}
        self._of_tool: defaultdict[str, _Breaker] = defaultdict(_Breaker)
        self._has_recalled = False

    async def recall(self, store: Store, tools: Iterable[Tool]) -> None:
        """A tool that was down when it was last called gets one trial, so that a rerun adds one unknown at most."""
        if self._has_recalled:
            return
        for tool in set(tools):
            query = partial(latest_were_cut_off, tool=tool.operation, count=_TASKS_THAT_PAUSE_A_TOOL)
            if tool.policy.effect is not Effect.READ and await store.read_async(query):
                self._of_tool[tool.name].presume_down()
        self._has_recalled = True

    def trial_permit(self, tool: str) -> asyncio.Semaphore | None:
        """What a first attempt must hold while the tool is down, so that there is one trial at a time."""
        breaker = self._of_tool[tool]
        return breaker.permit if breaker.is_down else None

    def ended(self, tool: str, task_id: str, outcome: AttemptOutcome, now: float, *, first: bool, trial: bool) -> bool:
        """True if the tool has now failed its trials too."""
        hopeless = self._of_tool[tool].ended(task_id, outcome, now, first=first, trial=trial)
        self.paused_until[tool] = self._of_tool[tool].paused_until
        return hopeless


class _Breaker:
    """Pauses a tool that times out or raises for task after task, since each such write needs a person.

    It judges by calls' first attempts, so the retries of a few bad rows neither trip it nor wait for it.
    """

    def __init__(self) -> None:
        self._failing: set[str] = set()
        self._failed_trials = 0
        self.is_down = False
        self.paused_until = 0.0
        self.permit = asyncio.Semaphore()

    def presume_down(self) -> None:
        self.is_down, self._failed_trials = True, _FAILED_TRIALS_THAT_STOP_A_RUN - 1

    def ended(self, task_id: str, outcome: AttemptOutcome, now: float, *, first: bool, trial: bool) -> bool:
        if outcome in (AttemptOutcome.OK, AttemptOutcome.PENDING, AttemptOutcome.ERROR):
            self._failing.clear()
            self.is_down, self._failed_trials, self.paused_until = False, 0, 0.0
        elif trial and self.is_down:
            self._failed_trials += 1
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(self._failed_trials, 8)
            self.paused_until = now + min(pause, _MAX_TOOL_PAUSE_SECONDS)
            return self._failed_trials >= _FAILED_TRIALS_THAT_STOP_A_RUN
        elif first and not self.is_down:
            self._failing.add(task_id)
            if len(self._failing) >= _TASKS_THAT_PAUSE_A_TOOL:
                self.is_down, self.paused_until = True, now + _FIRST_PAUSE_SECONDS
        return False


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
