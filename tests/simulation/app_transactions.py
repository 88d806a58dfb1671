"""A task is submitted in a transaction of the app's own, which then commits or rolls back."""

from tests.simulation.drawing import IN_A_PROCESS, a_new_id, a_plan, a_tenant, a_thread, as_procedure, move, sometimes
from tests.simulation.plans import submission_of
from workflow import InputError


@move(
    2,
    starts_work=True,
    id=a_new_id,
    plan=a_plan,
    tenant=a_tenant,
    thread=a_thread,
    procedure=as_procedure,
    twice=sometimes(0.3),
    roll_back=sometimes(0.4),
    old=IN_A_PROCESS["old"],
)
def submit_in_transaction(
    sim, id, plan, tenant="acme", thread=None, procedure=False, twice=False, roll_back=False, old=False
):
    submission = submission_of(id, tenant, plan, thread, procedure=procedure)

    def action(process):
        with sim.app_connection() as connection:
            try:
                for _ in range(2 if twice else 1):
                    process.engine.submit(id=id, by=sim.person, connection=connection, **submission)
            except InputError as error:
                connection.commit()  # the app's own writes may go on
                return f"refused: {error}"
            connection.rollback() if roll_back else connection.commit()
        return "rolled back" if roll_back else "committed"

    steps_before = len(sim.view("steps"))
    outcome = sim.in_process(action, old=old)
    is_new = outcome == "committed" and id not in sim.tasks
    if is_new:
        sim.submissions[id], sim.submitted_at[id] = submission, sim.world.tick()
    sim.read_tasks()
    if is_new and id not in sim.tasks:
        sim.fail("transaction", "a committed task is missing", id)
    if not is_new and len(sim.view("steps")) != steps_before:
        sim.fail("transaction", "a submit left steps behind", f"{id}: {outcome}")
    return outcome
