"""How an attempt ended, and what that means for its operation."""

from dataclasses import dataclass

from workflow.core.codes import CUT_OFF, AttemptOutcome
from workflow.core.errors import ToolError
from workflow.ledger.operation import CutOff, Decline, Result, Succeed


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    outcome: AttemptOutcome
    data: str | None = None  # the result's JSON
    error: ToolError | None = None
    trace: str | None = None

    def event(self, kept: Result) -> Succeed | Decline | CutOff:
        """`kept` is where the result goes, if there is one."""
        if self.outcome in CUT_OFF:
            return CutOff(ended=self.outcome is AttemptOutcome.EXCEPTION)
        return Succeed(kept) if self.outcome is AttemptOutcome.OK else Decline()
