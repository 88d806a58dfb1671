"""`Caller`: the typed face through which a procedure calls its tools."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from workflow.common.errors import ToolError
from workflow.definition.context import ToolContext
from workflow.definition.tool import Returned, Tool
from workflow.loop.state import State

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
Result = TypeVar("Result", covariant=True)


class CallOf(Generic[Result]):
    """A tool with its arguments, for `Caller.all`. On its own, it does nothing."""

    def __init__(self, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tool, self.args, self.kwargs = tool, args, kwargs


class Caller:
    """A procedure's first argument. `call(tool, **arguments)` makes one call with all of that tool's guarantees.

    It returns the result as the tool's return type, read from the log, or raises the call's `ToolError`.
    """

    def __init__(self, state: State, make: Callable[[Sequence[CallOf[Any]], bool], tuple[Any, ...]]) -> None:
        self._state, self._make = state, make

    @property
    def task_id(self) -> str:
        return self._state.task_id

    @property
    def tenant(self) -> str | None:
        return self._state.tenant

    @property
    def context(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._state.context)

    @overload
    def __call__(
        self, tool: Tool[Concatenate[ToolContext, P], Awaitable[Returned[R]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def __call__(
        self, tool: Tool[Concatenate[ToolContext, P], Returned[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def __call__(self, tool: Tool[P, Awaitable[Returned[R]]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, tool: Tool[P, Returned[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def __call__(self, tool: Tool, /, *args: Any, **kwargs: Any) -> Any:
        return self._make([CallOf(tool, args, kwargs)], False)[0]

    @overload
    def of(
        self, tool: Tool[Concatenate[ToolContext, P], Awaitable[Returned[R]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> CallOf[R]: ...
    @overload
    def of(
        self, tool: Tool[Concatenate[ToolContext, P], Returned[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> CallOf[R]: ...
    @overload
    def of(self, tool: Tool[P, Awaitable[Returned[R]]], /, *args: P.args, **kwargs: P.kwargs) -> CallOf[R]: ...
    @overload
    def of(self, tool: Tool[P, Returned[R]], /, *args: P.args, **kwargs: P.kwargs) -> CallOf[R]: ...
    def of(self, tool: Tool, /, *args: Any, **kwargs: Any) -> CallOf[Any]:
        """Describe a call for `all`, without making it."""
        return CallOf(tool, args, kwargs)

    # No call fits two of these, or mypy would give up on a result that holds an `Any`.
    @overload
    def all(self, a: CallOf[A], /, *, return_errors: Literal[False] = False) -> tuple[A]: ...
    @overload
    def all(self, a: CallOf[A], /, *, return_errors: bool) -> tuple[A | ToolError]: ...
    @overload
    def all(self, a: CallOf[A], b: CallOf[B], /, *, return_errors: Literal[False] = False) -> tuple[A, B]: ...
    @overload
    def all(self, a: CallOf[A], b: CallOf[B], /, *, return_errors: bool) -> tuple[A | ToolError, B | ToolError]: ...
    @overload
    def all(
        self, a: CallOf[A], b: CallOf[B], c: CallOf[C], /, *, return_errors: Literal[False] = False
    ) -> tuple[A, B, C]: ...
    @overload
    def all(
        self, a: CallOf[A], b: CallOf[B], c: CallOf[C], /, *, return_errors: bool
    ) -> tuple[A | ToolError, B | ToolError, C | ToolError]: ...
    @overload
    def all(
        self, a: CallOf[A], b: CallOf[B], c: CallOf[C], d: CallOf[D], /, *, return_errors: Literal[False] = False
    ) -> tuple[A, B, C, D]: ...
    @overload
    def all(
        self, a: CallOf[A], b: CallOf[B], c: CallOf[C], d: CallOf[D], /, *, return_errors: bool
    ) -> tuple[A | ToolError, B | ToolError, C | ToolError, D | ToolError]: ...
    @overload
    def all(
        self,
        a: CallOf[R],
        b: CallOf[R],
        c: CallOf[R],
        d: CallOf[R],
        e: CallOf[R],
        /,
        *more: CallOf[R],
        return_errors: Literal[False] = False,
    ) -> tuple[R, ...]: ...
    @overload
    def all(
        self,
        a: CallOf[R],
        b: CallOf[R],
        c: CallOf[R],
        d: CallOf[R],
        e: CallOf[R],
        /,
        *more: CallOf[R],
        return_errors: bool,
    ) -> tuple[R | ToolError, ...]: ...
    def all(self, *calls: CallOf[Any], return_errors: bool = False) -> tuple[Any, ...]:
        """Make calls side by side, and return their results in the order given.

            flight, room = call.all(call.of(book_flight, trip=trip), call.of(book_room, trip=trip))

        Every call is seen to its end. The first one's `ToolError` is then raised, or with `return_errors`, each stands
        in place of its result.
        """
        return self._make(calls, return_errors)
