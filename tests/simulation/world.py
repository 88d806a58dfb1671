"""The systems outside the log: seats, charges, rooms, mail and notices.

Each does whatever it is asked, however often, and keeps a record of it. `checks` judges that record.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

from workflow import ToolError

BUSY = "BUSY"
_RECEIPT = re.compile(r"receipt-\d+")


def receipts_in(value):
    return _RECEIPT.findall(str(value))


@dataclass(eq=False)
class Effect:
    """One request that an outside system carried out. Its times are ticks of the world."""

    tool: str
    tenant: str | None
    subject: str  # the trip, or the text of a mail or a notice
    cents: int | None
    operation_ids: set[str]  # more than one only if a restored log has found it again under another id
    task_id: str
    call_id: str
    attempt: int
    idempotency_key: str
    made_at: int
    state: str  # "done", or for a room "requested" and then "done" or "refused"
    ended_at: int | None = None  # when it was reversed or refused
    reverses: "Effect | None" = None
    reversed_by: "Effect | None" = None
    after_the_backup: bool = False  # whether a restore has taken it out of the log
    is_late: bool = False  # it landed after its attempt was cut off

    def __str__(self):
        return f"{self.tool}({self.subject}) {self.receipt}"

    @property
    def receipt(self):
        return f"receipt-{self.made_at}"

    @property
    def result(self):
        return {"receipt": self.receipt, "cents": self.cents, "subject": self.subject}

    @property
    def purpose(self):
        """Equal for effects that a customer would call the same."""
        return self.tool, self.tenant, self.subject

    @property
    def stands(self):
        return self.state == "done" and self.ended_at is None

    def stood_since(self, tick):
        """Whether it stood at some moment after `tick`."""
        return self.state == "done" and (self.ended_at is None or self.ended_at > tick)


class World:
    def __init__(self, clock, procedures):
        self.procedures = procedures  # their record, which is here so that they can reach it
        self.effects = []
        self.refusals = []  # the `retry_after` that each of the next requests is given
        self.outage = (0.0, 0)  # until when every request is given which `retry_after`
        self.has_refused = False
        self.asked_at = defaultdict(list)  # by tool
        self._clock = clock
        self.loses_next = None  # "request" or "reply", or "time": the request is held up, and lands at any later move
        self.on_their_way = []  # the requests that are held up, each as the arguments of `carry_out`
        self.is_prompt = {"book_room", "set_meal", "tell_finished"}  # these declare `settle`, and keep to it
        self.is_prompt |= {"rent_car", "return_car"}
        self.capped_attempts = set()  # the operation, task and call of each that was made by code with caps
        self._ticks = itertools.count(1)

    def tick(self):
        return next(self._ticks)

    def carry_out(self, ctx, tool, subject, cents=None, state="done", *, deduplicates=False):
        """Make an effect and return it. That of an undo reverses the one that `ctx.undoing` names, if that stands."""
        self.asked_at[tool].append(self._clock.now())
        self.require_service(self.refusals.pop() if self.refusals else None)
        lost, self.loses_next = self.loses_next, None
        if lost == "time" and tool not in self.is_prompt:
            self.on_their_way.append((ctx, tool, subject, cents, state, deduplicates))
        if lost == "service":
            raise ToolError("TRY_LATER", "The service turned the request away.", retryable=True)
        if lost in ("request", "time"):
            raise ConnectionError("The request was lost.")
        effect = self._land(ctx, tool, subject, cents, state, deduplicates)
        if lost == "reply":
            raise ConnectionError("The reply was lost.")
        return effect

    def require_service(self, retry_after=None):
        """Raises as a tool or a reconciler does whose service is busy."""
        if self._clock.now() < self.outage[0]:
            retry_after = self.outage[1]
        if retry_after is not None:
            self.has_refused = True
            raise ToolError(BUSY, "Come back later.", retry_after=retry_after)

    def is_on_its_way(self, operation_id):
        return any(request[0].operation_id == operation_id for request in self.on_their_way)

    def land_late(self, suits=lambda ctx, tool: True):
        """Carry out those of the requests that are held up which suit, and return their effects."""
        landing = [request for request in self.on_their_way if suits(*request[:2])]
        self.on_their_way = [request for request in self.on_their_way if not suits(*request[:2])]
        effects = [self._land(*request) for request in landing]
        for effect in effects:
            effect.is_late = True
        return effects

    def _land(self, ctx, tool, subject, cents, state, deduplicates):
        known = (each for each in self.effects if deduplicates and each.idempotency_key == ctx.idempotency_key)
        if effect := next(known, None):
            return effect
        ids = {ctx.operation_id}, ctx.task_id, ctx.call_id, ctx.attempt, ctx.idempotency_key
        effect = Effect(tool, ctx.tenant, subject, cents, *ids, made_at=self.tick(), state=state)
        target = ctx.undoing and self.latest(ctx.undoing.operation_id)
        if tool == "return_car":
            target = self.standing(("rent_car", ctx.tenant, subject))
        if target and target.stands:
            effect.reverses, target.reversed_by, target.ended_at = target, effect, effect.made_at
        self.effects.append(effect)
        return effect

    def answer_request(self, effect, *, confirm):
        if effect.state == "requested":
            effect.state, effect.ended_at = ("done", None) if confirm else ("refused", self.tick())

    def latest(self, operation_id):
        return next((each for each in reversed(self.effects) if operation_id in each.operation_ids), None)

    def standing(self, purpose):
        return next((each for each in self.effects if each.purpose == purpose and each.stands), None)

    def by_receipt(self, receipt):
        return next(each for each in self.effects if each.receipt == receipt)

    def look_up(self, operation_id, purpose):
        """What an honest reconciler or operator finds for an operation, or None."""
        if (effect := self.latest(operation_id)) and effect.ended_at is None:
            return effect
        for effect in self.effects:
            # An earlier undo with this purpose says nothing of whether the present effect has been reversed.
            if effect.after_the_backup and effect.purpose == purpose and not (effect.ended_at or effect.reverses):
                effect.operation_ids.add(operation_id)
                return effect
        return None
