"""A request's result, as it is kept between its job's end and its task's next step."""

from dataclasses import asdict

from workflow.common.codes import NoReplyCause
from workflow.common.text import dumps, loads
from workflow.responses.replies import ModelReply, NoReply


def packed(result: ModelReply | NoReply) -> str:
    if isinstance(result, NoReply):
        return dumps({"miss": asdict(result)})
    return dumps({"wire": result.to_store(), "request_id": result.request_id})


def unpacked(text: str) -> ModelReply | NoReply:
    kept = loads(text)
    if miss := kept.get("miss"):
        return NoReply(**miss | {"cause": NoReplyCause(miss["cause"])})
    return ModelReply(kept["wire"], kept["request_id"])
