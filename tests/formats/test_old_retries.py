"""Format version 1 had no repair steps: a retry changed the request according to the last error's code."""

import json

from workflow.testing import Fault, call, reasoning, say


def as_version_1_wrote_it(chat, api_code):
    """Gives the refused request, and the one after the retry."""
    # Naming a field keeps today's repairs away, so the log is what version 1 left.
    chat.run([[reasoning(), call("refund", order="1")], Fault.http(400, api_code, param="model")])
    chat.engine.retry("t")
    chat.rig.query(
        "INSERT INTO workflow_steps (task_id, seq, kind, at, actor, version, name) "
        "SELECT task_id, seq + 1, kind, at, actor, version, name FROM workflow_steps WHERE kind = 'decision'"
    )
    chat.rig.query("UPDATE workflow_tasks SET last_seq = last_seq + 1")
    chat.server.script = [say("done")]
    assert chat.engine.wait("t").answer == "done"
    assert chat.engine.request_body("t", 2) == chat.server.requests[2]
    return chat.server.requests[1:]


def test_an_old_retry_after_an_overflow_still_means_truncation(chat):
    refused, retried = as_version_1_wrote_it(chat, "context_length_exceeded")
    assert retried == refused | {"truncation": "auto"}


def test_an_old_retry_after_bad_ciphertext_still_means_no_reasoning_and_no_ids(chat):
    refused, retried = as_version_1_wrote_it(chat, "invalid_encrypted_content")
    question, _, asked, output = json.loads(json.dumps(refused["input"]))
    del asked["id"]
    assert retried == refused | {"input": [question, asked, output]}
