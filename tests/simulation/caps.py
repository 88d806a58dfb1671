"""Tasks that charge more than the caps allow, and the checks that no cap is passed."""

from tests.simulation.app import MOST_CENTS, MOST_CHARGES
from tests.simulation.checks import check
from tests.simulation.drawing import IN_A_PROCESS, a_tenant, as_procedure, move, one_of
from tests.simulation.moves import run


@move(
    1.5,
    starts_work=True,
    id=lambda draw: f"t{len(draw.story) + 1}",
    trips=one_of("AB", "ABC", "CD", "DEA"),
    first_cents=one_of(50, 50, 500),
    tenant=a_tenant,
    procedure=as_procedure,
    **IN_A_PROCESS,
)
def run_charges(sim, id, trips, first_cents=50, **how):
    return run(sim, id, [f"charge {trip} {first_cents if trip == trips[0] else 50}" for trip in trips], **how)


def _is_capped(sim, effect):
    return any((id, effect.task_id, effect.call_id) in sim.world.capped_attempts for id in effect.operation_ids)


@check
def passed_cap(sim):
    """No charge by code that has the caps takes the charges that stand past one of them.

    Code without them may have charged while a request was on its way, so that is not held against one that lands late.
    """
    charges = [each for each in sim.world.effects if each.tool == "charge"]
    for place, effect in enumerate(charges):
        if not (effect.made_at > sim.move_began_at and _is_capped(sim, effect) and sim.log_is_whole):
            continue
        standing = [
            each
            for each in charges[: place + 1]
            if each.tenant == effect.tenant
            and each.stood_since(effect.made_at)
            and (_is_capped(sim, each) or not effect.is_late)
        ]
        if len(standing) > MOST_CHARGES or sum(each.cents for each in standing) > MOST_CENTS:
            yield "charge", f"{effect} made it {[each.cents for each in standing]}"
