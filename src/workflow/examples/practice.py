"""A stand-in for a model, so that the tutorial and the guides need no API key and no network."""

import re
from functools import cache

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from workflow.testing import ScriptedServer, Turn, call, say
from workflow.testing.script import Entry

_REQUEST = re.compile(r"refund (?P<cents>\d{1,9}) cents on order (?P<order_id>[\w-]+)", re.IGNORECASE)


@cache
def practice_client() -> AsyncOpenAI:
    """A client for a model that understands one sentence, "Refund 500 cents on order A1.", and calls `refund` for it.

    The model is served on loopback by a thread of this process, and ends with it.
    """
    # A proxy that the environment names could not reach this process's loopback.
    return ScriptedServer(_reply).start().client(http_client=DefaultAsyncHttpxClient(trust_env=False))


def _reply(turn: Turn) -> Entry:
    asked = _REQUEST.search(turn.input)
    if not asked:
        return say('I am a practice model. I only understand requests such as "Refund 500 cents on order A1."')
    order_id = asked["order_id"]
    if not turn.outputs:
        return call("refund", order_id=order_id, cents=int(asked["cents"]))
    output = turn.outputs[-1]
    if output["ok"]:
        return say(f"Refunded order {order_id}.")
    return say(f"Order {order_id} was not refunded ({output['error']['code']}).")
