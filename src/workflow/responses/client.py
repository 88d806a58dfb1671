"""The client of an agent that was given none."""

import os

import openai

from workflow.core.errors import InputError


def default_client() -> openai.AsyncOpenAI:
    """The SDK's aiohttp transport halves the CPU of a request, and its cost does not grow with open connections."""
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not key:
        raise InputError("OPENAI_API_KEY is not set. Set it (to any text for a local server), or give Agent(client=).")
    if not (key.isascii() and key.isprintable()):
        raise InputError("OPENAI_API_KEY holds a character that no key has, such as a curly quote. Copy it again.")
    return openai.AsyncOpenAI(api_key=key, http_client=openai.DefaultAioHttpClient())
