"""Checks on the clients and the models that an agent may use."""

from collections.abc import Sequence
from typing import Any

from workflow.common.errors import DefinitionError
from workflow.common.text import is_name


def check_client(client: Any) -> Any:
    # By name, since importing the SDK takes seconds.
    if all(base.__name__ != "AsyncOpenAI" for base in type(client).__mro__):
        raise DefinitionError(f"client is a {type(client).__name__}. Give an AsyncOpenAI or AsyncAzureOpenAI.")
    return client


def check_fallbacks(declared: Sequence[str | tuple[Any, str]]) -> tuple[tuple[Any, str], ...]:
    """Each as a client, or None for the task's own, and a model."""
    advice = 'Give a list of models, each a name or (client, name): fallbacks=["other-model"].'
    if not isinstance(declared, list | tuple):
        raise DefinitionError(f"fallbacks is not a list. {advice}")
    pairs = [(None, each) if isinstance(each, str) else each for each in declared]
    if not all(isinstance(pair, tuple) and len(pair) == 2 and is_name(pair[1]) for pair in pairs):
        raise DefinitionError(f"one of the fallbacks names no model. {advice}")
    return tuple((client and check_client(client), model) for client, model in pairs)
