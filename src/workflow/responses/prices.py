"""What a response costs, in US dollars. Published prices come from the copy that `genai-prices` installs."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from workflow.common.text import COST_DIGITS, label
from workflow.responses.replies import ModelReply

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot

BATCH_API_DISCOUNT = 0.5

# Each rate is a list of steps, the highest first: (input tokens that a request must exceed, dollars).
_Rate = tuple[tuple[int, float], ...]


class _PriceList(NamedTuple):
    """A model's prices for a million tokens, or a thousand searches. The names are those of `genai-prices`."""

    input_mtok: _Rate
    output_mtok: _Rate
    cache_read_mtok: _Rate = ()
    cache_write_mtok: _Rate = ()
    web_searches_kcount: _Rate = ()
    storage_searches_kcount: _Rate = ()


class Prices:
    """Prices the responses of one provider, by an agent's own `prices` or else the published ones."""

    def __init__(self, base_url: str, own: Mapping[str, float] | None) -> None:
        """`own` is an agent's `prices`."""
        self._base_url = base_url
        self._own = None
        if own is not None:
            given = own["input"], own["output"], own.get("cached_input", own["input"])
            self._own = _PriceList(*(((0, dollars),) for dollars in given))

    def knows(self, model: str, now: float) -> bool:
        return self._rates(model, now, None) is not None

    def cost(self, reply: ModelReply, now: float, *, batched: bool = False) -> float | None:
        """What a response cost, or None if that is not known.

        It goes by the model that answered, which on a local server or a gateway need not be the one that was asked for.
        """
        sent, received = reply.tokens("input_tokens"), reply.tokens("output_tokens")
        model, tier = label(reply.wire.get("model")) or "", label(reply.wire.get("service_tier"))
        if sent is None or received is None or not (rates := self._rates(model, now, None if batched else tier)):
            return None
        read = min(sent, reply.tokens("input_tokens_details", "cached_tokens") or 0)
        written = min(sent - read, reply.tokens("input_tokens_details", "cache_write_tokens") or 0)
        kinds = [item.get("type") for item in reply.wire["output"]]
        per_million = (
            (sent - read - written) * _at(rates.input_mtok, sent)
            + read * _at(rates.cache_read_mtok or rates.input_mtok, sent)
            + written * _at(rates.cache_write_mtok or rates.input_mtok, sent)
            + received * _at(rates.output_mtok, sent)
        )
        per_thousand = kinds.count("web_search_call") * _at(rates.web_searches_kcount, sent)
        per_thousand += kinds.count("file_search_call") * _at(rates.storage_searches_kcount, sent)
        return round(per_million / 1e6 * (BATCH_API_DISCOUNT if batched else 1) + per_thousand / 1e3, COST_DIGITS)

    def _rates(self, model: str, now: float, tier: str | None) -> _PriceList | None:
        # Some prices change on a date, and some with the time of day.
        return self._own or _published(self._base_url, model, tier, int(now // 60))


def _at(rate: _Rate, input_tokens: int) -> float:
    for above, dollars in rate:
        if input_tokens > above or not above:
            return dollars
    return 0.0


def load_published() -> "DataSnapshot":
    """The published prices.

    The prices are one large module. Where no bytecode is cached, compiling it takes 90 MB for a moment.
    """
    # Imported late: most commands never price anything.
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@lru_cache(maxsize=256)
def _published(base_url: str, model: str, tier: str | None, minute: int) -> _PriceList | None:
    snapshot, provider = load_published(), None
    with suppress(LookupError):
        provider = snapshot.find_provider(None, None, base_url)
    # Any other address is taken for a gateway to OpenAI, unless it serves a model that anyone can host.
    if provider is None and model.lower().startswith("gpt-oss"):
        return None
    try:
        _, found = snapshot.find_provider_model(model, provider, "openai", None)
    except LookupError:
        return None
    prices = found.get_prices(datetime.fromtimestamp(minute * 60, UTC), {"service_tier": tier} if tier else None)
    rates = _PriceList(*(_rate(vars(prices).get(name)) for name in _PriceList._fields))
    return rates if rates.input_mtok and rates.output_mtok else None


def _rate(price: Any) -> _Rate:
    if price is None:
        return ()
    tiers = [(tier.start, float(tier.price)) for tier in reversed(getattr(price, "tiers", ()))]
    return (*tiers, (0, float(getattr(price, "base", price))))
