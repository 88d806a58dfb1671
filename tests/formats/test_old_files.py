"""Format version 2 showed files whole. An upgrade describes them, and leaves the log and its seals sound."""

import pytest

from tests.database.test_migrations import downgrade
from tests.features.masking.test_files import PDF, described, encoded
from tests.features.masking.test_masking import everything_shown
from tests.support.rig import turns
from workflow import File, Pending, tool
from workflow.testing import call


@tool(key="order", effect="transactional", sensitive="card")
def scan(order: str) -> dict:
    """Scan an order's papers."""
    return {"card": "4242-4242", "paper": File(PDF)}


@tool(key="order")
def sign(order: str) -> Pending:
    """Wait for a signature."""
    return Pending(timeout=10**6)


@pytest.mark.slow
def test_the_files_of_stored_steps_events_and_operations_are_described(rig, monkeypatch, tmp_path):
    with monkeypatch.context() as as_before:
        as_before.setattr("workflow.features.masking.masker.with_files_described", lambda text: text)
        with rig.engine(scan, sign) as engine:
            engine.submit("clerk", turns(call("scan", order="1"), call("sign", order="1")), id="t")
            engine.resume()
            engine.submit("clerk", [{"role": "user", "content": [{"type": "input_file", "file_data": encoded(PDF)}]}])
            engine.deliver(engine.get("t").calls[1].operation_id, result=File(PDF))
            engine.wait("t")
            rig.query("UPDATE workflow_operations SET context_read = NULL")  # version 2 had no such column
            engine.seal(tmp_path / "seal")
    assert rig.output("export", "operations").count(encoded(PDF)) == 2
    downgrade(rig.url, "0003")

    rig.output("db", "upgrade")
    shown = everything_shown(rig)
    assert [command for command, text in shown.items() if encoded(PDF) in text or "4242-4242" in text] == []
    assert shown["export", "operations"].count(described("application/pdf", PDF)) == 2
    rig.output("verify", "--seal", tmp_path / "seal")
