"""The rules for an undo that is declared with `from_result`. Nothing here does I/O.

Such an undo names what it reverses by values of that effect's result, such as a booking's id. A result and a call of
the undo match if they have the same `Reference`, and the effect was begun first, since an id may be given out again.

Either may reach the log first. An undo's id follows from its reference alone, so all calls of it are one operation,
whether or not they have found the effect. A replay first looks for an undo that matches it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from workflow.common.clock import Moment
from workflow.common.codes import BlockReason, Decision
from workflow.common.text import dumps, loads
from workflow.features.inherited.operations import was_made_before
from workflow.features.undo.rules import obstacle_to_undo
from workflow.ledger.envelope import why_unavailable
from workflow.ledger.identity import fingerprint, generation_id, likeness
from workflow.ledger.operation import FAILED, SUCCEEDED
from workflow.log.steps import Noted
from workflow.loop import outcomes
from workflow.loop.actions import (
    Action,
    Attempt,
    Block,
    CallAction,
    FeatureAction,
    Look,
    Observed,
    Program,
    Question,
    Replay,
    ResultUndo,
    RunCode,
    SendRequest,
    Write,
)
from workflow.loop.state import Call, Consent, State
from workflow.runtime.planning import Binding, Planning

# The field that stands for a whole result, such as a bare id.
WHOLE_RESULT = "."

_UNDONE_MEANWHILE = "The effects of these calls {state} since they were made, so do not count on them: {calls}."


class Reference(NamedTuple):
    """Salted hashes of the values that name an effect within its tenant. They are stored, so they must not change."""

    exact: str
    likeness: int  # the same for each spelling

    def undo_id(self, generation: int = 0) -> str:
        """The id of its undo, after so many earlier effects with the same reference have been undone."""
        return generation_id(f"op_{fingerprint(['undo of', self.exact], 32)}", generation)


class Unexplained(NamedTuple):
    """The first and the last of the undos that match no effect, and that may have been meant for a certain one."""

    first: str
    last: str


class Matches(NamedTuple):
    """What the log has under one reference."""

    effects: Mapping[str, str | None]  # the successes, newest first, each with its undo unless that has failed
    latest_undo: str | None  # that has not failed
    next_undo: str
    unreadable: Unexplained | None = None  # the undos whose own reference cannot be known, and may be this one


@dataclass(frozen=True, slots=True)
class MatchesOf(Question):
    """The `Matches` of a call of the undo."""

    pair: ResultUndo
    tenant: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Matched(Question):
    """The key under which `MatchUndos` leaves its finding: an `Unexplained`, or None. It is never asked."""

    call_id: str
    effect_id: str | None


@dataclass(frozen=True, slots=True)
class MatchUndos(FeatureAction):
    """Hash the pair's new operations, and mark each effect that an undo turns out to match."""

    pair: ResultUndo
    finding: Matched

    def describe(self) -> str:
        return f"match the calls of {self.pair.undo} with the results of {self.pair.tool}, and go on"


@dataclass(frozen=True, slots=True)
class TakeAsUndone(FeatureAction):
    """Mark an effect as undone, on a person's word."""

    effect_id: str
    undo_id: str

    def describe(self) -> str:
        return f"take operation {self.effect_id} as undone, and go on"


@dataclass(frozen=True, slots=True)
class FillFromResult(FeatureAction):
    """Complete the arguments of the engine's own call of an undo."""

    call: Call

    def describe(self) -> str:
        return f"call {self.call.tool} with values from the result of operation {self.call.step.undoes}"


def field_of(result: Any, field: str) -> Any:
    """The value of a field such as "id", "booking.id" or "seats.0.id". None if the result has none."""
    if field == WHOLE_RESULT:
        return None if why_unavailable(result) else result
    if isinstance(result, dict) and field in result:
        return result[field]
    for name in field.split("."):
        members = {str(place): each for place, each in enumerate(result)} if isinstance(result, list) else result
        result = members.get(name) if isinstance(members, dict) else None
    return result


def as_text(value: Any) -> Any:
    """A JSON value with its numbers as text, since one system's 7 is another's "7"."""
    if isinstance(value, list):
        return [as_text(each) for each in value]
    if isinstance(value, dict):
        return {name: as_text(each) for name, each in value.items()}
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return str(int(value)) if value == int(value) else repr(value)


def forms_of(value: Any) -> list[Any]:
    """The value, and those that are the same reference in another JSON type."""
    forms = [value, as_text(value)]
    with suppress(ValueError):
        if isinstance(value, str) and as_text(number := loads(value)) == value:
            forms.append(number)
    return forms


def reference_in_result(pair: ResultUndo, result: str | None, tenant: str | None, salt: str) -> Reference | None:
    """None if the result is erased, or lacks a field."""
    parsed = loads(result or "null")
    return _reference(pair, [field_of(parsed, field) for _, field in pair.fields], tenant, salt)


def reference_in_call(pair: ResultUndo, arguments: str | None, tenant: str | None, salt: str) -> Reference | None:
    """None if the call is erased, or lacks a parameter."""
    parsed = loads(arguments or "null")
    given = parsed if isinstance(parsed, dict) else {}
    return _reference(pair, [given.get(parameter) for parameter, _ in pair.fields], tenant, salt)


def _reference(pair: ResultUndo, values: Sequence[Any], tenant: str | None, salt: str) -> Reference | None:
    if any(value is None for value in values):
        return None
    within, texts = dumps([salt, tenant, hashed_fields(pair)]), as_text(list(values))
    return Reference(fingerprint([within, texts], 32), likeness(pair.tool, within, texts, None).plain or 0)


def hashed_fields(pair: ResultUndo) -> str:
    """Says what a reference was taken from, so that it is taken anew once other fields are declared."""
    return fingerprint([pair.tool, [field for _, field in pair.fields]], 8)


def bind_by_result(planning: Planning, binding: Binding) -> Binding | Question | None:
    """A binder. It gives a call of the undo the operation for its reference, and the effect to undo if one matches."""
    call, pair = planning.plan.call, planning.tool.result_undo
    if not (pair and planning.tool.undoes) or was_made_before(planning.state, binding.operation_id):
        return None
    if (question := MatchesOf(pair, planning.state.tenant, call.arguments)) not in planning.answers:
        return question
    names = ", ".join(parameter for parameter, _ in pair.fields)
    matches: Matches | None = planning.answers[question]
    if matches is None:
        raise ValueError(f"{names} must not be null: it says what to undo")
    if call.step.undoes and call.step.undoes not in matches.effects:
        raise ValueError(f"{names} must be as in the result of operation {call.step.undoes}")
    standing = (id for id, undo in matches.effects.items() if undo is None)
    if (target := call.step.undoes or next(standing, None) or next(iter(matches.effects), None)) is None:
        return binding._replace(operation_id=matches.latest_undo or matches.next_undo)
    return binding._replace(operation_id=matches.effects[target] or matches.next_undo, stored={"undoes": target})


def match_first(state: State, call: Call, now: Moment, observed: Observed) -> CallAction | None:
    """A call rule, which readies a call of the undo to be bound, and a denied lookalike to be told the truth."""
    if (tool := observed.tool_for(call)) is None or (pair := tool.result_undo) is None or call.attempt:
        return None
    if not (tool.is_undo or call.same_as):
        return None
    target_id = call.step.undoes if tool.is_undo else call.same_as
    if (finding := Matched(call.call_id, target_id)) not in observed.answers:
        return MatchUndos(pair, finding)
    if not (tool.is_undo and target_id) or call.edit or call.consent is Consent.DENIED:
        return None
    # The engine's call is made before there need be a result.
    if target_id not in observed.operations:
        return Look(target_id)
    target = observed.operations[target_id]
    obstacle = None if target and target.undo_id else obstacle_to_undo(state, call, target, now, observed)
    return obstacle or FillFromResult(call)


def end_undeclared(state: State, attempt: Attempt, now: Moment, observed: Observed) -> CallAction | None:
    """A call rule, for a call whose attempt failed before its tool was declared as this undo.

    That attempt binds it to an operation which no new call would share, so to try it again could undo twice.
    """
    call, pair, operation = attempt.call, attempt.tool.result_undo, attempt.operation
    if not (pair and attempt.tool.is_undo and call.attempt and operation and operation.status is FAILED):
        return None
    if call.plan and call.plan.undoes:  # the mark on its target keeps two undos apart
        return None
    if (question := MatchesOf(pair, state.tenant, call.arguments)) not in observed.answers:
        return question
    matches: Matches | None = observed.answers[question]
    return None if matches and matches.next_undo == operation.id else outcomes.did_nothing(state, call)


def ask_if_undone_before(state: State, attempt: Attempt, now: Moment, observed: Observed) -> CallAction | None:
    """A call rule, which holds an undo that an earlier call may have done, as one that was erased with no hash."""
    call, pair = attempt.call, attempt.tool.result_undo
    if not (pair and attempt.tool.is_undo) or call.attempt:
        return None
    if (question := MatchesOf(pair, state.tenant, call.arguments)) not in observed.answers:
        return question
    matches: Matches | None = observed.answers[question]
    if not (matches and (others := matches.unreadable)):
        return None
    if (ruling := call.repeat_rulings.get(others.last)) is Decision.APPROVE:
        return None
    if others.last not in observed.operations:
        return Look(others.last)
    if ruling is Decision.DENY:
        target = call.plan and call.plan.undoes
        return TakeAsUndone(target, others.first) if target else outcomes.denial(state, call, None)
    message = (
        f"{call.tool} was run under an earlier declaration, last as operation {others.last}, and the log "
        "cannot tell for what. Look in the other system. Approve to run this call. Deny if that has been done."
    )
    return Block(BlockReason.REPEAT, message, call, observed.operations[others.last])


def match_before_replay(state: State, replay: Replay, now: Moment, observed: Observed) -> CallAction | None:
    """A call rule, which holds a replay until no undo in the log may have been meant for its operation."""
    call, effect, pair = replay.call, replay.operation, replay.tool.result_undo
    undo = observed.operations.get(effect.undo_id or "")
    if pair is None or replay.tool.is_undo or (undo and undo.status is not FAILED):
        return None
    if (finding := Matched(call.call_id, effect.id)) not in observed.answers:
        return MatchUndos(pair, finding)
    unexplained: Unexplained | None = observed.answers[finding]
    if unexplained is None or (ruling := call.repeat_rulings.get(unexplained.last)) is Decision.DENY:
        return None
    if ruling is Decision.APPROVE:
        # The first, so that the others are left for effects that were made after it.
        return TakeAsUndone(effect.id, unexplained.first)
    if unexplained.last not in observed.operations:
        return Look(unexplained.last)
    message = (
        f"{call.tool} has been run with this key: operation {effect.id}. {pair.undo} has been run since, last as "
        f"operation {unexplained.last}, and the log cannot tell whether that undid it. Look in the other system. "
        "Approve if it was undone, to run it anew. Deny if it stands."
    )
    return Block(BlockReason.REPEAT, message, call, observed.operations[unexplained.last])


def matching_late_results(program: Program) -> Program:
    """The program, for a task whose own effect may have been undone before the task learnt that it had happened.

    Its model is told so along with the result.
    """

    def next_action(state: State, now: Moment, observed: Observed) -> Action | None:
        action = program(state, now, observed)
        if not (state.settled_late and isinstance(action, SendRequest | RunCode | Write)):
            return action
        named = {"have been undone": list[str](), "may have been undone": list[str]()}
        for call in state.settled_late:
            if not (
                (tool := observed.tool_for(call)) and (tool.has_undo or tool.result_undo) and (id := call.operation_id)
            ):
                continue
            if tool.result_undo and (finding := Matched(call.call_id, id)) not in observed.answers:
                return MatchUndos(tool.result_undo, finding)
            if id not in observed.operations:
                return Look(id)
            effect = observed.operations[id]
            undo = observed.operations.get(effect.undo_id or "") if effect else None
            if (undo and undo.status is not FAILED) or observed.answers.get(Matched(call.call_id, id)):
                how = "have been undone" if undo and undo.status is SUCCEEDED else "may have been undone"
                named[how].append(f"{call.tool} ({call.step.wire_id or call.call_id})")
        notes = [_UNDONE_MEANWHILE.format(state=how, calls=", ".join(calls)) for how, calls in named.items() if calls]
        news = [Noted(note=note) for note in notes if note not in state.notes]
        return Write(news) if news and isinstance(action, SendRequest) else action

    return next_action
