"""How an attempt ended, and what that means for its operation."""

from dataclasses import dataclass

from workflow.common.codes import CUT_OFF, AttemptOutcome
from workflow.common.errors import ToolError
from workflow.ledger.operation import Awaiting, CutOff, Decline, Result, Succeed, Suspend


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    outcome: AttemptOutcome
    data: str | None = None  # the result's JSON
    error: ToolError | None = None
    trace: str | None = None
    awaiting: Awaiting | None = None  # a side effect's `Pending`, or a read's `Sleep`

    def event(self, kept: Result) -> Succeed | Decline | CutOff | Suspend:
        """`kept` is where the result goes, if there is one."""
        if self.awaiting:
            return Suspend(self.awaiting)
        if self.outcome in CUT_OFF:
            return CutOff(ended=self.outcome is AttemptOutcome.EXCEPTION)
        return Succeed(kept) if self.outcome is AttemptOutcome.OK else Decline()
