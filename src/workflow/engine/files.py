"""Puts local files into a task's input."""

import base64
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from workflow.common.errors import InputError
from workflow.common.text import Json
from workflow.ledger.attachments import media_type
from workflow.store.new_tasks import Input

# The API's limit for one request.
MAX_FILE_BYTES = 50_000_000
# The API sees other pictures, such as SVG, only as files.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def with_files(input: Input, files: Sequence[str | os.PathLike[str]]) -> Input:
    paths = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(paths, Iterable) or not isinstance(input, str | list | tuple):
        raise InputError("Give the input as text or a list of items, and the files as a list of paths.")
    parts, room = [], MAX_FILE_BYTES
    for path in paths:
        content = _read(path, room)
        room -= len(content)
        parts.append(_part(Path(path), content))
    if isinstance(input, str):
        return [{"role": "user", "content": [{"type": "input_text", "text": input}, *parts]}]
    return [*input, {"role": "user", "content": parts}]


def _read(path: str | os.PathLike[str], room: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(room + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (TypeError, ValueError):
        raise InputError("One of the files is not a path. Give each as a str or a Path.") from None
    if len(content) > room:
        raise InputError(f"The files are over {MAX_FILE_BYTES:,} bytes together. Upload them and pass file_id.")
    if not content:
        raise InputError(f"The file {path} is empty. Leave it out.")
    return content


def _part(path: Path, content: bytes) -> Json:
    kind = media_type(path)
    url = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    if kind in _IMAGES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": path.name, "file_data": url}
