"""The ways by which a request can go, and what one process has learnt about each."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from workflow.definition.agent import Agent
from workflow.features.limits.pacing import Pacer
from workflow.responses.prices import Prices

if TYPE_CHECKING:
    from workflow.responses.model import Model


@dataclass(slots=True, eq=False)
class Account:
    """One key's use of one model at one address. Quotas and outages belong to that, whichever agent meets them."""

    pacer: Pacer
    throttled_until: float = 0.0  # by the log's clock
    avoided_until: float = 0.0  # by tasks that have a fallback


@dataclass(frozen=True, slots=True)
class Route:
    model: "Model"
    model_name: str
    host: str
    account: Account
    prices: Prices


class Routes:
    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._rates = requests_per_minute, tokens_per_minute
        self._first_pacers: dict[str, Pacer] = {}  # by base URL, for which those rates hold
        self._accounts: dict[str, Account] = {}

    def through(self, client: Any, model_name: str, agent: Agent) -> Route:
        # Imported late: the SDK takes a second to load, and most commands never need it.
        from workflow.responses.model import Model

        model = Model(client, agent.secrets())
        # By value, since a function may make a new client for each task. One with a token provider shows no key.
        headers = sorted(each for each in client.default_headers.items() if isinstance(each[1], str))
        identity = (model.provider, model_name, client.api_key or id(client), headers, client.default_query)
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
        if digest not in self._accounts:
            pacer = Pacer(*self._rates, shares_rates_of=self._first_pacers.get(model.provider))
            self._first_pacers.setdefault(model.provider, pacer)
            self._accounts[digest] = Account(pacer)
        account = self._accounts[digest]
        model.on_headers = account.pacer.read
        host = urlsplit(model.provider).netloc.rpartition("@")[2]
        return Route(model, model_name, host, account, Prices(model.provider, agent.prices))
