"""The app's procedures, which follow a plan, and the record of what they asked for and were given.

An error that no group catches fails the task. "refuse" is a call that fails once, "outage" is a fault of the function's
own that is mended after it has shown, and "end" is the function's own `EndTask`.
"""

import json
from contextlib import suppress

from tests.simulation.plans import UNDOS, Call, call_for, group_of, is_child
from tests.simulation.world import receipts_in
from workflow import Caller, EndTask, ToolContext, ToolError, procedure, tool

# Either of these makes the function read the rules before its last step, and the two together restore it.
CODE_CHANGES = frozenset({"change_function", "turn_function"})


def has_changed_function(release):
    return len(CODE_CHANGES & release) == 1


class Record:
    """What the functions of one story have done, over all their executions."""

    def __init__(self):
        self.calls = {}  # by the ids of the task and the call
        self.first_asked = {}  # by task and step
        self.first_runs = {}  # by label, the first task that had it, and when that began
        self.given = []  # each result: when, the call as it was first asked for, and the result
        self.compensated = set()  # each task, with the receipt of an effect that it took back after an error
        self.failed_once = set()  # the labels of steps

    def fails_now(self, label):
        is_first = label not in self.failed_once
        self.failed_once.add(label)
        return is_first


@tool(effect="read")
def refuse(ctx: ToolContext, text: str) -> None:
    """Fail, the first time."""
    if ctx.deps.procedures.fails_now(text):
        raise ToolError("REFUSED", text)


@tool(effect="read")
def read_rules(text: str) -> str:
    """Read the rules of travel."""
    return "Anything goes."


def build_procedure(name, tools, release, lifespan, **options):
    tools = {each.name: each for each in (*tools, refuse, read_rules)}

    @procedure(name=name, tools=tools.values(), lifespan=lifespan, **options)
    def follow(call: Caller, message: str) -> list[str]:
        """Follow a plan, and answer with the receipts."""
        asked = json.loads(message)
        with lifespan() as world:
            return _Execution(call, tools, world, asked["label"]).follow(asked["plan"], has_changed_function(release))

    return follow


class _Execution:
    def __init__(self, call, tools, world, label):
        self._call, self._tools, self._world, self._label = call, tools, world, label
        self._record, self._results = world.procedures, []
        self._record.first_runs.setdefault(label, (call.task_id, world.tick()))

    def follow(self, plan, reads_rules):
        for place, step in enumerate(plan, 1):
            label = f"{self._label}:{place}"
            if reads_rules and place == len(plan):
                self._take("read_rules", f"{label} rules")
            if kind := group_of(step):
                steps = {f"{label}.{number}": each for number, each in enumerate(step[kind], 1)}
                getattr(self, f"_{kind}")(steps)
            elif is_child(step) and plan[place : place + 1] == ["again"]:
                self._ask_twice(step, label)
            elif step != "again":
                self._take(step, label)
        return receipts_in(self._results)

    def _all(self, steps, return_errors=False):
        asked = self._note_asked(steps)
        calls = [self._call.of(self._tools[each.tool], **each.arguments) for each in asked]
        for each, result in zip(asked, self._call.all(*calls, return_errors=return_errors), strict=True):
            if not isinstance(result, ToolError):
                self._note_given(each, result)

    def _all_or_errors(self, steps):
        self._all(steps, return_errors=True)

    def _try(self, steps):
        for label, step in steps.items():
            with suppress(ToolError):
                self._take(step, label)

    def _compensate(self, steps):
        """After an error, take back what the group has made, and let the error out."""
        made = []
        try:
            for label, step in steps.items():
                made.append((label, step, self._take(step, label)))
        except ToolError:
            for label, step, result in reversed(made):
                name, _, trip = step.partition(" ")
                if name in UNDOS:
                    self._take(f"{UNDOS[name]} {trip}", f"{label} back")
                    self._record.compensated |= {(self._call.task_id, each) for each in receipts_in(result)}
            raise

    def _ask_twice(self, step, label):
        try:
            self._take(step, label)
        except ToolError as error:
            if error.code != "CHILD_FAILED":
                raise
            self._take(step, label)

    def _take(self, step, label):
        if step == "end":
            raise EndTask("GAVE_UP", label)
        if step == "outage":
            if self._record.fails_now(label):
                raise RuntimeError(label)
            return None
        (asked,) = self._note_asked({label: step})
        return self._note_given(asked, self._call(self._tools[asked.tool], **asked.arguments))

    def _note_asked(self, steps):
        """Each is noted under the start of the id that it gets if it is new. If not, a later note replaces it."""
        task_id, tenant, first = self._call.task_id, self._call.tenant, []
        for number, (label, step) in enumerate(steps.items(), len(self._call._state.calls) + 1):
            name, arguments = call_for(step, label, tenant)
            call = Call(f"call_{number}", self._label, name, tenant, arguments, self._world.tick())
            self._record.calls[task_id, call.id] = call
            first.append(self._record.first_asked.setdefault((task_id, label, str(step)), call))
        return first

    def _note_given(self, call, result):
        self._record.given.append((self._world.tick(), call, result))
        self._results.append(result)
        return result
