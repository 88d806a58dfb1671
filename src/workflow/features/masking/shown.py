"""Compares what is shown with what is stored. A mask may hide, and may do nothing else."""

from typing import Any

from workflow.common.text import MASK, loads, too_deep


def hidden_parts(stored_json: str, shown_json: str) -> list[str] | None:
    """The texts that the masks stand for. None if `shown_json` differs in any other way."""
    parts: list[str] = []
    try:
        return parts if _fits(loads(stored_json), loads(shown_json), parts) else None
    except (ValueError, RecursionError):
        return None


def only_masks(stored_json: str, shown_json: str) -> bool:
    # Most masks stand for part of one string, which can be seen without parsing.
    first, *pieces = shown_json.split(MASK)
    at = len(first) if stored_json.startswith(first) else -1
    for piece in pieces:
        found = stored_json.find(piece, at) if at >= 0 else -1
        at = found + len(piece) if found >= 0 and stored_json.find('"', at, found) < 0 else -1
    return at == len(stored_json) or hidden_parts(stored_json, shown_json) is not None


def only_hides(stored: str | None, shown: str | None) -> bool:
    """For plain text."""
    return stored == shown or (stored is not None and shown is not None and _fits_text(stored, shown, []))


def inner_json(text: str) -> Any:
    """Arguments and structured answers are JSON inside a string. None for any other text."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = loads(text)
    except ValueError:
        return None
    return None if too_deep(value, text) else value


def _fits(stored: Any, shown: Any, parts: list[str]) -> bool:
    if stored == shown:
        return True
    if shown == MASK:
        parts.extend([str(stored)] if isinstance(stored, str | int | float) else ())
        return True
    if type(stored) is not type(shown):
        return False
    if isinstance(stored, list):
        return len(stored) == len(shown) and all(_fits(*pair, parts) for pair in zip(stored, shown, strict=True))
    if isinstance(stored, dict):
        return _fits_object(stored, shown, parts)
    if not isinstance(stored, str):
        return False
    inner, inner_shown = inner_json(stored), inner_json(shown)
    if inner is not None and inner_shown is not None:
        return _fits(inner, inner_shown, parts)
    return _fits_text(stored, shown, parts)


def _fits_object(stored: dict[str, Any], shown: dict[str, Any], parts: list[str]) -> bool:
    def fits(name: str, shown_name: str) -> bool:
        return _fits_text(name, shown_name, parts) and _fits(stored[name], shown[shown_name], parts)

    if len(stored) == len(shown):
        return all(fits(*names) for names in zip(stored, shown, strict=True))
    # Several names were masked alike, and one of their values stands for all.
    masked, gone = [name for name in shown if MASK in name], [n for n in stored if n not in shown or MASK in n]
    return (
        all(name in stored and fits(name, name) for name in shown if MASK not in name)
        and all(any(fits(name, each) for name in gone) for each in masked)
        and all(any(_fits_text(name, each, parts) for each in masked) for name in gone)
    )


def _fits_text(stored: str, shown: str, parts: list[str]) -> bool:
    if MASK not in shown or stored == shown:
        return stored == shown
    # A star beside a mask may be the text's own or the mask's.
    first, *middle, last = (piece.strip("*") for piece in shown.split(MASK))
    stored = stored.strip("*")
    at, end = len(first), len(stored) - len(last)
    if not (stored.startswith(first) and stored.endswith(last) and at <= end):
        return False
    for piece in filter(None, middle):
        if (found := stored.find(piece, at, end)) < 0:
            return False
        parts.append(stored[at:found])
        at = found + len(piece)
    parts.append(stored[at:end])
    return True
