"""The desk: the operators' page, as an ASGI application."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workflow.ui.app import desk

__all__ = ["desk"]


def __getattr__(name: str) -> object:
    # Workers import `ui.metrics`, and may lack the extra that the desk needs.
    if name != "desk":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from workflow.ui.app import desk
    except ModuleNotFoundError as error:
        error.add_note("The desk needs the ui extra. Install this package again, with [ui] after its path.")
        raise
    return desk
