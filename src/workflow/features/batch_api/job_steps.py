"""Takes a job one step further: upload and create it, ask after it, or collect its results and delete its files.

Creating it is the only step that costs money. Each of the others can be done again, by any worker, after a crash.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from workflow.common.codes import NoReplyCause
from workflow.common.text import Json
from workflow.common.threads import helper_threads
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.features.batch_api import job_requests, jobs
from workflow.features.batch_api.client import ENQUEUED_TOKEN_LIMIT, BatchApi, RemoteJob, request_line
from workflow.features.batch_api.creation import Creation
from workflow.features.batch_api.job_requests import packed
from workflow.features.batch_api.jobs import JobRow
from workflow.features.batches import named_batches
from workflow.ledger.operation import FAILED, NEW
from workflow.loop.retries import poll_seconds
from workflow.loop.turns import request_body
from workflow.responses.replies import NoReply
from workflow.store import tasks

T = TypeVar("T")

# A job is asked after less often the longer it has taken.
FIRST_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 120.0
_NOT_SENT = NoReply(NoReplyCause.LOST, "The delivery was changed before the request was sent.", may_have_run=False)

logger = logging.getLogger("workflow")


class CallFailed(Exception):
    """The job stays as it is, and the same step is tried again later."""

    def __init__(self, miss: NoReply) -> None:
        self.miss = miss


class JobStep:
    def __init__(self, store: Store, api: BatchApi, agent: Agent, job: JobRow) -> None:
        self._store, self._api, self._agent, self.job = store, api, agent, job

    async def run(self) -> None:
        """Gives the job up when the step is done. Raises CallFailed, or Stale if another worker has taken it."""
        has_ended = await (self._poll(self.job.provider_id) if self.job.provider_id else self._create())
        if has_ended:
            await self._write(jobs.forget_the_rest)
        now = self._store.clock.now()
        pause = poll_seconds(now - self.job.created_at, FIRST_POLL_SECONDS, MAX_POLL_SECONDS)
        await self.change(worker=None, failures=0, due_at=None if has_ended else now + pause)

    async def change(self, **values: Any) -> None:
        self.job = await self._write(jobs.change, **values)

    async def _create(self) -> bool:
        creation = Creation(self._store, self._api, self.job)
        operation = await creation.read()
        if operation.status not in (NEW, FAILED):
            if made := _ok(await creation.reconcile(operation)):
                await self.change(provider_id=made)
            return False
        if await self._withdrawn():
            return await self._delete_files([])
        try:
            file_id = self.job.file_id or await self._upload()
            await self.change(provider_id=_ok(await creation.attempt(operation, file_id)))
        except CallFailed as failure:
            if failure.miss.cause is not NoReplyCause.REJECTED or (await creation.read()).unsettled:
                raise
            await self._end_unanswered(failure.miss)
            return await self._delete_files([])
        return False

    async def _withdrawn(self) -> bool:
        """Before the job is created, its tasks may have been cancelled, or their batch paused or changed."""
        if not await self._is_awaited():
            return True
        names = [self.job.batch] if self.job.batch else []
        batch = next(iter((await self._store.read_async(partial(named_batches.read, names=names))).values()), None)
        if not self._agent.uses_batch_api(batch.delivery if batch else None):
            await self._write(jobs.answer_the_rest, result=packed(_NOT_SENT))
        elif batch and batch.hold:
            await self._write(jobs.put_back)
        else:
            return False
        return True

    async def _upload(self) -> str:
        await self.change(uploads=self.job.uploads + 1)
        with TemporaryFile() as file:
            await helper_threads.call(self._write_requests, file)
            file.seek(0)
            file_id: str = await self._call("upload", partial(self._api.upload, self.job.id, file))
        await self.change(file_id=file_id)
        return file_id

    def _write_requests(self, file: IO[bytes]) -> None:
        read, definitions, after = self._store.read, dict[str, Json](), ""
        while page := read(partial(jobs.unanswered, job_id=self.job.id, after=after, limit=tasks.PAGE)):
            rows = read(partial(tasks.read_rows, ids=[*page.values()]))
            for log in read(partial(tasks.read_logs, rows=[*rows.values()])):
                state = log.state()
                if (request := state.request) and (id := job_requests.id_of(state.task_id, request)) in page:
                    if request.definition not in definitions:
                        definitions[request.definition] = read(
                            partial(tasks.read_definition, digest=request.definition)
                        )
                    file.write(request_line(id, request_body(state, definitions[request.definition])))
            *_, after = page

    async def _poll(self, provider_id: str) -> bool:
        polled, is_awaited = await self._api.poll(provider_id), await self._is_awaited()
        if isinstance(polled, NoReply) and polled.http_status == 404 and not is_awaited:
            return await self._delete_files([])
        remote = _ok(polled)
        if remote.has_ended:
            if await self._store.read_async(partial(jobs.lacks_results, job_id=self.job.id)):
                await self._collect(remote)
            return await self._delete_files(remote.result_files)
        if not is_awaited and remote.status != "cancelling":
            await self._call("cancellation", partial(self._api.cancel, provider_id), may_be_refused=True)
        return False

    async def _collect(self, remote: RemoteJob) -> None:
        for file_id in remote.result_files:
            with TemporaryFile() as file:
                await self._call("download", partial(self._api.download, file_id, file))
                file.seek(0)
                await helper_threads.call(self._store_results, file)
        await self._end_unanswered(remote.unanswered)

    def _store_results(self, file: IO[bytes]) -> None:
        page, chars = dict[str, str](), 0

        def commit() -> None:
            self._store.write(partial(job_requests.answer, job_id=self.job.id, results=page)).result()

        for id, result in self._api.results(file):
            chars += len(page.setdefault(id, packed(result)))
            if len(page) >= tasks.PAGE or chars >= jobs.BYTES_A_PAGE:
                commit()
                page, chars = {}, 0
        commit()

    async def _end_unanswered(self, why: NoReply) -> None:
        if why.api_code == ENQUEUED_TOKEN_LIMIT:
            logger.warning("A job met the provider's limit on enqueued tokens, so smaller ones follow: %s", why.message)
            await self._write(jobs.make_room, result=packed(replace(why, cause=NoReplyCause.TRANSIENT)))
        else:
            await self._write(jobs.answer_the_rest, result=packed(why))

    async def _delete_files(self, result_files: list[str]) -> bool:
        job = self.job
        ours = [job.file_id] if job.file_id else []
        if job.uploads > len(ours):
            ours += (
                await self._call("listing", partial(self._api.uploads_of, job.id, job.created_at), may_be_refused=True)
                or []
            )
        for file_id in dict.fromkeys([*ours, *result_files]):
            await self._call("deletion", partial(self._api.delete, file_id), may_be_refused=True)
        return True

    async def _is_awaited(self) -> bool:
        return bool(await self._store.read_async(partial(jobs.unanswered, job_id=self.job.id, after="", limit=1)))

    def _write(self, write: Callable[..., T], **values: Any) -> Awaitable[T]:
        return self._store.write_async(partial(write, job=self.job, **values))

    async def _call(self, name: str, call: Callable[[], Awaitable[Any]], *, may_be_refused: bool = False) -> Any:
        """With `may_be_refused`, a refusal that would only come again is logged, and holds nothing up."""
        if probe := self._store.probe:
            probe(f"before the {name}")
        outcome = await call()
        if probe:
            probe(f"after the {name}")
        if may_be_refused and isinstance(outcome, NoReply) and outcome.http_status in (400, 403, 404, 405, 409):
            logger.warning("The provider refused a %s for the job %s: %s", name, self.job.id, outcome.message)
            return None
        return _ok(outcome)


def _ok(outcome: T | NoReply) -> T:
    if isinstance(outcome, NoReply):
        raise CallFailed(outcome)
    return outcome
