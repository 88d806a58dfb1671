"""Puts a description in place of each file's or image's content, wherever the log is shown.

Nothing inside a file can be masked, so none is shown, whether or not its task has anything else to hide.
"""

import base64
import hashlib
import re

from workflow.common.text import MASK

# The fields in which the API takes a file, in JSON at any depth of quoting.
_DATA_URL = re.compile(
    r"""("(?:file_data|image_url)\\*+":\s*+\\*+")data:([^",\\]{0,200});base64,((?:[^"\\]++|\\++[^"])*+)"""
)
# The API's reference calls file_data base64, with no mention of a URL. A shorter text may well be a word.
_BARE_BASE64 = re.compile(r"""("file_data\\*+":\s*+\\*+")()((?:[A-Za-z0-9+/=]|\\++[nr]){24,}+)(?=\\*+")""")
_ESCAPED_LINE_END = re.compile(r"\\+[nr]")


def with_files_described(json_text: str) -> str:
    """The JSON with each file's type, size and SHA-256 digest in place of its base64."""
    if "file_data" in json_text:
        json_text = _BARE_BASE64.sub(_description, json_text)
    return _DATA_URL.sub(_description, json_text) if ";base64," in json_text else json_text


def _description(found: re.Match[str]) -> str:
    field, media_type, encoded = found.groups()
    if MASK in encoded:
        return field + MASK
    try:
        content = base64.b64decode(_ESCAPED_LINE_END.sub("", encoded) + "==")
    except ValueError:
        return field + MASK
    return f"{field}[{media_type or 'no type'}, {len(content)} bytes, sha256 {hashlib.sha256(content).hexdigest()}]"
