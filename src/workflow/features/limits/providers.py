"""Chooses the client and the model for a task's requests, and keeps each one's trouble to the tasks that need it."""

import logging
import math
from dataclasses import replace

from workflow.common.codes import Failure, NoReplyCause
from workflow.common.errors import WorkflowError
from workflow.common.text import label
from workflow.common.usercode import call_hook
from workflow.definition.clients import check_client
from workflow.definition.tool import MIN_HOOK_SECONDS
from workflow.features.limits.pacing import LONGEST_PAUSE_IN_SLOT_SECONDS, throttle_seconds
from workflow.log.steps import RequestSent, changed
from workflow.loop.actions import Pause
from workflow.loop.recovery import FAILURES_BEFORE_A_FALLBACK
from workflow.loop.task import Task
from workflow.responses.replies import NoReply
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.limits.routes import Route
from workflow.runtime.runs import RETRY_OUTAGE_SECONDS, Stop

logger = logging.getLogger("workflow")


class Routing:
    def __init__(self, held: HeldTask) -> None:
        self._held, self._agent = held, held.prepared.agent
        self._routes: list[Route] = []
        self._is_agents_own = False  # every task of the agent goes these ways, unless it names a model
        self.route: Route  # once `choose` has returned True

    async def choose(self) -> bool:
        """Sets `route`. If there is none to be had, it tells `decide` of the pause instead."""
        held, state = self._held, self._held.state
        if not self._routes and not await self._find_routes():
            return False
        now, first = held.now(), min(state.request_failures // FAILURES_BEFORE_A_FALLBACK, len(self._routes) - 1)
        if usable := [each for each in self._routes[first:] + self._routes[:first] if self._paused_until(each) <= now]:
            self.route = next((each for each in usable if each.account.avoided_until <= now), usable[-1])
            return True
        route = min(self._routes, key=self._paused_until)
        name, until, outage = self._name(route), self._paused_until(route), held.run.outages.get(route.account)
        if outage and outage.until == until:
            held.observed.client_pause = Pause(name, until, _message(name, outage.cause))
            self._give_up_if_all_down(name, outage.cause)
        else:
            held.observed.client_pause = Pause(name, until, _message(name, "Its rate limit was reached."))
        return False

    @property
    def spare_attempts(self) -> int:
        """What a request may use up on its way to the last fallback."""
        return FAILURES_BEFORE_A_FALLBACK * len(self._agent.fallbacks)

    def marked(self, step: RequestSent) -> RequestSent:
        """With who is asked, where the agent's definition does not say."""
        if self.route.model_name != self._held.prepared.fields["model"]:
            fields = (step.fields or {}) | {"model": self.route.model_name}
            step = changed(step, model=label(self.route.model_name), fields=fields)
        has_choice = self._agent.fallbacks or callable(self._agent.client)
        return changed(step, provider=label(self.route.host)) if has_choice else step

    def throttled(self, retry_after: float | None) -> float:
        """Returns for how long nothing has succeeded."""
        account = self.route.account
        lasted = account.pacer.throttled(retry_after)
        if (seconds := throttle_seconds(retry_after, lasted)) > LONGEST_PAUSE_IN_SLOT_SECONDS:
            account.throttled_until = max(account.throttled_until, self._held.now() + seconds)
        return lasted

    def after(self, miss: NoReply, *, hopeless: bool) -> NoReply:
        """Turns to a fallback or, with none left and no hope, pauses the client."""
        held, route, now = self._held, self.route, self._held.now()
        others = (each for each in self._routes if each.account is not route.account)
        if any(max(self._paused_until(each), each.account.avoided_until) <= now for each in others):
            if hopeless or miss.cause is NoReplyCause.UNAVAILABLE:
                route.account.avoided_until = now + RETRY_OUTAGE_SECONDS
            if max(route.account.avoided_until, route.account.throttled_until) > now:
                return replace(miss, retry_after=None)
        elif hopeless:
            name, cause = self._name(route), held.journal.masker.text(miss.message)
            if held.run.pause(route.account, cause, now):
                _warn(held, name, cause)
            self._give_up_if_all_down(name, cause)
        return miss

    def _give_up_if_all_down(self, name: str, cause: str) -> None:
        run, now = self._held.run, self._held.now()
        if all(run.paused_until(each.account) > now for each in self._routes):
            self._give_up(name, cause)

    def _give_up(self, name: str, cause: str) -> None:
        run = self._held.run
        stop = Stop(Failure.MODEL_UNAVAILABLE, _message(name, cause) if run.many else cause, name)
        run.held_up(stop, self._held.now(), self._agent.name if self._is_agents_own else None)

    def _paused_until(self, route: Route) -> float:
        return max(route.account.throttled_until, self._held.run.paused_until(route.account))

    async def _find_routes(self) -> bool:
        held, model = self._held, self._held.state.submission.get("model")
        if held.prepared.routes and not model:
            self._routes, self._is_agents_own = held.prepared.routes, True
            return True
        try:
            client = self._agent.client or held.resources.default_client()
            if callable(client):
                await held.commit_news()
                client = check_client(await call_hook(MIN_HOOK_SECONDS, client, Task.of(held.state)))
            self._routes = held.resources.routes_of(self._agent, client, model or held.prepared.fields["model"])
        except Exception as error:
            # A vault's own message may quote a key.
            raised = f"The function for the client raised {type(error).__name__}."
            cause = str(error) if isinstance(error, WorkflowError) else raised
            name, now = self._whose(), held.now()
            if held.run.pause(name, cause, now):
                _warn(held, name, cause)
            until = now + RETRY_OUTAGE_SECONDS if held.run.standing else math.inf
            held.observed.client_pause = Pause(name, until, _message(name, cause))
            self._give_up(name, cause)
        return bool(self._routes)

    def _name(self, route: Route) -> str:
        return f"{self._whose()} ({route.model_name} at {route.host})"

    def _whose(self) -> str:
        tenant = self._held.state.tenant if callable(self._agent.client) else None
        return f"client of agent {self._agent.name}" + (f" for tenant {tenant}" if tenant else "")


def _message(name: str, cause: str) -> str:
    return f"The {name} is paused. {cause}"


def _warn(held: HeldTask, name: str, cause: str) -> None:
    if held.run.standing:
        logger.warning("The %s is paused for %g s. %s", name, RETRY_OUTAGE_SECONDS, cause)
