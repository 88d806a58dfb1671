"""A results file hides what today's agent takes for sensitive, even in rows that ran before it did."""

import pytest

from workflow import tool
from workflow.testing import call, say

CARD, SSN = "4111-1111-1111-1111", "123-45-6789"


def charge(order_id: str, card: str) -> str:
    """Charge a card."""
    return f"Charged {card}."


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_mask_that_was_added_later_holds_in_every_field(sqlite_rig, tmp_path, suffix):
    rig, output = sqlite_rig, tmp_path / f"out{suffix}"
    rig.server.script = lambda turn: say(turn.input) if turn.outputs else call("charge", order_id="A7", card=CARD)
    rows = [{"id": "1", "input": f"Charge {CARD} for {SSN}.", "note": f"{SSN} of Ann"}]
    with rig.engine(tool(key="order_id")(charge)) as engine:
        engine.batch("clerk", rows)

    agent = rig.agent(tool(key="order_id", sensitive="card")(charge), mask=[r"\d{3}-\d\d-\d{4}"])
    rig.open(agent).batch("clerk", rows, output=output)
    text = output.read_text()
    assert [value for value in (CARD, SSN, "A7", "of Ann") if value in text] == ["A7", "of Ann"]
