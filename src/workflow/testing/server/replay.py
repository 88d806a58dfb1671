"""A script that gives the responses of stored tasks again.

A request is placed by what it holds: the latest stored response in its history, and what the user has said since.
So a request that is sent again meets the same response, and one script serves any number of runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from workflow.common.codes import Role
from workflow.common.errors import Command, InputError, NotFound
from workflow.log import steps
from workflow.testing.script import Fault, Json, Reply, ScriptError, Turn
from workflow.testing.server.history import is_from_model, new_id, read_turn

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from workflow.loop.task import Task
    from workflow.store.tasks import Log

# Those that the engine reads. The others only echo the request.
_RESPONSE_FIELDS = ("status", "error", "incomplete_details", "usage", "model", "service_tier")


@dataclass(frozen=True, eq=False)
class _StoredTurn:
    """One turn of a stored task: what its request held, and what came back."""

    task_id: str
    number: int  # from 1
    after: _StoredTurn | None  # the latest turn that had left an item in the history
    input: str  # the user's words, if the turn began a task
    outputs: int  # of tools, since `after`
    definition: Json
    entry: Reply | Fault


class Replay:
    """The script of `ScriptedServer.from_task`."""

    def __init__(self) -> None:
        self._first_turns: list[_StoredTurn] = []
        self._turns_after: dict[_StoredTurn, list[_StoredTurn]] = {}
        self._by_item_id: dict[str, _StoredTurn] = {}
        self._started: Counter[_StoredTurn] = Counter()
        # By input: the latest refusal, and how many of the model's items had no id in its request.
        self._refusals: dict[str, tuple[Fault | ScriptError, int]] = {}
        self.has_response = False

    def add(
        self,
        task_id: str,
        stored: Sequence[steps.Step],
        after: _StoredTurn | None,
        definition_of: Callable[[str], Json],
    ) -> _StoredTurn | None:
        """Add a task whose history goes on from `after`. Returns the turn that a follow-up would go on from."""
        given = stored[0].value().get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        outputs_before = 0
        for place, (request, ended, outputs) in enumerate(_exchanges(stored)):
            input = "" if place else read_turn({}, items).input
            entry, definition = _entry_for(ended), definition_of(request.definition)
            turn = _StoredTurn(task_id, place + 1, after, input, outputs - outputs_before, definition, entry)
            if not place:
                self._first_turns.append(turn)
            if after and not input:
                self._turns_after.setdefault(after, []).append(turn)
            self.has_response |= isinstance(entry, Reply)
            if isinstance(entry, Reply) and _is_usable(ended) and self._note_items(turn, entry.items):
                after, outputs_before = turn, outputs
        return after

    def _note_items(self, turn: _StoredTurn, items: Sequence[Json]) -> bool:
        """Let each item stand for its turn. Returns whether any of them stays in every kind of history."""
        for item in items:
            # Some servers give no ids, or the same one in each response.
            if not (isinstance(item.get("id"), str) and item["id"]) or item["id"] in self._by_item_id:
                item["id"] = new_id("item")
            self._by_item_id[item["id"]] = turn
        return any(item["type"] != "reasoning" for item in items)

    def rewind(self) -> None:
        """Forget the requests so far."""
        self._started.clear()
        self._refusals.clear()

    async def __call__(self, turn: Turn) -> Reply | Fault:
        # After a refusal the engine tries the history without its ids, which must not pass for a new task's.
        bare_items = sum(is_from_model(item) and not item.get("id") for item in turn.items)
        refusal, bare_before = self._refusals.get(turn.input, (None, 0))
        try:
            entry = refusal if refusal and bare_items > bare_before else self._entry(turn)
        except ScriptError as error:
            entry = error
        if entry is not refusal and not isinstance(entry, Reply):
            self._refusals[turn.input] = entry, bare_items
        if isinstance(entry, ScriptError):
            raise entry
        return entry

    def _entry(self, turn: Turn) -> Reply | Fault:
        after, since = self._split(turn.items)
        input = read_turn({}, since).input
        if after is None or input:
            return self._first_turn(input, after, turn.body).entry
        if not (following := self._turns_after.get(after)):
            raise ScriptError(
                f"Task {after.task_id} has no stored response after its turn {after.number}. "
                "The code goes further than the stored run did, as it does if that answer is now rejected."
            )
        # There are several if a response was empty, as it may be while a detached tool runs.
        outputs = sum(item.get("type") == "function_call_output" for item in since)
        return next((each for each in reversed(following) if each.outputs <= outputs), following[0]).entry

    def _split(self, items: list[Json]) -> tuple[_StoredTurn | None, list[Json]]:
        """The latest stored turn in a history, and the items since."""
        for place in reversed(range(len(items))):
            item = items[place]
            if item.get("type") != "reasoning" and (turn := self._by_item_id.get(item.get("id") or "")):
                return turn, items[place + 1 :]
        return None, items

    def _first_turn(self, input: str, after: _StoredTurn | None, body: Json) -> _StoredTurn:
        """That of the task with this input, or else of the only one that is like this request in all other ways."""
        likenesses: list[Callable[[_StoredTurn], bool]] = [
            lambda each: each.after is after,
            lambda each: each.definition.get("instructions") == body.get("instructions"),
            lambda each: _tool_names(each.definition) == _tool_names(body),
        ]
        if found := [each for each in self._first_turns if each.input == input]:
            for is_alike in likenesses:
                found = list(filter(is_alike, found)) or found
        else:
            found = [each for each in self._first_turns if all(is_alike(each) for is_alike in likenesses)]
            if len(found) != 1:
                ids = ", ".join(each.task_id for each in self._first_turns[:10])
                raise ScriptError(
                    "The code starts a task with an input that no stored task had, so no response is stored for it. "
                    f"Give it the input of one of these: {ids}{', ...' if len(self._first_turns) > 10 else ''}."
                )
        # Nothing in a request tells apart two tasks that were asked the very same, so they take turns.
        first = min(found, key=self._started.__getitem__)
        self._started[first] += 1
        return first


def _tool_names(body: Json) -> set[str]:
    return {tool.get("name") or tool["type"] for tool in body.get("tools") or ()}


def _is_usable(ended: steps.RequestEnded) -> bool:
    return isinstance(ended, steps.ResponseReceived) and not ended.unusable


def _exchanges(stored: Sequence[steps.Step]) -> Iterable[tuple[steps.RequestSent, steps.RequestEnded, int]]:
    """For each turn, its last attempt that brought a response or a final refusal, and the tools' outputs before it."""
    by_turn = {}
    sent, outputs = None, 0
    for step in stored:
        if isinstance(step, steps.FunctionCallOutput):
            outputs += 1
        elif isinstance(step, steps.RequestSent):
            sent = step, outputs
        elif sent and (
            isinstance(step, steps.ResponseReceived)
            or (isinstance(step, steps.RequestFailed) and step.code and (step.http_status or 0) >= 400)
        ):
            by_turn[step.turn] = sent[0], step, sent[1]
    return by_turn.values()


def _entry_for(ended: steps.RequestEnded) -> Reply | Fault:
    if isinstance(ended, steps.RequestFailed):
        return Fault.http(ended.http_status or 400, ended.api_code, ended.message or "")
    response = ended.value()
    # A response that was fetched has no ciphertext, so the scripted server is left to make its own.
    items = [
        {name: value for name, value in item.items() if value is not None or name != "encrypted_content"}
        for item in response["output"]
    ]
    reply = Reply(*items, status=response.get("status"), fields={name: response.get(name) for name in _RESPONSE_FIELDS})
    reply.is_recorded = True
    return reply


def read_replay(source: object, id: str) -> tuple[Replay, list[Task]]:
    """The script for a task of an operator's or an engine's log, and the tasks of its thread up to that one."""
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.engine.blocking import Engine
    from workflow.engine.operator import Operator

    source = source._engine if isinstance(source, Engine) else source
    operator = source.operator if isinstance(source, AsyncEngine) else source
    if not isinstance(operator, Operator):
        raise InputError(f"from_task reads the log through an Operator or an Engine, not a {type(source).__name__}.")
    records = operator._records
    [log] = records.logs(records.rows([id]), masked=records.masked)
    replay = records.open().read(partial(_replay_of, log=log, masked=records.masked))
    if not replay.has_response:
        raise NotFound(f"No model responded in task {id}, so there is nothing to replay. See:", Command("show", [id]))
    return replay, operator.get_many(log.task_ids)


def _replay_of(connection: Connection, log: Log, masked: bool) -> Replay:
    from workflow.store.tasks import descendants, read_definition, read_logs, read_rows

    children = [row for row in descendants(connection, log.task_ids) if row.role == Role.CHILD]
    for row in (*read_rows(connection, log.task_ids).values(), *children):
        if row.prune_id is not None or row.erased_at is not None:
            which = f"Task {row.id}" if row.id == log.row.id else f"Task {row.id}, which {log.row.id} needs,"
            fate = "erased" if row.prune_id is None else "pruned"
            raise NotFound(f"{which} was {fate}, so its responses are gone. Replay another task, or read a backup.")
    replay, after, definition_of = Replay(), None, cache(partial(read_definition, connection))
    for task_id, stored in (*log.ancestors, (log.row.id, log.steps)):
        after = replay.add(task_id, stored, after, definition_of)
    for child in read_logs(connection, children, masked=masked):
        replay.add(child.row.id, child.steps, None, definition_of)
    return replay
