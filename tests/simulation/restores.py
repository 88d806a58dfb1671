"""The moves of the group "restores": take a backup, and go back to it by each kind of recovery."""

import json
from dataclasses import dataclass

from tests.simulation.decisions import decide
from tests.simulation.drawing import NothingFits, move

# Where the lost effects are taken from, and how work goes on.
_RECOVERIES = (
    "from_log nothing_lost",
    "from_log carefully",
    "from_file carefully",
    "nowhere carefully",
    "move nothing_lost",
)


@dataclass(frozen=True)
class Backup:
    data: object
    taken_at: int
    release: frozenset


@move(6, "restores", needs=lambda sim: sim.backup is None)
def back_up(sim):
    sim.backup = Backup(sim.environment.logs.back_up(sim.log.url), sim.world.tick(), sim.current.release)
    return "taken"


def _a_recovery(draw):
    if draw.sim.backup is None or any(each["move"] == "back_up" for each in draw.story[-2:]):
        raise NothingFits
    return draw.choices(_RECOVERIES, [4, 2, 1, 1, 1])[0]


@move(2, "restores", recovery=_a_recovery)
def restore(sim, recovery):
    """Stop every process, restore the backup into a new log, and recover. A "move" takes its backup just before."""
    source, way_on = recovery.split()
    if source == "move":
        back_up(sim)
    if sim.backup is None:
        return "no backup"
    backup, damaged, release = sim.backup, sim.log.url, sim.current.release
    sim.backup = None  # it is no backup of the log that is about to be made
    sim.close()
    sim.open(sim.environment.logs.restore(backup.data), release)

    lost = [effect for effect in sim.world.effects if effect.made_at > backup.taken_at]
    for effect in lost:
        effect.after_the_backup = True
    if source in ("from_file", "nowhere"):
        sim.log_is_whole = False
    # Only a log that knows of every effect may be vouched for.
    options = {way_on if sim.log_is_whole else "carefully": True}
    if source == "from_log":
        options["from_log"] = damaged
    if source == "from_file" and (found := [effect for effect in lost if effect.state == "done"]):
        options["from_file"] = _write_found(sim, found)

    outcome = decide(sim, "recover", **options)
    if outcome != "done":
        sim.fail("dead_end", f"recover {source} was refused", outcome)
    if "change_seat_key" in release - backup.release:
        sim.current.accept_changed_keys()
    return outcome


def _write_found(sim, effects):
    path = sim.folder / "found.jsonl"
    rows = [
        {"operation_id": min(each.operation_ids), "tool": each.tool, "tenant": each.tenant, "result": each.result}
        for each in effects
    ]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
