"""docs/reference/python.md against the code."""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import workflow
from workflow import Agent, AsyncEngine, Engine, Operator, Task, tool
from workflow.common.defaults import DEFAULT_LEASE_SECONDS
from workflow.definition.tool import ToolOptions
from workflow.engine.host import EngineOptions
from workflow.engine.submitting import TaskOptions
from workflow.features.procedures.definition import ProcedureOptions
from workflow.loop import task
from workflow.store.query import AuditFilters, Filters

PAGE = (Path(__file__).parents[1] / "docs/reference/python.md").read_text(encoding="utf-8")
ENGINES = "`Engine` and `AsyncEngine`"

# Each row of the table of limits, and the constants behind its numbers, in order.
LIMITS = {
    "A task's id, a tenant, a `by`, an agent's name or version": "MAX_NAME_CHARS",
    "A time in a tool's or an agent's options": "MAX_SECONDS",
    "A schema": "MAX_PROPERTIES MAX_LEVELS MAX_ENUM_VALUES MAX_SCHEMA_CHARS",
    "A large enum": "MAX_LARGE_ENUM_CHARS LARGE_ENUM_VALUES",
    "A submission": "MAX_SUBMISSION_CHARS MAX_DEPTH",
    "A task's files": "MAX_FILE_BYTES",
    "A call's arguments": "MAX_ARGUMENT_BYTES MAX_ARGUMENT_DEPTH MAX_INTEGER_DIGITS",
    "A tool's result": "MAX_RESULT_CHARS MAX_DEPTH",
    "The code or message of a tool's error": "MAX_ERROR_CHARS",
    "The message of a denial": "MAX_DENIAL_CHARS",
    "Calls of a procedure's task": "MAX_CALLS",
    "A procedure's time between calls": "MAX_SECONDS_BETWEEN_CALLS",
    "Children of one task": "MAX_CHILDREN",
    "Levels of children": "MAX_CHILD_DEPTH",
    "A stored traceback": "_MAX_TRACE_CHARS",
    "A stored message from the API": "MAX_MESSAGE_CHARS",
    "A response's id": "MAX_RESPONSE_ID_CHARS",
    "Calls in one response": "MAX_CALLS_PER_RESPONSE",
    "Calls of one task at once": "MAX_RUNNING_CALLS",
    "A hook's time": "MIN_HOOK_SECONDS",
    "A validator's time": "_VALIDATOR_SECONDS",
    "A tool's service that is busy": "BUSY_PATIENCE_SECONDS",
    "A reconciler that cannot tell": "MAX_UNANSWERED_ASKS",
    "Stored calls that a key is tried on": "CALLS_TRIED",
    "Failures of one request": "MAX_REQUEST_FAILURES",
    "A provider that is down": "PROVIDER_OUTAGE_PATIENCE_SECONDS",
    "Nothing but HTTP 429": "THROTTLE_PATIENCE_SECONDS",
    "`Retry-After`": "MAX_RETRY_AFTER_SECONDS",
    "A database that is away": "DATABASE_OUTAGE_PATIENCE_SECONDS",
    "Tasks of one run that wait on timers": "MAX_PARKED",
    "A batch's line or cell": "MAX_ROW_CHARS",
    "A batch's JSON": "MAX_ROW_DEPTH",
    "Title rows above a header": "MAX_TITLE_ROWS",
    "An unpacked xlsx": "MAX_EXPANSION ALWAYS_ALLOWED_BYTES",
    "A number in an xlsx": "EXACT_DIGITS",
}


def section(title):
    return re.search(rf"(?ms)^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGE)[1]


def names(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def table(title):
    """The section's first table: the second cell of each row, by its first."""
    rows = re.search(r"(?m)^\|---.*\n((?:\|.*\n)+)", section(title))[1]
    return {cells[0]: cells[1] for row in rows.splitlines() if (cells := row.strip("| ").split(" | "))}


def defaults(title):
    return {name: default for first, default in table(title).items() for name in names(first)}


def literal(cell):
    return inspect.Parameter.empty if cell == "required" else ast.literal_eval(cell.strip("`"))


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {name for name in (*dir(kind), *fields) if not name.startswith("_")}


def as_written(name, function):
    """A signature without `self` or annotations."""

    def bare(parameter):
        default = ... if type(parameter.default) is object else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [bare(each) for each in list(inspect.signature(function).parameters.values())[1:]]
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def test_every_public_name_is_there():
    assert set(workflow.__all__) - names(PAGE) == set()


@pytest.mark.parametrize(
    ("title", "options"),
    [
        ("`tool`", [*ToolOptions.__annotations__]),
        ("`procedure`", [*ProcedureOptions.__annotations__]),
        (ENGINES, ["agents", "database", *EngineOptions.__annotations__]),
        ("Options of a task", [*TaskOptions.__annotations__]),
    ],
)
def test_the_options_are_exactly_those_of_the_code(title, options):
    assert sorted(defaults(title)) == sorted(options)


def test_the_defaults_are_those_of_the_code():
    assert {name: literal(cell) for name, cell in defaults("`Agent`").items()} == {
        name: parameter.default for name, parameter in inspect.signature(Agent).parameters.items()
    }
    assert literal(defaults(ENGINES)["lease"]) == DEFAULT_LEASE_SECONDS

    def ship(order_id: str) -> None:
        """Ship an order."""

    stated = {name: literal(cell) for name, cell in defaults("`tool`").items() if cell.startswith("`")}
    spelled_out, plain = vars(tool(ship, **stated | {"scope": "task"})), vars(tool(ship, scope="task"))
    assert {name for name in plain if spelled_out[name] != plain[name]} == {"_parameters", "identifier"}
    assert vars(spelled_out["identifier"]) | {"_parameters": None} == vars(plain["identifier"]) | {"_parameters": None}


def test_the_methods_and_their_signatures_are_those_of_the_code():
    methods = {name: getattr(kind, name) for kind in (AsyncEngine, Engine, Operator) for name in members(kind)}
    rows = "\n".join(re.findall(r"(?m)^\| (`\w+\(.*?) \|", section(ENGINES) + section("`Operator`")))

    assert set(re.findall(r"`(.+?)`", rows)) == {as_written(*each) for each in methods.items() if callable(each[1])}
    assert {name for name, member in methods.items() if not callable(member)} <= names(section(ENGINES))
    assert members(Operator) - members(AsyncEngine) == {"open", "each", "export"}
    assert {*Filters.__annotations__, *AuditFilters.__annotations__} <= names(section("`Operator`"))


@pytest.mark.parametrize(
    ("title", "kinds", "internal"),
    [
        ("`Caller`", [workflow.Caller], set()),
        ("`ToolContext`", [workflow.ToolContext], set()),
        (
            "`Task`",
            [Task, task.TaskError, task.TaskHold, task.CallRecord, task.ToolFailure, task.Usage],
            {"of", "state"},
        ),
        ("Batch results", [workflow.BatchSummary, workflow.BatchProgress], set()),
        ("Events", [workflow.TextDelta, workflow.Discarded, workflow.StepStored, workflow.Finished], set()),
    ],
)
def test_every_field_is_there(title, kinds, internal):
    assert {name for kind in kinds for name in members(kind)} - names(section(title)) == internal


def test_the_limits_are_those_of_the_code():
    source = Path(workflow.__file__).parents[1]
    modules = {path: path.read_text(encoding="utf-8") for path in (source / "workflow").rglob("*.py")}

    def constant(name):
        defines_it = re.compile(rf"(?m)^(\w+, )*{name}(, \w+)* = ")
        [home] = [path for path, text in modules.items() if defines_it.search(text) and "testing" not in path.parts]
        return getattr(import_module(".".join(home.relative_to(source).with_suffix("").parts)), name)

    stated = {
        what: [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", cell)]
        for what, cell in table("Limits").items()
    }
    [longest_name] = stated.pop("A tool's name")

    assert stated == {what: [constant(name) for name in names.split()] for what, names in LIMITS.items()}
    tool(lambda: None, name="a" * longest_name, effect="read")
    with pytest.raises(workflow.DefinitionError, match="a name is"):
        tool(lambda: None, name="a" * (longest_name + 1), effect="read")
