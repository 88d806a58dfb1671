"""A task's side of the Batch API: leave the request for a job, and take the result when the job has brought one."""

from collections.abc import AsyncIterator
from functools import partial
from typing import cast

from workflow.common.codes import Failure, NoReplyCause, WaitReason
from workflow.common.text import dumps
from workflow.features.batch_api import job_requests
from workflow.features.batch_api.job_requests import unpacked
from workflow.log.steps import RequestSent, ResponseReceived, changed
from workflow.loop.actions import Wait, Write
from workflow.responses import requests
from workflow.responses.replies import ModelReply, NoReply
from workflow.runtime.claimed import ClaimedTask
from workflow.runtime.deliveries import next_request, steps_for
from workflow.runtime.runs import Stop
from workflow.runtime.seams import Delivery

# What a line of a job's file holds beside the body.
_LINE_BYTES = 128
_IN_NO_JOB = NoReply(NoReplyCause.LOST, "The request is in no job.")
_AWAITS_JOB = Wait(WaitReason.JOB, awaits="its response from the Batch API")


class JobDelivery(Delivery):
    def __init__(self, task: ClaimedTask) -> None:
        self._task = task

    async def open(self) -> AsyncIterator[Write]:
        task, step = self._task, next_request(self._task)
        yield Write([changed(step, background=False, job_bytes=_LINE_BYTES + self._body_bytes(step))])
        yield Write((), parts=[job_requests.RequestRow(cast(RequestSent, task.state.request))])
        task.observed.collect_later = _AWAITS_JOB

    def _body_bytes(self, step: RequestSent) -> int:
        state, fields = self._task.state, self._task.prepared.fields
        body = requests.body(fields, step, state.history, state.submission.get("instructions"), approval_forced=False)
        return len(dumps(body).encode()) + sum(len(dumps(item).encode()) + 1 for item in state.history.outbox)

    async def collect(self, request: RequestSent) -> Write | None:
        task, routes = self._task, self._task.prepared.routes
        id = job_requests.id_of(task.state.task_id, request)
        found = await task.store.read_async(partial(job_requests.read_result, id=id))
        if found and found.result is None:
            task.observed.collect_later = _AWAITS_JOB
            return None
        result = unpacked(found.result) if found and found.result else _IN_NO_JOB
        is_priced = routes and not isinstance(result, NoReply)
        cost = routes[0].prices.cost(cast(ModelReply, result), request.at, batched=True) if is_priced else None
        end, following = steps_for(task, result, cost)
        if isinstance(end, ResponseReceived):
            task.run.spend(end.tokens)
        elif isinstance(result, NoReply) and result.cause is NoReplyCause.UNAVAILABLE:
            task.run.stop(Stop(Failure.MODEL_UNAVAILABLE, task.masker.text(result.message)))
        job_id = found and found.job_id
        return Write([changed(end, job=job_id), *following], parts=[job_requests.RequestRow(end)] if job_id else [])
