"""The provider's Batch API. Each call is one HTTP attempt, and its failure is a value."""

import asyncio
from collections.abc import Awaitable, Container, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import httpx2
import openai

from workflow.common.text import Json, dumps, is_name, label, loads
from workflow.features.batch_api import failures
from workflow.features.batch_api.failures import CANCELLED, EXPIRED, NO_RESULT, Call
from workflow.features.batch_api.setbacks import Setback
from workflow.responses.credentials import request_behind
from workflow.responses.failures import classify, stream_error
from workflow.responses.model import Model
from workflow.responses.replies import ModelReply, NoReply, field_of

T = TypeVar("T")

_METADATA_KEY = "workflow_operation"
_ENDED = ("completed", "failed", "expired", "cancelled")
# Lists are read back to this long before our own time, in case the provider's clock differs.
_CLOCK_SLACK_SECONDS = 86400


class RemoteFile(NamedTuple):
    """An upload as the provider reports it."""

    id: str
    obstacle: Setback | None  # to making a job of it


class RemoteJob(NamedTuple):
    """A job as the provider reports it."""

    id: str
    status: str
    output_file: str | None
    error_file: str | None
    answered: int  # how many results its output file is known to have
    unanswered: NoReply  # what became of the requests that its files do not answer
    failure: Setback | None  # if it failed as a whole
    bad_lines: dict[int, NoReply]  # the requests that it failed for, by their line in its file

    @property
    def result_files(self) -> list[str]:
        return [*filter(None, (self.output_file, self.error_file))]

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDED

    @property
    def was_accepted(self) -> bool:
        return self.status not in ("validating", "failed")


def request_line(custom_id: str, body: Json) -> bytes:
    return f"{dumps({'custom_id': custom_id, 'method': 'POST', 'url': '/v1/responses', 'body': body})}\n".encode()


class BatchApi:
    """Calls to the provider's files and jobs, with one model's client. Each returns a `Setback` if it fails."""

    def __init__(self, model: Model) -> None:
        # The SDK's own retry of a create whose reply was lost would make a second job.
        self._client, self._model = model.client.with_options(max_retries=0), model

    async def upload(self, operation_id: str, requests: IO[bytes]) -> RemoteFile | Setback:
        file = (f"{operation_id}.jsonl", requests, "application/jsonl")
        return self._file(await self._try(Call.UPLOAD, self._client.files.create(file=file, purpose="batch")))

    async def look_at_upload(self, file_id: str) -> RemoteFile | Setback:
        return self._file(await self._try(Call.FILE_STATUS, self._client.files.retrieve(file_id)))

    def _file(self, reply: object) -> RemoteFile | Setback:
        if isinstance(id := _id_of(reply), Setback):
            return id
        obstacle = failures.of_upload(getattr(reply, "status", None), getattr(reply, "status_details", None))
        return RemoteFile(id, obstacle and self._scrubbed(obstacle))

    async def create(self, operation_id: str, file_id: str, timeout: float) -> str | Setback:
        """Create a job for an uploaded file, marked with its operation, and return the provider's id for it."""

        async def in_time() -> object:
            async with asyncio.timeout(timeout):
                return await self._client.batches.create(
                    input_file_id=file_id,
                    endpoint="/v1/responses",
                    completion_window="24h",
                    metadata={_METADATA_KEY: operation_id},
                )

        return _id_of(await self._try(Call.CREATE, in_time()))

    async def find(self, operation_id: str, made_after: float) -> str | Setback | None:
        """The job that the operation made, if it made one."""

        async def look() -> str | None:
            page = await self._client.batches.list(limit=100)
            while True:
                for job in page.data:  # raises if the reply is no list, which must not pass for an empty one
                    if field_of(job.metadata, _METADATA_KEY) == operation_id:
                        return job.id
                    if job.created_at < made_after - _CLOCK_SLACK_SECONDS:
                        return None
                if not page.has_next_page():
                    return None
                page = await page.get_next_page()

        return await self._try(Call.FIND, look())

    async def poll(self, job_id: str) -> RemoteJob | Setback:
        job = await self._try(Call.POLL, self._client.batches.retrieve(job_id))
        if isinstance(job, Setback):
            return job
        wire = job.to_dict(warnings=False) if isinstance(job, openai.BaseModel) else {}
        if not isinstance(status := wire.get("status"), str):
            return failures.of_unreadable_reply("job with a status")
        output, error = (str(wire.get(name) or "") or None for name in ("output_file_id", "error_file_id"))
        count = field_of(wire.get("request_counts"), "completed")
        # A cancelled job has been reported to drop results that it had counted.
        answered = count if type(count) is int and status != "cancelled" else 0
        unanswered = {"expired": EXPIRED, "cancelled": CANCELLED}.get(status, NO_RESULT)
        if status != "failed":
            return RemoteJob(job_id, status, output, error, answered, unanswered, None, {})
        listed = field_of(wire.get("errors"), "data")
        errors = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        failure, lines = failures.of_failed_job(errors)
        lines = {number: self._model.scrubbed(miss, None) for number, miss in lines.items()}
        return RemoteJob(job_id, status, output, error, answered, unanswered, self._scrubbed(failure), lines)

    async def cancel(self, job_id: str) -> object:
        return await self._try(Call.CANCEL, self._client.batches.cancel(job_id))

    async def download(self, file_id: str, into: IO[bytes]) -> Setback | None:
        """Add a file's content to `into`."""

        async def copy() -> Setback | None:
            async with self._client.files.with_streaming_response.content(file_id) as response:
                async for chunk in response.iter_bytes():
                    try:
                        into.write(chunk)
                    except OSError as error:
                        return failures.of_temporary_file(error)
            return None

        return await self._try(Call.DOWNLOAD, copy())

    async def delete(self, file_id: str) -> object:
        return await self._try(Call.DELETE, self._client.files.delete(file_id))

    async def uploads_of(self, operation_id: str, made_after: float) -> list[str] | Setback:
        """The ids of the files that were uploaded for a job, for when the reply to an upload may have been lost."""

        async def look() -> list[str]:
            found = []
            async for file in self._client.files.list(purpose="batch", order="desc", limit=1000):
                if file.created_at < made_after - _CLOCK_SLACK_SECONDS:
                    break
                found += [file.id] if file.filename == f"{operation_id}.jsonl" else []
            return found

        return await self._try(Call.LIST_FILES, look())

    def results(self, lines: IO[bytes]) -> Iterator[tuple[str, ModelReply | NoReply]]:
        """Each result in a downloaded file, with its custom id. A line that cannot be read answers no request."""
        for line in lines:
            result = _json_of(text := line.decode(errors="replace"))
            if is_name(custom_id := field_of(result, "custom_id")):
                yield custom_id, self._result(result, text)

    def _result(self, result: Json, text: str) -> ModelReply | NoReply:
        response, error = result.get("response"), result.get("error")
        status, body = field_of(response, "status_code"), field_of(response, "body")
        request_id = label(field_of(response, "request_id"))
        if status == 200:
            return self._model.checked(body, text, None, request_id)
        if type(status) is int and status >= 400:
            reply = httpx2.Response(status, request=httpx2.Request("POST", self._client.base_url.join("batches")))
            miss = classify(openai.APIStatusError("", response=reply, body=field_of(body, "error") or error))
        else:
            known = {each.api_code: each for each in (EXPIRED, CANCELLED)}.get(label(field_of(error, "code")))
            miss = known or (stream_error(error) if isinstance(error, dict) else NO_RESULT)
        return self._model.scrubbed(replace(miss, request_id=request_id), None)

    async def _try(self, call: Call, reply: Awaitable[T]) -> T | Setback:
        self._model.note_use()
        try:
            return await reply
        except Exception as error:
            return failures.of_call(call, self._model.scrubbed(classify(error), request_behind(error)))

    def _scrubbed(self, setback: Setback) -> Setback:
        return replace(setback, miss=self._model.scrubbed(setback.miss, None))


def custom_ids(lines: IO[bytes], numbers: Container[int]) -> dict[int, str]:
    """The custom ids on these lines of a job's input, which are counted from 1."""
    found = {
        number: _json_of(line.decode(errors="replace")) for number, line in enumerate(lines, 1) if number in numbers
    }
    return {number: id for number, line in found.items() if is_name(id := field_of(line, "custom_id"))}


def _json_of(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        return None


def _id_of(made: Any) -> str | Setback:
    if isinstance(made, Setback):
        return made
    id = getattr(made, "id", None)
    return str(id) if is_name(id) else failures.of_unreadable_reply("id")
