"""The provider's Batch API. Each call is one HTTP attempt, and its failure is a value."""

import asyncio
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypeVar

import httpx2
import openai

from workflow.common.codes import NoReplyCause
from workflow.common.text import Json, dumps, is_name, label, loads
from workflow.responses.credentials import request_behind
from workflow.responses.failures import classify, stream_error
from workflow.responses.model import Model
from workflow.responses.replies import ModelReply, NoReply, field_of

T = TypeVar("T")

ENQUEUED_TOKEN_LIMIT = "token_limit_exceeded"
_METADATA_KEY = "workflow_operation"
_ENDED = ("completed", "failed", "expired", "cancelled")
# Lists are read back to this long before our own time, in case the provider's clock differs.
_CLOCK_SLACK_SECONDS = 86400
_NO_BATCH_API = "The provider has no Batch API at this address. Use another delivery, such as --delivery direct."
_NO_SUCH_JOB = (
    "The provider does not know the job {}. Use the API key of the project that made it, or cancel its tasks."
)
_EXPIRED = NoReply(NoReplyCause.TRANSIENT, "The job expired before this request was answered.", "batch_expired")
# Sending it again would undo what someone did on purpose.
_CANCELLED = NoReply(NoReplyCause.REJECTED, "The job was cancelled at the provider.", "batch_cancelled")
_MISSING = NoReply(NoReplyCause.TRANSIENT, "The job ended with no result for this request.")


class RemoteJob(NamedTuple):
    """A job as the provider reports it."""

    id: str
    status: str
    result_files: list[str]
    unanswered: NoReply  # what became of the requests that its files do not answer

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDED


def request_line(custom_id: str, body: Json) -> bytes:
    return f"{dumps({'custom_id': custom_id, 'method': 'POST', 'url': '/v1/responses', 'body': body})}\n".encode()


class BatchApi:
    """Calls to the provider's files and jobs, with one model's client. Each returns a `NoReply` if it fails."""

    def __init__(self, model: Model) -> None:
        # The SDK's own retry of a create whose reply was lost would make a second job.
        self._client, self._model = model.client.with_options(max_retries=0), model

    async def upload(self, operation_id: str, requests: IO[bytes]) -> str | NoReply:
        """Upload a job's requests, and return the file's id."""
        file = (f"{operation_id}.jsonl", requests, "application/jsonl")
        return _id_of(await self._try(self._client.files.create(file=file, purpose="batch"), _NO_BATCH_API))

    async def create(self, operation_id: str, file_id: str, timeout: float) -> str | NoReply:
        """Create a job for an uploaded file, marked with its operation, and return the provider's id for it."""

        async def in_time() -> object:
            async with asyncio.timeout(timeout):
                return await self._client.batches.create(
                    input_file_id=file_id,
                    endpoint="/v1/responses",
                    completion_window="24h",
                    metadata={_METADATA_KEY: operation_id},
                )

        return _id_of(await self._try(in_time(), _NO_BATCH_API))

    async def find(self, operation_id: str, made_after: float) -> str | NoReply | None:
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

        return await self._try(look(), _NO_BATCH_API)

    async def poll(self, job_id: str) -> RemoteJob | NoReply:
        job = await self._try(self._client.batches.retrieve(job_id), _NO_SUCH_JOB.format(job_id))
        if isinstance(job, NoReply):
            return job
        wire = job.to_dict(warnings=False) if isinstance(job, openai.BaseModel) else {}
        if not isinstance(status := wire.get("status"), str):
            return NoReply(NoReplyCause.TRANSIENT, "The reply is not a job with a status.")
        files = [str(file) for name in ("output_file_id", "error_file_id") if (file := wire.get(name))]
        errors = field_of(wire.get("errors"), "data")
        unanswered = {"expired": _EXPIRED, "cancelled": _CANCELLED}.get(status, _MISSING)
        if status == "failed" and isinstance(errors, list) and errors and isinstance(errors[0], dict):
            unanswered = self._model.scrubbed(stream_error(errors[0]), None)
        return RemoteJob(job_id, status, files, unanswered)

    async def cancel(self, job_id: str) -> NoReply | None:
        return _miss_of(await self._try(self._client.batches.cancel(job_id)))

    async def download(self, file_id: str, into: IO[bytes]) -> NoReply | None:
        """Add a file's content to `into`. A file that is gone holds nothing."""

        async def copy() -> None:
            async with self._client.files.with_streaming_response.content(file_id) as response:
                async for chunk in response.iter_bytes():
                    into.write(chunk)
            into.write(b"\n")

        return _unless_gone(await self._try(copy()))

    async def delete(self, file_id: str) -> NoReply | None:
        return _unless_gone(await self._try(self._client.files.delete(file_id)))

    async def uploads_of(self, operation_id: str, made_after: float) -> list[str] | NoReply:
        """The ids of the files that were uploaded for a job, for when the reply to an upload may have been lost."""

        async def look() -> list[str]:
            found = []
            async for file in self._client.files.list(purpose="batch", order="desc", limit=1000):
                if file.created_at < made_after - _CLOCK_SLACK_SECONDS:
                    break
                found += [file.id] if file.filename == f"{operation_id}.jsonl" else []
            return found

        return await self._try(look())

    def results(self, lines: IO[bytes]) -> Iterator[tuple[str, ModelReply | NoReply]]:
        """Each result in a downloaded file, with its custom id. A line that cannot be read answers no request."""
        for line in lines:
            try:
                result = loads(text := line.decode(errors="replace"))
            except ValueError:
                continue
            if is_name(custom_id := field_of(result, "custom_id")):
                yield custom_id, self._result(result, text)

    def _result(self, result: Json, text: str) -> ModelReply | NoReply:
        response, error = result.get("response"), result.get("error")
        status, body = field_of(response, "status_code"), field_of(response, "body")
        request_id = label(field_of(response, "request_id"))
        if status == 200:
            return self._model.checked(body, text, None, request_id)
        if type(status) is int:
            reply = httpx2.Response(status, request=httpx2.Request("POST", self._client.base_url.join("batches")))
            miss = classify(openai.APIStatusError("", response=reply, body=field_of(body, "error") or error))
        else:
            known = {each.api_code: each for each in (_EXPIRED, _CANCELLED)}.get(label(field_of(error, "code")))
            miss = known or (stream_error(error) if isinstance(error, dict) else _MISSING)
        return self._model.scrubbed(replace(miss, request_id=request_id), None)

    async def _try(self, call: Awaitable[T], if_not_found: str | None = None) -> T | NoReply:
        try:
            return await call
        except Exception as error:
            miss = self._model.scrubbed(classify(error), request_behind(error))
        if if_not_found and miss.http_status in (404, 405):
            return replace(miss, cause=NoReplyCause.UNAVAILABLE, message=if_not_found)
        return miss


def _id_of(made: Any) -> str | NoReply:
    if isinstance(made, NoReply):
        return made
    id = getattr(made, "id", None)
    return str(id) if is_name(id) else NoReply(NoReplyCause.TRANSIENT, "The reply has no id.")


def _miss_of(outcome: object) -> NoReply | None:
    return outcome if isinstance(outcome, NoReply) else None


def _unless_gone(outcome: object) -> NoReply | None:
    return outcome if isinstance(outcome, NoReply) and outcome.http_status != 404 else None
