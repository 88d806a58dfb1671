"""Request and response bodies as bytes."""

from pydantic_core import PydanticSerializationError, to_json

from workflow.common.text import Json, dumps


def encoded(value: object) -> bytes:
    """For a value that JSON can hold. It is several times faster than `dumps`, but spells some floats otherwise."""
    try:
        return to_json(value)
    except PydanticSerializationError:  # it has no form for a lone surrogate
        return dumps(value).encode()


class GrowingBody:
    """A task's requests, one after another. Each item of its history is encoded once, however often it is sent."""

    def __init__(self) -> None:
        self._items: list[Json] = []
        self._edits = 0
        self._through_items = memoryview(b"")  # the last body, up to the end of its last item

    def encode(self, body: Json, edits: int) -> bytes:
        """`edits` counts the times that an item has been changed in place."""
        items, known = body["input"], len(self._items)
        pieces: list[bytes | memoryview] = [self._through_items]
        if not known or edits != self._edits or items[:known] != self._items:
            pieces, known = [b'{"input":['], 0
        for place in range(known, len(items)):
            pieces += b"," if place else b"", encoded(items[place])
        rest = encoded({name: value for name, value in body.items() if name != "input"})[1:]
        tail = b"]}" if rest == b"}" else b"]," + rest
        content = b"".join([*pieces, tail])
        self._items, self._edits, self._through_items = items, edits, memoryview(content)[: -len(tail)]
        return content
