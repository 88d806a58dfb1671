"""What a tool's author promised, in the form that is stored with each call."""

from dataclasses import dataclass
from enum import StrEnum

# Enough to hide a model's latency, and few enough for a provider's usual rate limits.
DEFAULT_CONCURRENCY = 16
DEFAULT_LEASE_SECONDS = 30.0


class Effect(StrEnum):
    READ = "read"
    TRANSACTIONAL = "transactional"
    IDEMPOTENT = "idempotent"
    WRITE = "write"


@dataclass(frozen=True, slots=True)
class Policy:
    """Times are seconds."""

    effect: Effect
    timeout: float
    settle: float
    max_attempts: int
    window: float | None = None


@dataclass(frozen=True, slots=True)
class Limits:
    """A task's allowance. An operator's retry grants it anew."""

    max_turns: int
    max_repairs: int
    token_budget: int | None = None
    deadline: float | None = None
