"""A tool's signature, as a schema for the model and a parser for what the model sends."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from types import FrameType, MethodType, SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from workflow.common.errors import DefinitionError
from workflow.common.text import dumps
from workflow.definition.context import ToolContext
from workflow.definition.key_signature import shapes_of, validators_in
from workflow.definition.options import secret_fields, signature_of
from workflow.definition.reading import conform, decode, explain
from workflow.definition.schema import TYPE_ERRORS, Schema, nullable
from workflow.ledger.identity import model_defaults
from workflow.ledger.waits import Pending, Sleep
from workflow.loop.task import Task

T = TypeVar("T")

# Stands for `self` while a class is being defined, so that a method is checked as it will be called.
NO_INSTANCE = object()
# More than a model writes in one response.
MAX_ARGUMENT_BYTES = 1_048_576

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments):[ \t]*\n((?:[ \t]+.*\n?|\n)*)", re.MULTILINE)
_ARGS_ENTRY = re.compile(r"(\w+)\s*(?:\(.*?\))?:\s*(.*)")


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description without its Google-style Args section, and that section by parameter."""
    section = _ARGS_SECTION.search(docstring)
    if not section:
        return docstring.strip(), {}
    described: dict[str, str] = {}
    name = None
    for line in inspect.cleandoc("\n" + section[1]).splitlines():
        if entry := _ARGS_ENTRY.match(line):
            name = entry[1]
            described[name] = entry[2]
        elif name:
            described[name] = f"{described[name]} {line.strip()}".strip()
    return (docstring[: section.start()] + docstring[section.end() :]).strip(), described


def _namespaces(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The names that postponed annotations may use, with the locals of the functions around the definition."""
    function = innermost(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    module = getattr(function, "__globals__", {})
    local: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is module and function.__qualname__.startswith(frame.f_code.co_qualname + "."):
            local = dict(frame.f_locals) | local
        frame = frame.f_back
    return module, local


def as_written(annotation: Any) -> Any:
    """The text of an annotation that could not be evaluated. Any other, as it is."""
    return annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation


def _resolved(annotation: Any, namespaces: tuple[dict[str, Any], dict[str, Any]]) -> Any:
    holder, (module, local) = SimpleNamespace(__annotations__={"hint": annotation}), namespaces
    # These two are often imported for the type checker only.
    return get_type_hints(holder, {"ToolContext": ToolContext, "Task": Task} | module, local, include_extras=True)[
        "hint"
    ]


def _annotation(parameter: inspect.Parameter, namespaces: tuple[dict[str, Any], dict[str, Any]]) -> Any:
    if parameter.annotation is parameter.empty:
        if parameter.name == "ctx":
            return ToolContext
        raise DefinitionError(f"parameter {parameter.name!r} has no annotation. Add one: {parameter.name}: str.")
    try:
        return _resolved(parameter.annotation, namespaces)
    except Exception as error:
        # Nothing reads the argument of ToolContext[Deps] or Task[Answer], so it need not be imported.
        written = as_written(parameter.annotation)
        with suppress(Exception):
            generic = (
                _resolved(written.partition("[")[0], namespaces) if isinstance(written, str) else get_origin(written)
            )
            if generic in (ToolContext, Task):
                return generic
        raise DefinitionError(
            f"the annotation of {parameter.name!r} cannot be resolved ({error}). Define or import it before the tool."
        ) from None


def _returned(function: Any, namespaces: tuple[dict[str, Any], dict[str, Any]]) -> Any:
    """The resolved return annotation. Nothing but `wrap` reads it, so one that cannot be resolved is left out."""
    annotation = signature_of(function).return_annotation
    try:
        return _annotation(
            inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=annotation), namespaces
        )
    except DefinitionError:
        return inspect.Signature.empty


def _is_context(annotation: Any) -> bool:
    return any((get_origin(each) or each) is ToolContext for each in (annotation, *get_args(annotation)))


def _field(parameter: inspect.Parameter, annotation: Any) -> tuple[Any, Any]:
    if isinstance(parameter.default, FieldInfo):
        annotation = Annotated[annotation, parameter.default]
    elif parameter.default is not parameter.empty:
        return annotation, Field(parameter.default, validation_alias=parameter.name)
    return annotation, Field(validation_alias=parameter.name)


def check_size(arguments: str) -> None:
    if len(arguments) > MAX_ARGUMENT_BYTES or len(arguments.encode(errors="surrogatepass")) > MAX_ARGUMENT_BYTES:
        raise ValueError(f"the arguments are larger than {MAX_ARGUMENT_BYTES:,} bytes")


class Parameters:
    """A function's parameters: their schema for the model, and the parser of a call's arguments."""

    is_strict = True

    def __init__(self, function: Callable[..., Any], descriptions: dict[str, str]) -> None:
        self.takes_context = False
        self.task_parameter: str | None = None
        namespaces = _namespaces(function)
        fields: dict[str, Any] = {}
        self._function, self._annotations = function, dict[str, Any]()
        self._returned = _returned(function, namespaces)
        for position, parameter in enumerate(open_parameters(function)):
            name = parameter.name
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise DefinitionError(f"{parameter} has no schema. Name each parameter.")
            annotation = _annotation(parameter, namespaces)
            if _is_context(annotation):
                if position or parameter.kind is parameter.KEYWORD_ONLY:
                    raise DefinitionError(f"{name!r} takes the ToolContext. Make it the first, positional parameter.")
                self.takes_context = True
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                raise DefinitionError(f"parameter {name!r} is positional-only, but is passed by name. Remove the '/'.")
            elif (get_origin(annotation) or annotation) is Task and not self.task_parameter:
                self.task_parameter = name
            else:
                fields[name], self._annotations[name] = _field(parameter, annotation), annotation
        if self.task_parameter and fields:
            raise DefinitionError("a tool that takes the Task is not called by a model. Remove its other parameters.")
        self.names = self.always_given = tuple(fields)
        # The model's own fields are numbered, since Pydantic reserves names such as `json`, `copy` and `_x`.
        self.slots = {name: f"p{position}" for position, name in enumerate(fields)}
        numbered = {self.slots[name]: field for name, field in fields.items()}
        try:
            # Arbitrary types get past this point only to be refused by name in the schema.
            model = create_model("Arguments", __config__=ConfigDict(arbitrary_types_allowed=True), **numbered)
            model.model_rebuild(_types_namespace=namespaces[0] | namespaces[1])
        except TYPE_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise DefinitionError(f"Pydantic refuses the parameters ({cause}). Correct their annotations.") from None
        self.schema = Schema(model)
        self._model = model
        self._parts: dict[tuple[str, ...], type[BaseModel]] = {}
        self.optional = frozenset(self.names) - set(self.schema.root.get("required", ()))
        self.wire = self.schema.wire
        properties = self.wire["properties"]
        for name in self.names:
            if name not in properties:
                raise DefinitionError(f"parameter {name!r} is hidden from the schema. Pass it through ctx.deps.")
            if descriptions.get(name) and "description" not in properties[name]:
                node = properties[name]
                properties[name] = ({"anyOf": [node]} if "$ref" in node else node) | {"description": descriptions[name]}
            if name in self.optional:
                properties[name] = nullable(properties[name])

    def shapes(self) -> dict[str, str]:
        return shapes_of(self.schema.generate(by_alias=False), self.slots)

    def validators(self, names: tuple[str, ...]) -> list[object]:
        """The code of the user's validators on these parameters."""
        return list(validators_in(self._part(names).__pydantic_core_schema__)) if names else []

    def secret_fields(self) -> set[str]:
        return secret_fields(self.schema)

    def may_hold(self, fields: frozenset[str]) -> bool:
        """Whether an argument can hold one of these fields, or a secret."""
        unaliased = self.schema.generate(by_alias=False).get("$defs", {}).values()
        return any(
            node.get("writeOnly") or not fields.isdisjoint(node.get("properties", ()))
            for node in (*self.schema.reachable(self.schema.root), *unaliased)
        )

    def signature(self) -> inspect.Signature:
        return _outward_signature(open_parameters(self._function), self._annotations, self._returned)

    def parse_only(self, text: str, names: tuple[str, ...]) -> dict[str, Any]:
        """Some parameters of a stored call, whose others may no longer fit."""
        given, properties = decode(text), self.schema.root["properties"]
        present = {
            name: conform(self.schema, properties[name], given[name]) for name in names if given.get(name) is not None
        }
        values = self._part(names).model_validate_json(dumps(present))
        return {name: getattr(values, self.slots[name]) for name in names}

    def _part(self, names: tuple[str, ...]) -> type[BaseModel]:
        """A model of these parameters alone."""
        if names not in self._parts:
            declared = {self.slots[name]: self._model.model_fields[self.slots[name]] for name in names}
            fields: dict[str, Any] = {slot: (field.annotation, field) for slot, field in declared.items()}
            self._parts[names] = create_model("Arguments", **fields)
        return self._parts[names]

    def defaults(self) -> dict[str, Any]:
        by_slot = model_defaults(self._model)
        return {name: by_slot[slot] for name, slot in self.slots.items() if slot in by_slot}

    def parse(self, text: str) -> dict[str, Any]:
        """Validated values by parameter name. A ValueError's message is meant for the model."""
        check_size(text)
        # Some servers send no text at all for a tool that takes nothing.
        given = decode(text) if self.names or text.strip() else {}
        if not isinstance(given, dict):
            raise ValueError("the arguments must be a JSON object")
        given = {name: value for name, value in given.items() if value is not None or name not in self.optional}
        given = conform(self.schema, self.schema.root, given)
        try:
            values = self.schema.adapter.validate_json(dumps(given)).__dict__
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid":
                raise ValueError("a text is not valid Unicode, or a number is too large") from None
            raise ValueError(explain(error, hiding=given)) from None
        except Exception as error:
            # Users' validators run here. One that breaks on odd input must not take the task with it.
            raise ValueError(f"the arguments could not be checked ({type(error).__name__})") from error
        return {name: values[slot] for name, slot in self.slots.items()}


def _outward_signature(
    parameters: list[inspect.Parameter], annotations: Mapping[str, Any], returned: Any
) -> inspect.Signature:
    """The signature as a caller sees it. `annotations` are resolved, and name the parameters that a caller gives."""
    given = [each.replace(annotation=annotations[each.name]) for each in parameters if each.name in annotations]
    members = get_args(returned) if get_origin(returned) in (Union, UnionType) else (returned,)
    results = [member for member in members if member not in (Pending, Sleep)]
    if len(results) < len(members):  # a caller never gets those
        returned = reduce(or_, results) if results else inspect.Signature.empty
    return inspect.Signature(given, return_annotation=returned)


def innermost(function: Any) -> Any:
    """The function under every partial and every decorator."""
    while isinstance(function := inspect.unwrap(function, stop=_is_partial), partial):
        function = function.func
    return function


def open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that no partial has fixed.

    `inspect` alone gives a fixed keyword as a default, which a caller may override.
    """
    outermost = inspect.unwrap(function, stop=_is_partial)
    if not isinstance(outermost, partial):
        return list(signature_of(function).parameters.values())
    return [
        each for each in open_parameters(outermost.func)[len(outermost.args) :] if each.name not in outermost.keywords
    ]


def bound(function: T, instance: object) -> T:
    """A function from a class's body that takes `self`, as a method of `instance`. Anything else, as it is."""
    plain: Any = function.__func__ if isinstance(function, MethodType) and awaits_instance(function) else function
    if not inspect.isfunction(plain) or plain.__qualname__.rpartition(".")[0].endswith("<locals>"):
        return function
    is_method = "." in plain.__qualname__ and next(iter(signature_of(plain).parameters), None) == "self"
    return cast(T, MethodType(plain, instance)) if is_method else function


def awaits_instance(function: object) -> bool:
    """Whether it is a method that has yet to be bound to a real instance."""
    return isinstance(function, MethodType) and function.__self__ is NO_INSTANCE


def _is_partial(function: object) -> bool:
    return isinstance(function, partial)
