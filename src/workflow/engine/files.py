"""Puts local files into a task's input."""

import base64
import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path

from workflow.core.errors import InputError
from workflow.core.steps import Json
from workflow.runtime.submission import Input

# The API's limit for one request.
MAX_FILE_BYTES = 50_000_000


def with_files(input: Input, files: Sequence[str | os.PathLike[str]]) -> Input:
    if not files:
        return input
    paths = [Path(files)] if isinstance(files, str) else [Path(file) for file in files]
    try:
        if sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
            raise InputError(f"The files are over {MAX_FILE_BYTES:,} bytes together. Upload them and pass file_id.")
        parts = [_part(path) for path in paths]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if isinstance(input, str):
        return [{"role": "user", "content": [{"type": "input_text", "text": input}, *parts]}]
    return [*input, {"role": "user", "content": parts}]


def _part(path: Path) -> Json:
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    if kind.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": path.name, "file_data": url}
