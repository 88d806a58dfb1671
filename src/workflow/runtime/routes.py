"""The ways by which a request can go."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from workflow.definition.agent import Agent
from workflow.responses.prices import Prices

if TYPE_CHECKING:
    from workflow.responses.model import Model


@dataclass(frozen=True, slots=True)
class Route:
    """A client and a model."""

    model: "Model"
    model_name: str
    host: str
    account: str  # the same for every use of one key for one model at one address
    prices: Prices


def route_through(client: Any, model_name: str, agent: Agent) -> Route:
    # Imported late: the SDK takes a second to load, and most commands never need it.
    from workflow.responses.model import Model

    model = Model(client, agent.secrets())
    # By value, since a function may make a new client for each task. One with a token provider shows no key.
    headers = sorted(each for each in client.default_headers.items() if isinstance(each[1], str))
    identity = (model.provider, model_name, client.api_key or id(client), headers, client.default_query)
    account = hashlib.sha256(ascii(identity).encode()).hexdigest()
    host = urlsplit(model.provider).netloc.rpartition("@")[2]
    return Route(model, model_name, host, account, Prices(model.provider, agent.prices))
