import json

from pydantic import BaseModel

from workflow.testing import say


class Verdict(BaseModel):
    is_refundable: bool


def test_the_answers_schema_is_stored_once_and_not_with_each_response(sqlite_rig):
    rig = sqlite_rig
    rig.server.script = lambda turn: say(Verdict(is_refundable=True))
    engine = rig.open(rig.agent(answer=Verdict))
    tasks = [engine.run("clerk", f"Order {number}") for number in range(3)]

    sent = rig.requests[-1]["text"]["format"]
    assert rig.server.generations[-1]["text"]["format"] == sent
    payloads = rig.column("SELECT payload FROM workflow_audit_steps WHERE kind = 'response'")
    stored = [json.loads(payload)["content"]["text"]["format"] for payload in payloads]
    assert stored == [{"type": "json_schema", "name": "Verdict", "strict": True}] * 3
    assert rig.everything_stored().count('"additionalProperties"') == 1
    assert engine.request_body(tasks[-1].id, 1)["text"]["format"] == sent
