"""A walk for `mark_child`: a child task sends the mail, and its caller may be cancelled and then followed up.

The child has no log here. It has its effect, and then delivers its result, unless it is cancelled with its caller.
"""

from collections.abc import Iterator, Sequence

from tests.exhaustive.inheriting import NOW, InheritModel, InheritScenario, after_event, with_sent
from tests.exhaustive.mail import Declaration, World
from tests.exhaustive.search import Move
from tests.exhaustive.world import RESULT
from workflow import Agent
from workflow.common.codes import AttemptOutcome
from workflow.features.children.rules import CollectChild
from workflow.ledger.operation import PENDING, Awaiting, DeliverError, DeliverResult, Result
from workflow.ledger.waits import AttemptEnd
from workflow.log import steps
from workflow.loop import outcomes
from workflow.loop.actions import Action, Attempt, Observed, Write
from workflow.loop.state import State
from workflow.runtime.planning import Binder
from workflow.wiring import BINDERS

# The follow-up asks for nothing, since only a key would keep a new child from repeating the first one's work.
_SCENARIO = InheritScenario(Declaration(Agent("mailer").as_tool(description="Mail."), "call"), "follow-ups", (0,), ())


class ChildModel(InheritModel):
    def __init__(self, binders: Sequence[Binder] = BINDERS) -> None:
        super().__init__(_SCENARIO, binders)

    def moves(self, world: World) -> Iterator[Move]:
        yield from super().moves(world)
        for sending in world.under_way:
            yield Move("the child sends the mail", with_sent(world._replace(under_way=frozenset()), sending))
        for row in (row for row in world.rows if row.status is PENDING and world.sent):
            yield Move("the child completes", after_event(world, row.id, DeliverResult(Result(json=RESULT), 1)))

    def _arguments(self, wording: str) -> str:
        return '{"input":"Mail Ann."}'

    def _started(self, world: World, number: int, state: State, attempt: Attempt, observed: Observed) -> World:
        """The start and the wait are stored together."""
        world = super()._started(world, number, state, attempt, observed)
        state, end = world.tasks[number].state, AttemptEnd(AttemptOutcome.PENDING, awaiting=Awaiting())
        call = state.calls[attempt.call.call_id]
        return self._written(world, number, outcomes.finished(state, call, world.row(call.operation_id), end, NOW))

    def _acted(
        self, world: World, number: int, state: State, action: Action, observed: Observed
    ) -> Iterator[tuple[str, World]]:
        if isinstance(action, CollectChild):
            ended = steps.ChildEnded(
                **outcomes.of_call(action.call), child="child", status="completed", tokens=(0,) * 4
            )
            yield "takes in what its child used", self._written(world, number, Write([ended]))
        else:
            yield from super()._acted(world, number, state, action, observed)

    def _cancelled(self, world: World, number: int, state: State) -> World:
        for row in (row for row in world.rows if row.status is PENDING):
            world = after_event(world, row.id, DeliverError(1))
        return super()._cancelled(world._replace(under_way=frozenset()), number, state)
