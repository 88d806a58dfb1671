"""A finished response, retold as a stream of events."""

import re
from collections.abc import Iterator

from workflow.responses.replies import parts
from workflow.testing.script import Json

# Short text still arrives in several deltas, and long text does not flood the client.
MAX_DELTAS = 4
TEXT_DELTA = "response.output_text.delta"


def unfinished(response: Json, status: str) -> Json:
    return {**response, "status": status, "output": [], "usage": None, "error": None, "incomplete_details": None}


def events_of(response: Json, *, by_word: bool = False) -> list[Json]:
    opening = unfinished(response, "queued" if response["background"] else "in_progress")
    events = [_event("created", response=opening)]
    if response["background"]:
        events.append(_event("queued", response=opening))
    events.append(_event("in_progress", response=unfinished(response, "in_progress")))
    for index, item in enumerate(response["output"] or ()):
        events.append(_event("output_item.added", output_index=index, item=_begun(item)))
        events.extend({**event, "output_index": index, "item_id": item["id"]} for event in _details(item, by_word))
        events.append(_event("output_item.done", output_index=index, item=item))
    if response["status"] in ("completed", "incomplete", "failed"):
        events.append(_event(response["status"], response=response))
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}


def _begun(item: Json) -> Json:
    match item["type"]:
        case "message":
            return {**item, "status": "in_progress", "content": []}
        case "function_call":
            return {**item, "status": "in_progress", "arguments": ""}
        case "reasoning":
            # Partial ciphertext, as the API may send: replaying this item is refused.
            return {**item, "summary": [], "encrypted_content": (item["encrypted_content"] or "")[:8]}
    return item


def _details(item: Json, by_word: bool) -> Iterator[Json]:
    match item["type"]:
        case "function_call" if isinstance(item.get("arguments"), str):
            yield from _text("function_call_arguments", "arguments", item["arguments"])
        case "message":
            for index, part in enumerate(parts(item)):
                kind, field = ("refusal", "refusal") if part.get("type") == "refusal" else ("output_text", "text")
                yield _event("content_part.added", content_index=index, part={**part, field: ""})
                extra: Json = {"logprobs": []} if field == "text" else {}
                yield from _text(kind, field, part.get(field) or "", by_word, content_index=index, **extra)
                yield _event("content_part.done", content_index=index, part=part)
        case "reasoning":
            for index, part in enumerate(item.get("summary") or ()):
                yield _event("reasoning_summary_part.added", summary_index=index, part={**part, "text": ""})
                yield from _text("reasoning_summary_text", "text", part["text"], summary_index=index)
                yield _event("reasoning_summary_part.done", summary_index=index, part=part)


def _text(name: str, field: str, text: str, by_word: bool = False, **place: object) -> Iterator[Json]:
    size = len(text) // MAX_DELTAS + 1
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    for delta in re.findall(r"\S+\s*|\s+", text) if by_word else pieces:
        yield _event(f"{name}.delta", delta=delta, **place)
    yield _event(f"{name}.done", **{field: text}, **place)
