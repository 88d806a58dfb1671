"""Batches as their owners see them: checking the settings for one, listing them, and pausing."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from math import ceil
from typing import Any, cast

from workflow.common.codes import BATCH_PAUSED, FINISHED, Status
from workflow.common.errors import InputError
from workflow.common.text import MAX_NAME_CHARS, Json, is_name, label
from workflow.database.store import Store
from workflow.features.batches import named_batches
from workflow.features.batches.named_batches import BatchRow, BatchSettings
from workflow.runtime.runs import check_positive
from workflow.store.decisions import Author
from workflow.store.new_tasks import check_priority

_MOST_AT_ONCE = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch's progress, spending and limits."""

    name: str
    status: str  # "active", "paused", "over_budget" or "finished"
    counts: dict[Status, int]  # of its tasks; every status
    tokens: int
    cost: float | None  # None before the first response, and if any response has no known price
    created_at: datetime
    priority: int
    concurrency: int | None
    requests_per_minute: float | None
    tokens_per_minute: float | None
    tokens_left: int | None
    max_cost: float | None
    delivery: str | None

    def to_json(self) -> Json:
        return asdict(self) | {"created_at": self.created_at.isoformat()}


def settings_of(rows: object, prefix: object, *, name: str | None = None, **limits: Any) -> BatchSettings:
    """The checked settings of one run. Without `name`, the batch takes that of its prefix, or else of its file."""
    is_named_by_default, file_name = name is None, ""
    if name is None:
        file_name = os.path.basename(rows) if isinstance(rows, str | os.PathLike) and rows != "-" else ""
        default = str(prefix or "").strip() or file_name
        name = "".join(each if each.isprintable() else " " for each in default)[:MAX_NAME_CHARS].strip() or "rows"
    if not (is_name(name) and name.strip() and name.isprintable()):
        raise InputError(f"A batch's name must be printable text of 1 to {MAX_NAME_CHARS} characters.")
    if limits.get("priority") is not None:
        check_priority(limits["priority"])
    if (delivery := limits.get("delivery")) not in (None, "batch", "direct"):
        raise InputError(f'A batch\'s delivery must be "batch" or "direct", not {delivery!r}.')
    others = ("priority", "delivery", "lift_limits")
    numbers = {key: value for key, value in limits.items() if key not in others and value is not None}
    check_positive(**numbers)
    if "concurrency" in numbers:
        limits["concurrency"] = min(numbers["concurrency"], _MOST_AT_ONCE)
    if "token_budget" in numbers:
        limits["token_budget"] = ceil(numbers["token_budget"])
    # The name of a pipe, such as /dev/fd/63, says nothing of what it holds.
    is_named_after_file = bool(file_name) and not prefix and os.path.isfile(cast(str, rows))
    return BatchSettings(
        name=name.strip(), is_named_by_default=is_named_by_default, is_named_after_file=is_named_after_file, **limits
    )


def check_rehearsal(rehearse: bool, *, dry_run: bool, submit_only: bool) -> None:
    if rehearse and (dry_run or submit_only):
        other = "a dry run" if dry_run else "submitting only"
        raise InputError(f"A rehearsal runs the model, and stores nothing. Choose either that or {other}.")


def list_batches(store: Store) -> list[Batch]:
    counts = store.read(named_batches.count_tasks)
    return [_batch(row, counts.get(row.name, {})) for row in store.read(named_batches.read_all)]


def set_paused(store: Store, name: str, author: Author, *, paused: bool, seen_event: int | None = None) -> bool:
    """Pause a batch or lift its pause, and return whether that changed anything.

    It changes nothing if the batch has been paused or unpaused after the event `seen_event`.
    """
    name = (label(name) or "").strip()
    event = author.event("pause" if paused else "unpause") | {"message": f"Batch {name}. {author.reason or ''}".strip()}
    paused_at = author.now.at if paused else None
    write = partial(named_batches.set_paused, name=name, paused_at=paused_at, event=event, seen_event=seen_event)
    return store.write(write).result()


def status_of(row: BatchRow, statuses: Iterable[Status]) -> str:
    """The `status` of a `Batch` whose tasks have these statuses."""
    if (hold := row.hold) and hold.code == BATCH_PAUSED:
        return "paused"
    return "finished" if set(statuses) <= FINISHED else "over_budget" if hold else "active"


def _batch(row: BatchRow, counts: dict[Status, int]) -> Batch:
    return Batch(
        name=row.name,
        status=status_of(row, counts),
        counts=dict.fromkeys(Status, 0) | counts,
        tokens=row.tokens,
        cost=row.known_cost,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        priority=row.priority,
        concurrency=row.concurrency,
        requests_per_minute=row.requests_per_minute,
        tokens_per_minute=row.tokens_per_minute,
        tokens_left=None if row.token_ceiling is None else max(0, row.token_ceiling - row.tokens),
        max_cost=row.max_cost,
        delivery=row.delivery,
    )
