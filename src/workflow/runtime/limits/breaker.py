"""What one process learns across its tasks about a tool that is down."""

from collections import defaultdict

from workflow.core.codes import AttemptOutcome

_TASKS_THAT_PAUSE_A_TOOL = 5
_FIRST_PAUSE_SECONDS, _MAX_TOOL_PAUSE_SECONDS = 2.0, 60.0
_FAILED_TRIALS_THAT_STOP_A_RUN = 3


class Breakers:
    """One breaker for each tool."""

    def __init__(self) -> None:
        self.paused_until: dict[str, float] = {}
        self._of_tool: defaultdict[str, _Breaker] = defaultdict(_Breaker)

    def started(self, tool: str, task_id: str, now: float) -> None:
        self._of_tool[tool].started(task_id, now)
        self.paused_until[tool] = self._of_tool[tool].paused_until

    def ended(self, tool: str, task_id: str, outcome: AttemptOutcome, now: float, *, first_attempt: bool) -> bool:
        """True if the tool has now failed its trials too."""
        hopeless = self._of_tool[tool].ended(task_id, outcome, now, first_attempt=first_attempt)
        self.paused_until[tool] = self._of_tool[tool].paused_until
        return hopeless


class _Breaker:
    """Pauses a tool that times out or raises for task after task, since each such write needs a person.

    It judges by calls' first attempts, so the retries of a few bad rows neither trip it nor wait for it.
    """

    def __init__(self) -> None:
        self._failing: set[str] = set()
        self._trials: set[str] = set()
        self._failed_trials = 0
        self.paused_until = 0.0

    def started(self, task_id: str, now: float) -> None:
        if len(self._failing) >= _TASKS_THAT_PAUSE_A_TOOL:
            self._trials.add(task_id)
            self.paused_until = now + min(
                _FIRST_PAUSE_SECONDS * 2 ** min(len(self._trials), 8), _MAX_TOOL_PAUSE_SECONDS
            )

    def ended(self, task_id: str, outcome: AttemptOutcome, now: float, *, first_attempt: bool) -> bool:
        if outcome in (AttemptOutcome.OK, AttemptOutcome.ERROR):
            self._failing.clear()
            self._trials.clear()
            self._failed_trials, self.paused_until = 0, 0.0
        elif first_attempt and task_id in self._trials:
            self._failed_trials += 1
            return self._failed_trials >= _FAILED_TRIALS_THAT_STOP_A_RUN
        elif first_attempt and len(self._failing) < _TASKS_THAT_PAUSE_A_TOOL:
            self._failing.add(task_id)
            if len(self._failing) == _TASKS_THAT_PAUSE_A_TOOL:
                self.paused_until = now + _FIRST_PAUSE_SECONDS
        return False
