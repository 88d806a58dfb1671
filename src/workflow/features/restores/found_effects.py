"""The file that `recover --from` takes: effects that were found in other systems."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from workflow.common.errors import InputError
from workflow.common.text import Json, dumps, is_name, loads
from workflow.common.threads import call_hook, helper_threads
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool
from workflow.features.batches.reading.cells import BadLine, column_name
from workflow.features.batches.reading.files import JSON_SUFFIXES, MAX_PROBLEMS_SHOWN, read_records
from workflow.features.caps.restoring import amounts_in_row
from workflow.features.caps.tally import Entry
from workflow.features.masking.masker import Masker
from workflow.features.restores.rewinds import Naming
from workflow.ledger.identity import undo_id
from workflow.ledger.operation import ANY_ARGUMENTS, FAILED, NO_TOOL, SUCCEEDED, Operation, Result
from workflow.ledger.policy import Effect
from workflow.ledger.results import result_json
from workflow.runtime.records import Records
from workflow.store.tasks import read_rows

# An idempotency key is its operation's id and a number.
_OPERATION_ID = re.compile(r"(op_[0-9a-f]{32})(?:-\d+)?")
_EXAMPLE = '{"tool": "refund", "order_id": "42", "result": {}} or {"operation_id": "op_...", "result": {}}'
_TRANSACTIONAL = "is transactional, so its writes went back with the log, and it will simply run again. Remove the row."


def read_effects(path: Path, records: Records, naming: Naming) -> tuple[list[Operation], list[Entry]]:
    """The operations that the file lists, and what they add to caps. An InputError names every bad line."""
    amounts: dict[str, list[Entry]] = {}
    found: dict[str, tuple[int, Operation]] = {}
    problems, from_cells = [], path.suffix.lower() not in JSON_SUFFIXES
    for record in read_records(path, ["result"]):
        if isinstance(record, BadLine):
            problems.append(str(record))
            continue
        try:
            effect, amounts_of_it = _effect(_Row(record.values, from_cells), records, naming)
            amounts[effect.id] = amounts.get(effect.id) or amounts_of_it
            line, first = found.setdefault(effect.id, (record.line, effect))
            if first.result != effect.result:
                raise ValueError(f"It is the operation of line {line}, with another result. Keep one of them.")
        except ValueError as error:
            problems.append(f"line {record.line}: {error}".replace("\n", " "))
    if problems:
        heading = f"{path} has {len(problems):,} problem{'s' * (len(problems) > 1)}. Nothing was changed."
        raise InputError("\n  ".join([heading, *problems[:MAX_PROBLEMS_SHOWN]]))
    if not found:
        raise InputError(f"{path} has no rows. Give each effect as {_EXAMPLE}")
    return [effect for _, effect in found.values()], [entry for entries in amounts.values() for entry in entries]


class _Row:
    """One row of the file. With `from_cells` it is a spreadsheet's, and JSON is given as text."""

    def __init__(self, values: Json, from_cells: bool) -> None:
        self._values, self.from_cells = values, from_cells

    def get(self, name: str) -> Any:
        return self._values.get(name, self._values.get(column_name(name)))

    def name(self, field: str) -> str | None:
        value = self.get(field)
        if value is not None and not is_name(value):
            raise ValueError(f"The {field} must be a short text.")
        return value if isinstance(value, str) else None

    def json(self, field: str) -> Any:
        value = self.get(field)
        try:
            return loads(value) if self.from_cells and isinstance(value, str) else value
        except ValueError:
            raise ValueError(f'The {field} is not JSON, such as 500, "sent" or {{"id": "re_1"}}.') from None

    def object(self, field: str) -> Json | None:
        if not isinstance(value := self.json(field), dict | None):
            raise ValueError(f"The {field} must be a JSON object.")
        return value


def _effect(row: _Row, records: Records, naming: Naming) -> tuple[Operation, list[Entry]]:
    amounts: list[Entry] = []
    if (given := row.json("result")) is None or given is False:
        raise ValueError("An effect needs a result for the model. Give one, if only {}.")
    result, problem = result_json(given)
    if problem:
        raise ValueError("The result is too large or too deeply nested to be stored. Shorten it.")
    operation_id, name = row.name("operation_id"), row.name("tool")
    if operation_id:
        operation = _by_id(operation_id, row, records)
    elif name:
        tool = _tool_named(name, records)
        operation = _by_key(tool, row, _salt(tool, row, records, naming))
        arguments = row.object("arguments") or _beside(tool, row)
        amounts = amounts_in_row(tool, naming.salts["*"], operation, arguments, records.store.clock.now())
        stored = records.operation(operation.id)
        undo = records.operation((stored and stored.undo_id) or undo_id(operation.id)) if tool.undo else None
        if undo and undo.status is not FAILED:
            raise ValueError("This key has been undone before, so it names several operations. Give the operation_id.")
    else:
        raise ValueError(f"It has neither a tool nor an operation_id. Write {_EXAMPLE}")
    patterns = [pattern for agent in records.agents.values() for pattern in agent.mask]
    masked = Masker({operation.tool: loads(operation.sensitive or "[]")}, patterns).result(operation.tool, result)
    return operation._replace(status=SUCCEEDED, result=Result(json=result, masked=masked)), amounts


def _by_id(given: str, row: _Row, records: Records) -> Operation:
    if (match := _OPERATION_ID.fullmatch(given)) is None:
        raise ValueError(f"{given} is not an operation's id, which is op_ and 32 hexadecimal digits.")
    if stored := records.operation(match[1]):
        if stored.policy.effect is Effect.TRANSACTIONAL:
            raise ValueError(f"{stored.tool} {_TRANSACTIONAL}")
        return stored._replace(digest=ANY_ARGUMENTS)
    # The id does not say which tool it is, so whatever any of them hides is hidden.
    hidden = {field for agent in records.agents.values() for tool in agent.tools.values() for field in tool.sensitive}
    new = Operation(match[1], row.name("tenant"), NO_TOOL)
    return new._replace(digest=ANY_ARGUMENTS, sensitive=dumps(sorted(hidden)) if hidden else None)


def _tool_named(name: str, records: Records) -> Tool:
    if not records.agents:
        raise ValueError("A tool's key needs the app. Give --app, call this on an engine, or give the operation_id.")
    tools = [tool for agent in records.agents.values() for tool in agent.tools.values()]
    tools += [tool.undo for tool in tools if tool.undo]
    named = {tool.operation: tool for tool in tools if name in (tool.name, tool.operation)}
    if len(named) > 1 and name not in named:
        raise ValueError(f"Several tools are named {name}. Give one of their operations: {', '.join(sorted(named))}.")
    if not named:
        raise ValueError(f"The app has no tool {name}. Use one of: {', '.join(sorted({each.name for each in tools}))}.")
    tool = named.get(name) or named.popitem()[1]
    if tool.policy.effect is Effect.TRANSACTIONAL:
        raise ValueError(f"{name} {_TRANSACTIONAL}")
    if tool.policy.effect is Effect.READ:
        raise ValueError(f"{name} is a read, and has no effect to record. Remove the row.")
    if tool.undoes:
        raise ValueError(f"{name} is an undo, and a key does not say which operation it undid. Give the operation_id.")
    if tool.may_run_again:
        raise ValueError(
            f"A key of {name} may have several operations, so it does not name one. Give the operation_id."
        )
    if tool.scope == "call":
        raise ValueError(f'{name} has scope="call", so no later call is the same operation. Cancel its task instead.')
    return tool


def _salt(tool: Tool, row: _Row, records: Records, naming: Naming) -> str | None:
    """The salt that a worker would use for this tool's operations.

    A tool that the backup never saw is added to `naming`, as a worker would.
    """
    agents = [agent for agent in records.agents.values() if tool in agent.tools.values()]
    hides_values = any(agent.hides_values for agent in agents)
    if tool.keying and tool.operation not in naming.tools:
        naming.add(agents[0].name, tool.operation, tool.keying, is_salted=hides_values)
    if not tool.scope:
        return naming.salts.get(tool.operation)
    if (task_id := row.name("task_id")) is None:
        raise ValueError(f'{tool.name} has scope="task". Give the task_id.')
    task = records.open().read(partial(read_rows, ids=[task_id])).get(task_id)
    if task is None and hides_values:
        raise ValueError(f"The log has lost task {task_id}, and with it the ids of its operations. Submit it first.")
    return task.salt if task else None


def _by_key(tool: Tool, row: _Row, salt: str | None) -> Operation:
    tenant, task_id = row.name("tenant"), row.name("task_id") or ""
    given = row.object("arguments") or _beside(tool, row)
    try:
        arguments, is_whole = tool.parse(dumps(given)), set(given) >= set(tool.wire["parameters"]["properties"])
    except ValueError as error:
        try:
            arguments, is_whole = tool.identifier.parse_key(dumps(given)), False
        except ValueError:
            raise ValueError(f"It does not give the key of {tool.name}: {error}") from None
    key = None
    if tool.key_function:
        ctx = ToolContext(task_id, "", None, None, 1, 0.0, tenant, row.object("context") or {}, None)
        key = _key_of(tool, partial(call_hook, tool.hook_seconds, tool.key_function, ctx, **arguments))
    identity = tool.identifier.identify(arguments, tenant=tenant, task_id=task_id, call_id="", salt=salt, key=key)
    shown = identity.key if isinstance(identity.key, str | None) else dumps(identity.key)
    return Operation(
        identity.operation_id,
        tenant,
        tool.operation,
        identity.likeness,
        policy=tool.policy,
        key=shown,
        digest=identity.digest if is_whole else ANY_ARGUMENTS,
        sensitive=dumps(sorted(tool.sensitive)) if tool.sensitive else None,
    )


def _beside(tool: Tool, row: _Row) -> Json:
    """The arguments that stand in the row under their own names. A cell is text, unless its parameter takes none."""
    found = {}
    for name, schema in tool.wire["parameters"]["properties"].items():
        if (value := row.get(name)) is not None:
            takes_text = any("string" in each.get("type", "string") for each in schema.get("anyOf", [schema]))
            found[name] = value if takes_text else row.json(name)
    return found


def _key_of(tool: Tool, ask: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    try:
        return helper_threads.submit(lambda: asyncio.run(ask())).result()
    except Exception as error:
        raise ValueError(
            f"The key function of {tool.name} raised {type(error).__name__}. "
            "Give the task's context, or else the operation_id."
        ) from None
