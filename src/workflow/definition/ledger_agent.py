"""The agent that a ledger's calls are stored under, so that workers and commands can serve them."""

from workflow.common.errors import DefinitionError
from workflow.definition.agent import Agent


class LedgerAgent(Agent):
    has_model = False

    def check_tools(self) -> None:
        if self.hosted_tools or self.children:
            raise DefinitionError(
                f"Ledger {self.name!r} has no model, so it takes neither hosted tools nor agents. Give only @tool."
            )
        if not self.tools:
            raise DefinitionError(f"Ledger {self.name!r} has no tools. Write Ledger([refund], ...).")


class HasAgent:
    """What `load_app` knows a ledger by."""

    agent: LedgerAgent
