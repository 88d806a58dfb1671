"""Hides the fields that tools name as sensitive.

Each step is masked once, when it is written, so that views and commands need neither the app nor any JSON function.
A field is hidden by its name at any depth. Its value is then also hidden wherever the task's later text repeats it.
"""

from collections.abc import Collection, Mapping
from typing import Any

from workflow.core import envelope
from workflow.core.steps import Json, Kind, Step
from workflow.core.text import dumps, loads, storable, too_deep

MASK = "***"
# Shorter values turn up inside unrelated text.
_MIN_VALUE_CHARS = 4
# Keeps the search for repeated values linear in the text.
_MAX_REMEMBERED_VALUES = 256
_STRUCTURE = ("type", "id", "call_id", "name", "role", "status", "phase", "encrypted_content")
_CALLS = (Kind.FUNCTION_CALL, Kind.MCP_APPROVAL_REQUEST)


class Masker:
    def __init__(self, sensitive: Mapping[str, Collection[str]]) -> None:
        """`sensitive` maps each tool's name to its sensitive fields."""
        self._by_tool = sensitive
        self._all = {name for names in sensitive.values() for name in names}
        self._values: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def mask(self, step: Step) -> None:
        if step.content is not None:
            # The first pass learns the values, so that the second finds them in text that came before their field.
            self._content(step)
            shown = self._content(step)
            step.masked = None if shown == step.value() else self._dumps(step, shown)
        step.message = step.message and self.text(step.message)
        step.trace = step.trace and self.text(step.trace)

    def learn(self, step: Step) -> None:
        if step.content is not None:
            self._content(step)

    def result(self, tool: str, data_json: str) -> str | None:
        """A tool's result as it may be shown, or None if nothing in it is hidden."""
        data = loads(data_json)
        self._fields(data, self._names(tool))
        shown = self._fields(data, self._names(tool))
        return None if shown == data else dumps(shown)

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def _names(self, tool: object) -> Collection[str]:
        # A misspelt tool name must not expose the arguments meant for the real one.
        return self._by_tool.get(tool, self._all) if isinstance(tool, str) else self._all

    @staticmethod
    def _dumps(step: Step, shown: Any) -> str:
        if step.kind is Kind.FUNCTION_CALL_OUTPUT and shown["ok"]:
            replayed = shown.get("replayed", False)
            return envelope.success(dumps(shown["data"]), call_id=shown.get("call_id"), replayed=replayed)
        return dumps(shown)

    def _content(self, step: Step) -> Any:
        value, names = step.value(), self._names(step.name)
        if step.kind in _CALLS:
            return self._fields(value, names) if isinstance(value, dict) or not names else MASK
        if step.kind is Kind.FUNCTION_CALL_OUTPUT:
            error = {**value["error"], "message": self._fields(value["error"]["message"], names)}
            return {**value, "data": self._fields(value["data"], names), "error": error}
        if step.kind in (Kind.RESPONSE, Kind.REQUEST_FAILED):
            lists = {name: value[name] for name in ("output", "partial_output") if name in value}
            return value | {name: [self._item(item) for item in items] for name, items in lists.items()}
        if step.kind in (Kind.SUBMITTED, Kind.VALIDATION, Kind.MISREPORT, Kind.COMPLETED):
            return {name: self._submitted(name, part) for name, part in value.items()}
        return value if step.kind is Kind.MCP_APPROVAL_RESPONSE else self._fields(value, names)

    def _submitted(self, name: str, part: Any) -> Any:
        if name == "input" and isinstance(part, list):
            return [self._item(item) for item in part]
        return self._fields(part, self._all)

    def _item(self, item: Json) -> Json:
        """An item's own keys are the API's, so they are never taken for sensitive names."""
        shown: Json = {}
        for key, value in item.items():
            if key == "arguments" and isinstance(value, str):
                names = self._names(item.get("name"))
                shown[key] = self._string(value, names) if isinstance(_inner(value), dict) or not names else MASK
            elif isinstance(value, list):
                shown[key] = [self._item(x) if isinstance(x, dict) else self._fields(x, self._all) for x in value]
            else:
                shown[key] = value if key in _STRUCTURE else self._fields(value, self._all)
        return shown

    def _fields(self, value: Any, names: Collection[str]) -> Any:
        if isinstance(value, dict):
            return {
                self.text(key): self._hide(child) if key in names else self._fields(child, names)
                for key, child in value.items()
            }
        if isinstance(value, list):
            return [self._fields(child, names) for child in value]
        if isinstance(value, str):
            return self._string(value, names)
        return MASK if type(value) is int and str(value) in self._values else value

    def _string(self, text: str, names: Collection[str]) -> str:
        """Arguments and structured answers are JSON inside a string."""
        inner = _inner(text)
        if inner is None:
            # A cut-off answer cannot be parsed, but may hold a field all the same.
            return MASK if any(f'"{name}":' in text for name in names) else self.text(text)
        shown = self._fields(inner, names)
        repeats_a_key = any(text.count(f'"{name}"') > dumps(inner).count(f'"{name}"') for name in names)
        return dumps(shown) if shown != inner or repeats_a_key else text

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict | list):
            for child in value.values() if isinstance(value, dict) else value:
                self._hide(child)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            self._remember(str(value))
        return None if value is None else MASK

    def _remember(self, value: str) -> None:
        if len(value) < _MIN_VALUE_CHARS or value in self._values:
            return
        # Messages and tracebacks spell odd characters as escapes.
        spellings = {value, storable(value), dumps(value)[1:-1], repr(value)[1:-1]}
        kept = [*self._values, *spellings][-_MAX_REMEMBERED_VALUES:]
        self._values = dict.fromkeys(kept)


def _inner(text: str) -> Any:
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = loads(text)
    except ValueError:
        return None
    return None if too_deep(value, text) else value
