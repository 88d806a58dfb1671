"""LiteLLM's proxy gives response ids of about 450 characters."""

import secrets

from workflow.common.text import MAX_RESPONSE_ID_CHARS
from workflow.testing import Reply, say


def test_a_long_response_id_is_stored_whole_and_finds_its_task(rig):
    long = secrets.token_urlsafe(MAX_RESPONSE_ID_CHARS)[
        :MAX_RESPONSE_ID_CHARS
    ]  # random, so that no index compresses it
    rig.server.script = [Reply(say("ok"), fields={"id": long})]
    engine = rig.engine()
    task = engine.run("clerk", "Hi")
    assert (task.answer, rig.column("SELECT response_id FROM workflow_audit_responses")) == ("ok", [long])
    assert engine.timeline(long).task.id == task.id
