"""A run: one call of `run`, `resume`, `batch` or `work`, and the tasks that it drives."""

from collections.abc import Callable
from dataclasses import dataclass

from workflow.core.codes import Failure
from workflow.core.errors import InputError
from workflow.loop.events import Event


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a run ended early. Its unfinished tasks stay resumable. `code` is None when it was asked to stop."""

    code: str | None
    message: str


ASKED_TO_STOP = Stop(None, "Stopped on request.")


class Run:
    def __init__(
        self, *, many: bool, token_budget: int | None = None, listener: Callable[[Event], None] | None = None
    ) -> None:
        """With `many`, a fault that would hit every task stops the run instead of failing them one by one."""
        self.many = many
        self.listener = listener
        self.tokens = 0
        self.batch: str | None = None  # the one that it was started for
        self.held_back: Stop | None = None  # why it passed over the tasks of some other batch
        self.stopped: Stop | None = None
        self.on_stop: set[Callable[[], None]] = set()
        self._token_budget = token_budget

    def stop(self, why: Stop) -> None:
        """Nothing new starts. Running tools finish and are recorded."""
        if self.stopped is None or why is ASKED_TO_STOP:
            self.stopped = why
            for callback in list(self.on_stop):
                callback()

    def spend(self, tokens: int) -> None:
        self.tokens += tokens
        if self._token_budget is not None and self.tokens >= self._token_budget:
            message = f"The run has used {self.tokens} tokens of its budget of {self._token_budget}."
            self.stop(Stop(Failure.TOKEN_LIMIT, message))


def check_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        # A semaphore's count would step over zero, and never hold anything back.
        if name == "concurrency" and type(number) is not int:
            raise InputError(f"concurrency must be a whole number above zero, not {number!r}.")
        if number is not None and not (isinstance(number, int | float) and 0 < number < 1e12):
            raise InputError(f"{name} must be a number above zero, not {number!r}.")
