"""What a refusal is about. Servers share no codes, so this reads their words, and only to skip hopeless repairs."""

import re
from collections.abc import Container
from enum import Enum, auto

from workflow.responses.replies import NoReply

_FILTERED = re.compile(r"filter|policy|flagged|moderation|invalid_prompt|safety")
_INCLUDE = re.compile(r"reasoning\.encrypted_content|encrypted content is not supported|['\"`]include\b")
_ITEM = re.compile(r"encrypt|decrypt|signature|container|duplicate|\bitem\b|no tool (output|call) found")
SIZE_WORDS = re.compile(
    r"context.(length|window|size)|too.(long|large|big)|too many tokens|max(imum)?.length|token limit|number of tokens"
)
_QUOTED_NAME = re.compile(r"['\"`]([a-z_]+)['\"`.\[]")
# The fields that carry the history.
_STORED = ("input", "messages", "previous_response_id", "conversation")
_ABOUT_THE_BODY = (400, 413, 422)


class Complaint(Enum):
    INCLUDE = auto()
    ITEM = auto()
    SIZE = auto()
    FILTERED = auto()  # only a person can judge it
    UNCLEAR = auto()
    OTHER = auto()  # nothing that was stored


def complaint_of(miss: NoReply, fields: Container[str]) -> Complaint:
    """`fields` has the names in the part of the body that is the same on every turn."""
    words = f"{miss.api_code} {miss.message}".lower()
    param = re.split(r"[.\[]", miss.param or "")[0]
    if miss.http_status not in (None, 403, 404, 429, *_ABOUT_THE_BODY) or not miss.from_server:
        return Complaint.OTHER
    if param == "include" or _INCLUDE.search(words):
        return Complaint.INCLUDE
    if param in fields:
        return Complaint.OTHER
    if miss.http_status == 413 or SIZE_WORDS.search(words):
        return Complaint.SIZE
    if _FILTERED.search(words):
        return Complaint.FILTERED
    if _ITEM.search(words):
        return Complaint.ITEM
    names_a_field = param not in _STORED and (param or any(name in fields for name in _QUOTED_NAME.findall(words)))
    return Complaint.UNCLEAR if miss.http_status in _ABOUT_THE_BODY and not names_a_field else Complaint.OTHER
