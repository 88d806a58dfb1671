"""A log with a desk on it, and tools whose effects are counted outside the log."""

from contextlib import ExitStack

from tests.support.rig import turns
from tests.ui.serving import anything, serving
from workflow import tool
from workflow.testing import call, refuse


class Office:
    def __init__(self, rig):
        self.rig, self.paid, self.returned, self.drops = rig, [], [], []
        self._open = ExitStack()

        @tool(key="order_id", approval=lambda ctx, order_id, cents: cents >= 100)
        def refund(order_id: str, cents: int) -> dict:
            drop = self.drops.pop(0) if self.drops else None
            if drop != "before":
                self.paid.append((order_id, cents))
            if drop:
                raise ConnectionError("reset")
            return {"refunded": cents}

        @tool(undoes=refund)
        def take_back(order_id: str) -> str:
            self.returned.append(order_id)
            return "returned"

        self.tools = [refund, take_back]
        self.engine = rig.engine(*self.tools)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.close()

    def desk(self, **options):
        return self._open.enter_context(serving(self.rig.url, **{"may": anything, "clock": self.rig.clock} | options))

    def run(self, id, *replies, **options):
        return self.engine.run("clerk", turns(*replies), id=id, **options)

    def awaiting(self, id, cents=500, **options):
        task = self.run(id, call("refund", order_id=f"order-{id}", cents=cents), **options)
        assert task.blocked.reason == "approval"
        return task

    def unknown(self, id, drop="after", **options):
        """A task whose refund was cut off, long enough ago for any verdict."""
        self.drops.append(drop)
        task = self.run(id, call("refund", order_id=f"order-{id}", cents=5), **options)
        self.rig.clock.advance(1000)
        assert task.blocked.reason == "outcome_unknown"
        return task

    def completed(self, id, **options):
        return self.run(id, call("refund", order_id=f"order-{id}", cents=5), **options)

    def failed(self, id, **options):
        return self.run(id, refuse("No."), **options)

    def lookalike(self, id):
        self.run("earlier", call("refund", order_id="A-7", cents=5))
        task = self.run(id, call("refund", order_id="a-7 ", cents=5))
        assert task.blocked.reason == "lookalike"
        return task

    def decisions(self):
        return self.rig.query("SELECT action, actor FROM workflow_audit_decisions ORDER BY at, action")
