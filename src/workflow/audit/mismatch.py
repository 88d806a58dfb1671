"""Explains a "No tool output found" or "No tool call found" error by laying the calls beside their outputs."""

import re
from dataclasses import dataclass

from workflow.log.steps import RequestFailed, RequestSent, ResponseReceived
from workflow.store.tasks import Log

_COMPLAINT = re.compile(r"No tool (output|call) found.*?([^\s'\"]+?)['\".]*(?:\s*$|\.\s)")
_SIDES = {"function_call": "call", "function_call_output": "output"}


@dataclass(frozen=True, slots=True)
class Link:
    """A response, and what its request was attached to."""

    turn: int | None
    response_id: str | None  # None for the request that was refused
    follows: str | None  # a previous response or a conversation; None if the request held the whole history


@dataclass(frozen=True, slots=True)
class Pair:
    """A call and its output, either of which may be missing."""

    call_id: str
    call: str | None  # where the call came from; None if the log has none
    output: str | None  # where its output went
    at_fault: bool


@dataclass(frozen=True, slots=True)
class Mismatch:
    """A request that the server refused for an unpaired call, and the likely cause."""

    seq: int  # of the request_failed step
    turn: int | None
    error: str
    chain: list[Link]
    pairs: list[Pair]
    finding: str


def mismatches(log: Log) -> list[Mismatch]:
    found: list[Mismatch] = []
    chain: list[Link] = []
    request = None
    for step in log.steps:
        if isinstance(step, RequestSent):
            request = step
        elif request and isinstance(step, ResponseReceived):
            chain.append(_link(request, step.response_id))
        elif request and isinstance(step, RequestFailed) and (said := _COMPLAINT.search(step.message or "")):
            pairs = _pairs(log, request, said[2])
            finding = _finding(next(pair for pair in pairs if pair.call_id == said[2]), said[1], _link(request, None))
            found.append(
                Mismatch(step.seq, step.turn, step.message or "", [*chain, _link(request, None)], pairs, finding)
            )
    return found


def _link(request: RequestSent, response_id: str | None) -> Link:
    fields = request.fields or {}
    return Link(request.turn, response_id, fields.get("previous_response_id") or fields.get("conversation"))


def _pairs(log: Log, request: RequestSent, named: str) -> list[Pair]:
    state, first = log.state(request.seq), request.steps[0]
    places: dict[str, dict[str, str]] = {}
    for stamp, item in state.history.items:
        if side := _SIDES.get(str(item.get("type"))):
            call = state.calls.get(call_id := str(item.get("call_id")))
            origin = f"from {call.step.response_id}" if call else "from the input"
            sent = "in this request" if stamp >= first else "sent earlier"
            held = "in this request" if stamp >= first else "left to the server"
            places.setdefault(call_id, {})[side] = f"{item.get('name')} {origin}, {held}" if side == "call" else sent
    places.setdefault(named, {})
    return [Pair(id, at.get("call"), at.get("output"), id == named) for id, at in places.items()]


def _finding(pair: Pair, missing: str, refused: Link) -> str:
    server = refused.follows or "the server's history"
    if not (pair.call or pair.output):
        return f"This task never saw {pair.call_id}. A lost response or another client added it to {server}."
    if not pair.output:
        return f"The call {pair.call_id} was sent with no output. Input items must hold an output for each call."
    if not pair.call:
        return f"The output of {pair.call_id} was sent with no call. Input items must hold the call before it."
    if refused.follows:
        return f"The log pairs {pair.call_id}, but {server} does not hold its {missing} as the log expects."
    return f"The request held both the call and the output of {pair.call_id}. The server or a proxy dropped one."
