"""Carries out a task's requests to the model."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from workflow.common.codes import NoReplyCause, Status
from workflow.common.errors import LogRewound
from workflow.common.text import Json, label, response_label
from workflow.features.limits.pacing import PROVIDER_OUTAGE_PATIENCE_SECONDS, THROTTLE_PATIENCE_SECONDS, Pacer
from workflow.features.limits.providers import Routing
from workflow.features.watch.events import TextDelta
from workflow.features.watch.live_text import LiveText
from workflow.features.watch.storage import OpenRequest
from workflow.ledger.operation import (
    BY_RESPONSE,
    Confirm,
    CutOff,
    Decline,
    Event,
    Operation,
    Result,
    Start,
    must,
    transition,
)
from workflow.ledger.policy import Effect, Policy
from workflow.log import steps
from workflow.log.steps import changed
from workflow.loop.actions import Write
from workflow.loop.turns import (
    repair_step,
    request_body,
    request_step,
    seconds_left,
    steps_for_no_reply,
    steps_for_reply,
)
from workflow.responses.bodies import GrowingBody
from workflow.responses.repairs import Change, Repair
from workflow.responses.replies import ModelReply, NoReply
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.runs import Stop

if TYPE_CHECKING:
    from workflow.responses.model import Model

T = TypeVar("T")

# Long enough that the task gives up its slot, so that other tasks show whether the provider or the task is at fault.
_OUTAGE_RETRY_SECONDS = 1.5
# A background response is polled less often the longer it has taken.
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.3, 10.0
# A new response has been seen to stay unreadable for 33 seconds. Asking for another so soon would pay twice.
_UNREADABLE_PATIENCE_SECONDS = 45.0
_HOSTED_SETTLE_SECONDS = 10.0
# A background request is accepted before it is throttled, which the pacer takes for a success.
_THROTTLED_RESPONSES_THAT_STOP_A_RUN = 20
# Were the timer ahead of the log's clock, another request would be sent for the last instant.
_CLOCK_SLACK_SECONDS = 0.1
_PAST_THE_DEADLINE = NoReply(NoReplyCause.LOST, "The task's deadline passed before the response came.")


class Requester:
    def __init__(self, held: HeldTask) -> None:
        self._held = held
        self._routing, self._body = Routing(held), GrowingBody()
        self._activity: asyncio.Task[None] | None = None
        self._admitted: float | None = None
        self._reserved_tokens = 0.0
        self._operation: Operation | None = None
        self._background: steps.ResponseStarted | None = None  # names the response that this driver set going
        self._background_seq = 0  # of that step, once it is staged

    @property
    def _model(self) -> "Model":
        return self._routing.route.model

    @property
    def _pacer(self) -> Pacer:
        return self._routing.route.account.pacer

    async def request(self) -> None:
        held, agent = self._held, self._held.prepared.agent
        if not await self._routing.choose():
            self._admitted = None
            return
        if self._admitted is None:
            self._admitted = self._pacer.admit_at_once()
        if self._admitted is None:
            await held.commit_news()
            self._begin(self._pacer.admit(), self._admit)
            return
        problem = await self._prepare_conversation() if agent.history == "conversation" else None
        self._reserved_tokens, self._admitted = self._admitted, None
        name = self._routing.route.model_name
        if name in self._model.without_reasoning and not held.state.history.lacks_reasoning(label(name)):
            held.stage(repair_step(held.state, Repair(Change.INCLUDE, model=label(name))))
        step = request_step(
            held.state,
            held.prepared.fields,
            definition=held.prepared.definition,
            history_mode=agent.history,
            tool_choice=agent.first_tool_choice,
            sdk_version=held.prepared.sdk_version,
        )
        step = self._routing.marked(step)
        if problem:
            step = changed(step, operation_id=None)  # the request is never sent, so it can have no effect
        if step.operation_id and held.observed.careful:
            await held.commit()
            why = "A request could run a write on an MCP server, and careful mode cannot tell whether it has before."
            held.run.stop(Stop(LogRewound.code, f"{why} Check the server, then run: workflow recover --finish"))
            return
        self._operation = self._hosted_operation(step.operation_id) if step.operation_id else None
        held.write(Write([step], self._operation))
        if problem:
            self._missed(replace(problem, may_have_run=False))
            return
        await held.commit()
        with held.journal.observer.attempt(None, step.operation_id):
            body = request_body(held.state, held.prepared.fields)
            self._begin(self._create(body, self._body.encode(body, held.state.history.edits)), self._replied)

    async def fetch(self, response_id: str, *, cancel: bool) -> None:
        held = self._held
        if not await self._routing.choose():
            return
        await held.commit_news()
        if held.state.request and held.state.request.operation_id:
            self._operation = await held.look(held.state.request.operation_id)
        ask = self._model.cancel if cancel or self._seconds_left() <= 0 else self._model.fetch
        self._begin(ask(response_id, held.prepared.fields["include"]), self._fetched)

    def give_up(self) -> None:
        """Stop waiting for the model. An open request is then recorded as lost, as after a crash."""
        if self._activity:
            self._activity.cancel()
        self._activity, self._held.observed.requesting = None, False

    async def cancel_unstored(self) -> None:
        """After losing the task: a background response that the log does not name would be paid for in vain."""
        request = self._held.state.request
        if self._activity and request and request.background and not self._held.state.response_id:
            await asyncio.wait([self._activity])
        started = self._background
        if started and started.response_id and not 0 < self._background_seq <= self._held.journal.stored_seq:
            await self._model.cancel(started.response_id)

    def _begin(self, work: Coroutine[Any, Any, T], then: Callable[[T], None]) -> None:
        held = self._held

        def ended(task: "asyncio.Task[Any]") -> None:
            if self._activity is task:
                self._activity, held.observed.requesting = None, False
                then(task.result())

        task: asyncio.Task[Any] = asyncio.create_task(work)
        self._activity, held.observed.requesting = task, True
        task.add_done_callback(lambda _: held.post(lambda: ended(task)))

    def _seconds_left(self) -> float:
        """For the open request. One that may run a hosted write is never cut off, since that would leave it unknown."""
        state = self._held.state
        return math.inf if state.request and state.request.operation_id else seconds_left(state, self._held.now())

    def _admit(self, reserved_tokens: float) -> None:
        self._admitted = reserved_tokens

    async def _prepare_conversation(self) -> NoReply | None:
        held = self._held
        history = held.state.history
        if history.conversation and not history.conversation_in_doubt:
            return None
        await held.commit()
        if history.conversation:
            expected = None if history.conversation_is_empty else history.last_answered_id()
            if await self._model.conversation_ends_with(history.conversation, expected):
                return None
        # The log is the truth. A conversation that holds anything else is left behind, and the new one gets it all.
        made = await self._model.new_conversation()
        held.stage(steps.ConversationOpened(id=made if isinstance(made, str) else None))
        return made if isinstance(made, NoReply) else None

    async def _create(self, body: Json, content: bytes) -> ModelReply | NoReply:
        held = self._held
        if held.store.probe:
            held.store.probe("before the request")
        # A background response has to be known by its id before it can be cancelled.
        left = math.inf if body.get("background") else self._seconds_left()
        live = self._live_text() if body.get("stream") else None
        try:
            async with asyncio.timeout(None if left == math.inf else left + _CLOCK_SLACK_SECONDS):
                reply = await self._model.create(body, content, self._heard_id, partial(self._heard_text, live))
        except TimeoutError:
            reply = _PAST_THE_DEADLINE
        finally:
            if live:
                live.end()
        if held.store.probe:
            held.store.probe("after the request")
        self._background, self._background_seq = None, 0
        if isinstance(reply, ModelReply) and reply.pending and body.get("background"):
            self._background = self._started(reply.wire["id"], reply.request_id)
        return reply

    def _live_text(self) -> LiveText | None:
        held, request = self._held, self._held.state.request
        # Part of a value cannot be recognised, so text that may need masking waits until it is whole.
        # The crash harness numbers a task's commits, and these would come by the clock.
        if request is None or held.journal.masker or held.store.probe:
            return None
        return LiveText(held.store.writer, OpenRequest(held.state.task_id, request.seq))

    def _heard_id(self, response_id: str) -> None:
        self._held.post(lambda: self._held.stage(self._started(response_id)))

    def _heard_text(self, live: LiveText | None, text: str) -> None:
        if (listener := self._held.run.listener) and not self._held.state.role:
            listener(TextDelta(text))
        if live:
            live.add(text)

    def _started(self, response_id: str, request_id: str | None = None) -> steps.ResponseStarted:
        state, ids = self._held.state, (response_label(response_id), label(request_id))
        return steps.ResponseStarted(
            turn=state.turn + 1, attempt=state.request_attempt, response_id=ids[0], request_id=ids[1]
        )

    def _replied(self, reply: ModelReply | NoReply) -> None:
        if isinstance(reply, NoReply):
            self._pacer.used(self._reserved_tokens, 0)
            self._missed(reply)
        elif self._background:
            self._pacer.succeeded()
            self._held.stage(self._background)
            self._background_seq = self._held.state.seq
            self._poll_later()
        else:
            self._answered(reply)

    def _fetched(self, reply: ModelReply | NoReply) -> None:
        if isinstance(reply, ModelReply):
            self._pacer.succeeded()
            self._poll_later() if reply.pending else self._answered(reply)
        elif reply.response_ended or not reply.from_server:
            self._missed(reply)
        elif reply.cause in (NoReplyCause.REJECTED, NoReplyCause.DIVERGED):
            self._unreadable(reply)
        else:
            self._judged(reply)  # the response is still there, so the task loses nothing
            self._poll_later()

    def _unreadable(self, miss: NoReply) -> None:
        if self._held.state.status is not Status.CANCELLED and self._request_age() < _UNREADABLE_PATIENCE_SECONDS:
            self._poll_later()
        else:
            # It counts as a failure, or a server that keeps nothing would be asked and paid without end.
            self._record_miss(replace(miss, cause=NoReplyCause.TRANSIENT, may_have_run=True))

    def _request_age(self) -> float:
        request = self._held.state.request
        return self._held.now() - request.at if request else 0.0

    def _poll_later(self) -> None:
        pause = min(max(self._request_age() / 4, _FIRST_POLL_SECONDS), _MAX_POLL_SECONDS)
        self._held.observed.next_fetch_at = self._held.now() + pause

    def _answered(self, reply: ModelReply) -> None:
        held = self._held
        # After a deploy, a background response may answer a request that offered other tools.
        is_ours = held.state.request and held.state.request.definition == held.prepared.definition
        offered, now = held.prepared.agent.tools if is_ours else None, held.now()
        cost, fixed = self._routing.route.prices.cost(reply, now), held.prepared.fields
        response, calls = steps_for_reply(held.state, reply, now, offered, cost, fixed, self._routing.spare_attempts)
        name = self._routing.route.model_name
        if not response.unusable and any(each.model == label(name) for each in held.state.history.on_trial):
            self._model.without_reasoning.add(name)
        tokens = (response.input_tokens or 0) + (response.output_tokens or 0)
        self._pacer.succeeded()
        self._pacer.used(self._reserved_tokens or tokens, tokens)
        written = [response] if held.state.status is Status.CANCELLED else [response, *calls]
        held.write(Write(written, self._hosted_outcome(response, server_is_done=True)))
        held.run.spend(tokens)

    def _missed(self, miss: NoReply) -> None:
        self._record_miss(self._judged(miss))

    def _record_miss(self, miss: NoReply) -> None:
        held = self._held
        spare = self._routing.spare_attempts
        step, repair = steps_for_no_reply(held.state, miss, held.now(), held.prepared.fields, spare)
        written = [step] if held.state.status is Status.CANCELLED else [step, *repair]
        held.write(Write(written, self._hosted_outcome(step, server_is_done=False)))

    def _judged(self, miss: NoReply) -> NoReply:
        """Tells a provider's trouble from a task's, and pauses the client for one that does not pass."""
        run, state, pacer = self._held.run, self._held.state, self._pacer
        hopeless = miss.cause is NoReplyCause.UNAVAILABLE
        if miss.cause is NoReplyCause.THROTTLED:
            hopeless = self._routing.throttled(miss.retry_after) > THROTTLE_PATIENCE_SECONDS
            if state.background_response and miss.response_ended:
                hopeless = state.request_attempt % _THROTTLED_RESPONSES_THAT_STOP_A_RUN == 0
        elif miss.cause is NoReplyCause.TRANSIENT:
            lasted = pacer.failed(None if state.request_failures else state.task_id)
            never_reached = not (pacer.has_succeeded and miss.may_have_run)
            polling = state.background_response is not None
            if pacer.is_down or (run.many and never_reached) or polling:
                hopeless = lasted > PROVIDER_OUTAGE_PATIENCE_SECONDS
                wait = max(miss.retry_after or 0.0, _OUTAGE_RETRY_SECONDS)
                miss = replace(miss, cause=NoReplyCause.UNAVAILABLE, retry_after=wait)
        return self._routing.after(miss, hopeless=hopeless)

    def _hosted_operation(self, operation_id: str) -> Operation:
        """A request that lets an MCP server write is itself a side effect."""
        held, state = self._held, self._held.state
        servers = [tool["server_label"] for tool in held.prepared.agent.hosted_tools if tool["type"] == "mcp"]
        new = Operation(operation_id, state.tenant, label(f"mcp:{','.join(servers)}") or "")
        policy = Policy(Effect.WRITE, self._model.timeout_seconds, _HOSTED_SETTLE_SECONDS, 1)
        return must(transition(new, Start(state.task_id, None, policy), held.moment()))

    def _hosted_outcome(self, step: steps.RequestEnded, *, server_is_done: bool) -> Operation | None:
        operation, self._operation = self._operation, None
        if operation is None or not operation.unsettled:
            return None
        event: Event = Confirm(BY_RESPONSE, Result()) if server_is_done else Decline(BY_RESPONSE)
        if step.in_doubt:
            # A stream can outlast the client's timeout, which is for each read. So `settle` counts from its end.
            event = CutOff(ended=True, answered=server_is_done)
        return must(transition(operation, event, self._held.moment()))
