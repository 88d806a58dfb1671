"""A task's side of the Batch API: leave the request for a job, and take the result when the job has brought one."""

from functools import partial

from workflow.common.codes import Failure, NoReplyCause, Status
from workflow.common.text import dumps
from workflow.features.batch_api import job_requests
from workflow.features.batch_api.results import unpacked
from workflow.log.steps import RequestEnded, RequestSent, changed
from workflow.loop.turns import request_step, steps_for_no_reply, steps_for_reply
from workflow.responses import requests
from workflow.responses.replies import NoReply
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.runs import Stop

# What a line of a job's file holds beside the body.
_LINE_BYTES = 128


def leave_request(held: HeldTask) -> None:
    prepared, state = held.prepared, held.state
    step = request_step(
        state,
        prepared.fields,
        definition=prepared.definition,
        history_mode=prepared.agent.history,
        tool_choice=prepared.agent.first_tool_choice,
        sdk_version=prepared.sdk_version,
    )
    held.stage(changed(step, background=False, job_bytes=_LINE_BYTES + _body_bytes(held, step)))
    held.observed.awaits_job = True


def _body_bytes(held: HeldTask, step: RequestSent) -> int:
    state = held.state
    body = requests.body(
        held.prepared.fields, step, state.history, state.submission.get("instructions"), approval_forced=False
    )
    return len(dumps(body).encode()) + sum(len(dumps(item).encode()) + 1 for item in state.history.outbox)


async def collect(held: HeldTask, request: RequestSent) -> None:
    state, prepared = held.state, held.prepared
    await held.commit_news()
    found = await held.store.read_async(
        partial(job_requests.read_result, id=job_requests.id_of(state.task_id, request))
    )
    if found and found.result is None:
        held.observed.awaits_job = True
        return
    result = (
        unpacked(found.result) if found and found.result else NoReply(NoReplyCause.LOST, "The request is in no job.")
    )
    end: RequestEnded
    if isinstance(result, NoReply):
        end, following = steps_for_no_reply(state, result, held.now(), prepared.fields)
        if result.cause is NoReplyCause.UNAVAILABLE:
            held.run.stop(Stop(Failure.MODEL_UNAVAILABLE, held.journal.masker.text(result.message)))
    else:
        # After a deploy, the response may answer a request that offered other tools.
        offered, now = prepared.agent.tools if request.definition == prepared.definition else None, held.now()
        cost = prepared.routes[0].prices.cost(result, request.at, batched=True) if prepared.routes else None
        end, following = steps_for_reply(state, result, now, offered, cost, prepared.fields)
        held.run.spend((end.input_tokens or 0) + (end.output_tokens or 0))
    held.stage(changed(end, job=found and found.job_id), *(() if state.status is Status.CANCELLED else following))
