"""An operation: one side effect in the world, however many calls and attempts ask for it."""

from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import NamedTuple

from workflow.core.codes import Verdict
from workflow.ledger.policy import Effect

BY_TOOL = "tool"
BY_RECONCILER = "reconciler"
BY_LATE_RESULT = "late"
BY_ROLLBACK = "rollback"
BY_RESPONSE = "response"


def workers_of(threads: str) -> list[str]:
    return [thread.partition(":")[2] for thread in threads.split()]


class OperationStatus(StrEnum):
    STARTED = "started"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Operation(NamedTuple):
    """Every change raises `version` by one, and is stored only over the version before it.

    That is the compare-and-set on status and attempt: whoever decided on an old reading changes nothing.
    """

    id: str
    version: int
    tenant: str | None
    tool: str
    key: str | None  # masked, and for auditors only
    effect: Effect
    digest: str | None  # of the compared arguments
    sensitive: str | None  # a JSON list, so that an operator's result is masked without the app
    status: OperationStatus
    attempt: int
    task_id: str  # with call_id: whose attempt that is
    call_id: str | None
    threads: str  # "attempt.nonce:worker" for each attempt not known to have ended, separated by spaces
    started_at: float
    quiet_at: float  # the last deadline or overrun, plus settle: until then a request may be on its way
    settled_at: float | None = None
    settled_by: str | None = None
    output_seq: int | None = None  # the step of task_id whose envelope holds the result
    result: str | None = None  # a result that no step held when it was settled
    masked_result: str | None = None
    # Read along with the row, and not stored in it:
    data: str | None = None  # the result, wherever it is held; None once erased
    alive: bool = False  # whether a live worker still runs one of `threads`
    verdicts: Mapping[int, Verdict] = MappingProxyType({})  # operators', by attempt

    @property
    def unsettled(self) -> bool:
        return self.status in (OperationStatus.STARTED, OperationStatus.UNKNOWN)

    @property
    def workers(self) -> list[str]:
        return workers_of(self.threads)

    def belongs_to(self, task_id: str, call_id: str | None) -> bool:
        return (self.task_id, self.call_id) == (task_id, call_id)

    def is_quiet(self, now: float) -> bool:
        """Whether "not applied" can be believed: nothing of ours can still reach the other side."""
        return now >= self.quiet_at and not self.alive

    def thread_ended(self, attempt: int, quiet_at: float) -> "Operation":
        """Goes with a change, and raises no version of its own. A thread that overran may have only just called out."""
        others = [thread for thread in self.threads.split() if not thread.startswith(f"{attempt}.")]
        return self._replace(threads=" ".join(others), quiet_at=max(self.quiet_at, quiet_at))

    def unknown(self) -> "Operation":
        return self._replace(version=self.version + 1, status=OperationStatus.UNKNOWN)

    def failed(self, now: float, by: str) -> "Operation":
        return self._replace(version=self.version + 1, status=OperationStatus.FAILED, settled_at=now, settled_by=by)

    def succeeded(
        self,
        now: float,
        by: str,
        *,
        output_seq: int | None = None,
        result: str | None = None,
        masked_result: str | None = None,
    ) -> "Operation":
        return self._replace(
            version=self.version + 1,
            status=OperationStatus.SUCCEEDED,
            settled_at=now,
            settled_by=by,
            output_seq=output_seq,
            result=result,
            masked_result=masked_result,
        )

    def following(self, previous: "Operation | None") -> "Operation":
        """This new attempt, as the next version of what was there."""
        if previous is None:
            return self
        return self._replace(
            version=previous.version + 1,
            threads=f"{previous.threads} {self.threads}".strip(),
            started_at=previous.started_at,
            quiet_at=max(self.quiet_at, previous.quiet_at),
        )

    def contradicted_by(self, task_id: str, call_id: str, attempt: int) -> bool:
        """Whether a late success of that attempt goes against what the log took for settled."""
        if self.status is OperationStatus.FAILED:
            return True
        deduplicated = self.effect is Effect.IDEMPOTENT and self.belongs_to(task_id, call_id)
        return attempt != self.attempt and not deduplicated
