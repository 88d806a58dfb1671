"""What the chat has in place of a model and of a payment service's webhooks."""

import re
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from workflow.examples.chat.web import sign
from workflow.examples.payments import Order, Payments
from workflow.testing import Reply, Turn, call, say
from workflow.testing.script import Entry

_SECONDS_A_WORD = 0.12
_GREETING = (
    "Hello. I am a script that stands in for a model, so I know only two things. Ask me about order A123 or B456, "
    "and I look it up. Ask me for a refund, and I request one for the last order that you named."
)


def model(turn: Turn) -> Entry:
    said = " ".join(item["content"] for item in turn.items if item.get("role") == "user")
    named, wants_refund = re.findall(r"\b[A-Z][0-9]{3}\b", said.upper()), "refund" in turn.last_message.lower()
    if turn.items[-1].get("role") == "developer":
        return _slowly("You can see the outcome above. Is there anything else that I can do for you?")
    if turn.items[-1].get("role") == "user":
        is_about_order = named and (wants_refund or named[-1] in turn.last_message.upper())
        return call("lookup_order", order_id=named[-1]) if is_about_order else _slowly(_GREETING)
    outcome = turn.outputs[-1]
    if not outcome["ok"]:
        return _slowly(f"I am sorry, that did not work. {outcome['error']['message']}")
    if turn.calls[-1]["name"] == "request_refund":
        return _slowly(outcome["data"])
    order = Order(**outcome["data"])
    if wants_refund:
        return call("request_refund", order_id=order.order_id)
    return _slowly(f"Order {order.order_id} is a {order.item}, and it cost ${order.cents / 100:.2f}.")


def _slowly(text: str) -> Reply:
    return Reply(say(text), pace=_SECONDS_A_WORD)


class Webhooks:
    """Confirms each refund to the web process, and tries again until that has answered."""

    def __init__(self, payments: Payments, port: int, secret: str) -> None:
        self._payments, self._port, self._secret = payments, port, secret
        self._answered: set[int] = set()

    def send_due(self) -> None:
        for refund in self._payments.refunds():
            if refund.refund_id not in self._answered:
                body, web = refund.model_dump_json().encode(), HTTPConnection("127.0.0.1", self._port, timeout=2)
                with suppress(OSError, HTTPException), closing(web):
                    web.request("POST", "/webhooks/payments", body, {"Signature": sign(self._secret, body)})
                    if web.getresponse().status < 500:
                        self._answered.add(refund.refund_id)
