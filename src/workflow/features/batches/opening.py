"""Stores a batch's limits before any of its new tasks, and refuses those that could not be kept."""

from dataclasses import replace
from functools import partial

from workflow.common.errors import DefinitionError, InputError
from workflow.common.text import MAX_NAME_CHARS
from workflow.common.threads import helper_threads
from workflow.database.store import Store
from workflow.features.batches import named_batches
from workflow.features.batches.job import Job
from workflow.features.batches.named_batches import BatchRow, BatchSettings
from workflow.runtime.resources import Resources


async def with_own_name(store: Store, agent: str, settings: BatchSettings) -> BatchSettings:
    """Two apps may both have an export.csv. In one batch, each would take on or lift the other's limits."""
    if not settings.is_named_by_default:
        return settings
    if await store.read_async(partial(named_batches.first_agent, name=settings.name)) in (None, agent):
        return settings
    suffix = f" ({agent})"[: MAX_NAME_CHARS // 2]
    return replace(settings, name=(settings.name[: MAX_NAME_CHARS - len(suffix)] + suffix).strip())


async def open_batch(resources: Resources, job: Job, settings: BatchSettings) -> BatchRow:
    store = resources.store
    if settings.delivery == "batch" and (obstacle := job.agent.batch_api_obstacle()):
        raise DefinitionError(f"The Batch API cannot be used with {obstacle}. Leave out --delivery batch.")
    if settings.max_cost is not None:
        (await resources.prepared(job.agent.name)).require_price("--max-cost", store.clock.now())
    if settings.max_cost is not None or settings.delivery == "batch":
        await helper_threads.call(_refuse_strangers, store, job, settings.name)
    return await store.write_async(partial(named_batches.declare, settings=settings, now=store.clock.now()))


def _refuse_strangers(store: Store, job: Job, name: str) -> None:
    """What they cost would not count against this batch."""
    for page in job.pages(store):
        if row := next((row for row in page if row.batch != name and not row.is_over), None):
            whose = f"the batch {row.batch}" if row.batch else "no batch"
            way_on = f"Give the --name {row.batch}." if row.batch else "Finish it first, with `workflow resume`."
            raise InputError(
                f"The unfinished task {row.id} belongs to {whose}, so this one's --max-cost and --delivery would not "
                f"apply to it. Nothing was run. {way_on}"
            )
