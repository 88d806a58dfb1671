"""What the engine hands to a tool, and what a reconciler hands back."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from typing_extensions import TypeVar

from workflow.common.errors import InputError
from workflow.definition.entries_read import EntriesRead

if TYPE_CHECKING:
    from sqlalchemy import Connection

# For a plain Any here, mypy would find the overloads of `wrap` ambiguous, and give up on its type.
AnyDeps: TypeAlias = Any
Deps = TypeVar("Deps", default=AnyDeps, covariant=True)


@dataclass(frozen=True, slots=True)
class Undoing:
    """The operation that an undo tool is called for.

    `result` is plain JSON. It is None once it is erased or pruned, and if a replay would withhold it from this task.
    """

    operation_id: str
    result: Any
    is_erased: bool = False
    is_withheld: bool = False


@dataclass(frozen=True, slots=True)
class ToolContext(Generic[Deps]):
    """What a tool is told of the attempt that it is running.

    One attempt's facts. The model never sees or sets them. `deadline` is in Unix seconds.
    """

    task_id: str
    call_id: str
    # `Any` stands for None here. Whether these are None follows from the tool's effect, so no tool need check.
    operation_id: str | Any
    idempotency_key: str | Any
    attempt: int
    deadline: float
    tenant: str | None
    context: Mapping[str, Any]
    # Out of the repr, because credentials live here and contexts end up in log lines.
    deps: Deps = field(repr=False)
    connection: Connection | Any = field(default=None, repr=False)
    undoing: Undoing | Any = field(default=None, repr=False)

    @classmethod
    def for_test(cls, **overrides: Any) -> ToolContext:
        """A context for calling a tool directly in a unit test."""
        plain: ToolContext = ToolContext(
            task_id="task_test",
            call_id="call_test",
            operation_id="op_test",
            idempotency_key="op_test-1",
            attempt=1,
            deadline=time.time() + 60,
            tenant=None,
            context={},
            deps=None,
        )
        return replace(plain, **overrides)


@dataclass(frozen=True, slots=True, repr=False)
class RecordingContext(ToolContext):
    """A context that notes which of its fields were read, and which entries of `context`."""

    fields_read: set[str] = field(default_factory=set, compare=False)
    entries_read: EntriesRead = field(default_factory=EntriesRead, compare=False)

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name in _FIELDS:
            self.fields_read.add(name)
        return self.entries_read.recording(value) if name == "context" else value


_FIELDS = frozenset(ToolContext.__dataclass_fields__)


@dataclass(frozen=True, slots=True)
class Applied:
    """A reconciler's finding: the operation happened, with this result."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class NotApplied:
    """A reconciler's finding: the operation has not happened.

    A request may still be on its way, so this allows another attempt only if the tool declares `settle`, or with
    `final`, which says that there is proof that no attempt so far can still take effect.
    """

    _: KW_ONLY
    final: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.final, bool):
            raise InputError(f"final is a {type(self.final).__name__}. Give True or False.")
