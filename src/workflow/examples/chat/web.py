"""The chat's web process. It runs no task, needs no API key, and can be restarted at any moment.

    export CHAT_STAFF="ana:PASSWORD ben:PASSWORD" CHAT_WEBHOOK_SECRET=... WORKFLOW_DATABASE_URL=...
    uvicorn workflow.examples.chat.web:app

A random cookie stands in for your customers' login, and the browser's password prompt for that of your staff.
"""

import hmac
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID, uuid4

from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBasic
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field, ValidationError

from workflow import (
    AsyncEngine,
    DecisionRefused,
    Discarded,
    Finished,
    InputError,
    NotFound,
    StepStored,
    Task,
    TaskConflict,
    TextDelta,
)
from workflow.examples.chat.support import agent
from workflow.examples.payments import Refund
from workflow.ui import desk

_HERE = Path(__file__).parent
_HTTP_STATUS = {NotFound: 404, TaskConflict: 409, DecisionRefused: 409, InputError: 400}  # subclasses first


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    secrets = {"staff": os.environ["CHAT_STAFF"].split(), "webhook_secret": os.environ["CHAT_WEBHOOK_SECRET"]}
    async with AsyncEngine([agent], masked=True) as engine:
        yield {"engine": engine, **secrets}


async def refusal(request: Request, error: Exception) -> Response:
    """The error's own words name the database and its commands, so they are not for a visitor."""
    status = next(status for kind, status in _HTTP_STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": type(error).__name__}, status)


app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=dict.fromkeys(_HTTP_STATUS, refusal))


async def engine_of(request: Request) -> AsyncEngine:
    engine: AsyncEngine = request.state.engine
    return engine


SharedEngine = Annotated[AsyncEngine, Depends(engine_of)]
Visitor = Annotated[UUID, Cookie()]


class Message(BaseModel):
    text: str = Field(max_length=10_000)


@app.get("/")
async def chat_page(visitor: Annotated[UUID | None, Cookie()] = None) -> Response:
    page = FileResponse(_HERE / "chat.html", headers={"Cache-Control": "no-store"})
    page.set_cookie("visitor", str(visitor or uuid4()), httponly=True, samesite="lax")
    return page


@app.get("/messages")
async def message_ids(engine: SharedEngine, visitor: Visitor) -> list[str]:
    return await engine.ids(thread=thread_of(visitor))


@app.put("/messages/{id}")
async def send(engine: SharedEngine, visitor: Visitor, id: UUID, message: Message) -> dict[str, Any]:
    """The browser makes the id, so a message that it sends twice is one task."""
    thread = thread_of(visitor)
    return shown(await engine.submit(agent, message.text, id=str(id), thread=thread, context={"thread": thread}))


async def own_task(engine: SharedEngine, visitor: Visitor, id: str) -> Task:
    """Refuses another visitor's message. As a dependency, it does so before a stream's headers are sent."""
    task = await engine.get(id)
    if task.thread != thread_of(visitor):
        raise NotFound(id)
    return task


OwnTask = Annotated[Task, Depends(own_task)]


@app.get("/messages/{id}")
async def read(task: OwnTask) -> dict[str, Any]:
    return shown(task)


@app.get("/messages/{id}/events", response_class=EventSourceResponse)
async def events(
    engine: SharedEngine, task: OwnTask, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterable[ServerSentEvent]:
    async with aclosing(engine.watch(task.id, after=last_event_id)) as watched:
        async for event in watched:
            match event:
                case TextDelta(text):
                    yield ServerSentEvent(event="text", data=text)
                case Discarded():
                    yield ServerSentEvent(event="discarded", data=True)
                case StepStored():  # its content is not for the customer
                    yield ServerSentEvent(event="step", id=str(event.seq), data=event.kind, retry=500)
                case Finished(ended):
                    yield ServerSentEvent(event="finished", data=shown(ended))


async def member_of_staff(request: Request) -> str:
    """The name that the desk logs decisions under. Raises for anyone else, so the browser asks for a password."""
    login = HTTPBasic(realm="Staff")
    if given := await login(request):
        pair = f"{given.username}:{given.password}".encode()
        if any(hmac.compare_digest(pair, known.encode()) for known in request.state.staff):
            return given.username
    raise HTTPException(401, "Sign in as a member of staff.", login.make_authenticate_headers())


app.mount("/desk", desk(user=member_of_staff, may=lambda user, action, task: True))


@app.post("/webhooks/payments")
async def refund_confirmed(engine: SharedEngine, request: Request, signature: Annotated[str, Header()] = "") -> None:
    body = await request.body()
    if not hmac.compare_digest(signature.encode(), sign(request.state.webhook_secret, body).encode()):
        raise HTTPException(403, "The signature does not match.")
    try:
        refund = Refund.model_validate_json(body)
    except ValidationError:
        raise HTTPException(400, "The body is not a refund.") from None
    await engine.deliver(refund.reference, result=None, by="payments")  # a second delivery changes nothing


def sign(secret: str, body: bytes) -> str:
    return hmac.digest(secret.encode(), body, "sha256").hex()


def thread_of(visitor: UUID) -> str:
    """The name of a visitor's thread.

    It is not the cookie itself, which would let anyone who reads the log into the chat.
    """
    return f"chat-{sign('thread', visitor.bytes)[:24]}"


def shown(task: Task) -> dict[str, Any]:
    """What the customer may see of a message. One that they did not write is news of a refund."""
    words = {"news": task.input[0]["content"]} if isinstance(task.input, list) else {"question": task.input}
    return {"id": task.id, **words, "status": task.status, "answer": task.answer, "erased": task.erased}
