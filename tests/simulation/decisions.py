"""Takes an operator's decisions. Each is first tried as a dry run, which has to agree and to change nothing."""

import json
from collections import Counter
from functools import partial

from tests.simulation.plans import subject_of
from workflow import DecisionRefused, InputError, NotFound, ToolError

# Longer than any tool's `timeout` plus `settle`.
_SETTLED_SECONDS = 120
_REMOVALS = ("would_erase", "erased", "would_prune", "pruned")


def decide(sim, verb, *ids, cli=False, **options):
    """Returns "done", or "refused" and the reason. `verb` is both an `Operator` method and a command."""
    attempt = partial(_by_command if cli else _in_python, sim, verb, ids, options)
    before = _contents(sim)
    predicted, predicted_refusal = attempt(dry_run=True)
    if _contents(sim) != before:
        sim.fail("dry_run", f"{verb} changed the log", f"{verb} {ids} {options}")
    outcome, refusal = attempt(dry_run=False)
    if bool(predicted_refusal) != bool(refusal):
        kind = f"{verb} {'passed, and was then refused' if refusal else 'was refused, and then passed'}"
        sim.fail("dry_run", kind, refusal or predicted_refusal)
    elif predicted != outcome and not refusal:
        sim.fail("dry_run", f"{verb} chose other tasks", f"It listed {predicted}, and then did {outcome}.")
    return f"refused: {refusal}" if refusal else "done"


def _contents(sim):
    return [Counter(tuple(row.values()) for row in sim.view(name)) for name in ("tasks", "decisions", "operations")]


def _in_python(sim, verb, ids, options, *, dry_run):
    """The tasks that it acted on, where it lists them, and the refusal if there was one."""
    try:
        outcome = getattr(sim.operator, verb)(*ids, **options, dry_run=dry_run)
    except (DecisionRefused, InputError, NotFound) as error:
        return None, str(error)
    if not isinstance(outcome, list):
        return None, None
    # A dry run of `erase` lists the named tasks that would make the real one raise.
    refusal = next((each.reason for each in outcome if ids and each.outcome == "refused"), None)
    return sorted({each.task_id for each in outcome if each.outcome in _REMOVALS}), refusal


def _by_command(sim, verb, ids, options, *, dry_run):
    words = [verb, *ids, "--json"]
    for name, value in (options | {"dry_run": dry_run}).items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, value if isinstance(value, str) else json.dumps(value)]
    result = sim.log.workflow(*words)
    listed = None if ids else sorted(json.loads(line)["id"] for line in result.stdout.splitlines())
    return listed, f"exit {result.exit_code}: {result.stderr.strip()}" if result.exit_code else None


def note_approval(sim, id, cents=None):
    """Returns a function that records the approval of the call that the task now waits on."""
    hold = sim.operator.get(id).blocked if id in sim.tasks else None
    if hold and hold.reason == "repeat":
        seen = sum(sim.world.latest(each) is not None for each in hold.earlier)
        return partial(sim.repeat_approvals.update, {(id, hold.call_id): seen})
    if not (hold and hold.tool == "charge"):
        return lambda: None
    return partial(sim.approvals.update, {(id, hold.call_id): cents or hold.arguments["cents"]})


def look_outside(sim, id, operation_id):
    """The effect that an operator finds for one of the task's operations, or None."""
    task = sim.operator.get(id)
    call = next((call for call in task.calls if call.operation_id == operation_id), None)
    return sim.world.look_up(operation_id, call and (call.tool, task.tenant, subject_of(call.arguments or {})))


def wait_for_the_truth(sim, operation_id):
    """A true verdict waits until nothing of the operation is on its way."""
    sim.clock.advance(_SETTLED_SECONDS)
    sim.world.land_late(lambda ctx, _: ctx.operation_id == operation_id)


def resolve_truthfully(sim, id, operation_id, attempt, *, try_again):
    wait_for_the_truth(sim, operation_id)
    effect = look_outside(sim, id, operation_id)
    if effect and effect.state == "requested":
        return send_webhook(sim, effect, confirm=True)
    verdict = {"applied": effect.result} if effect else {"not_applied" if try_again else "failed": True}
    return decide(sim, "resolve", operation_id, attempt=attempt, **verdict)


def send_webhook(sim, request, *, confirm, cli=False):
    """The hotel answers a request for a room, or sends the answer that it gave before once more."""
    is_first = request.state == "requested"
    sim.world.answer_request(request, confirm=confirm)
    if request.state == "done":
        answer = {"result": request.result}
    else:
        answer = {"error": "NO_ROOM", "message": "Full."} if cli else {"error": ToolError("NO_ROOM", "Full.")}
    outcome = decide(sim, "deliver", min(request.operation_ids), attempt=request.attempt, cli=cli, **answer)
    if is_first and outcome != "done" and sim.log_is_whole:
        sim.fail("dead_end", "a true webhook was refused", outcome)
    return outcome
