"""Answers questions from deployment documents, and checks each answer against what was really retrieved.

    export OPENAI_API_KEY=...
    workflow db upgrade
    workflow run --app workflow.examples.documents "How do I start the ASGI server?"

The task's context says what it may read: --context '{"allowed_documents": ["asgi-deploy", "reverse-proxy"]}'.
"""

from typing import Any

from pydantic import BaseModel

from workflow import Agent, InvalidAnswer, Task, ToolContext, ToolError, tool

DOCUMENTS: dict[str, dict[str, Any]] = {
    "asgi-deploy": {
        "revision": "r3",
        "runtime": "ASGI",
        "command": "daphne -b 127.0.0.1 -p 8000 project.asgi:application",
    },
    "reverse-proxy": {"revision": "r2", "upstream": "127.0.0.1:8000", "websocket": True},
}
# What a task may read when its context does not say.
PUBLIC_DOCUMENTS = ["asgi-deploy"]


@tool(effect="read")
def lookup_document(ctx: ToolContext, document_id: str) -> dict[str, Any]:
    """Read a deployment document.

    Args:
        document_id: The document's exact id.
    """
    allowed = set(ctx.context.get("allowed_documents", PUBLIC_DOCUMENTS))
    # One error for both, so that nobody can find out which documents exist by asking for them.
    if document_id not in allowed or document_id not in DOCUMENTS:
        raise ToolError("DOCUMENT_NOT_AVAILABLE", "This document is not available.")
    return {"document_id": document_id, **DOCUMENTS[document_id]}


class Source(BaseModel):
    document_id: str
    revision: str


class Answer(BaseModel):
    summary: str
    sources: list[Source]
    command: str | None


def check_sources(answer: Answer, task: Task) -> None:
    """The schema only settles an answer's shape. Its facts are checked here, against the log."""
    results = [call.envelope["data"] for call in task.calls if call.envelope and call.envelope["ok"]]
    retrieved = {document["document_id"]: document for document in results}
    if not answer.sources:
        raise InvalidAnswer("Give at least one source.")
    for source in answer.sources:
        if source.document_id not in retrieved:
            raise InvalidAnswer(f"{source.document_id} was not retrieved, so it cannot be a source.")
        if source.revision != (revision := retrieved[source.document_id]["revision"]):
            raise InvalidAnswer(f"The revision of {source.document_id} is {revision}, not {source.revision}.")
    commands = {retrieved[source.document_id].get("command") for source in answer.sources}
    if answer.command is not None and answer.command not in commands:
        raise InvalidAnswer("The command is in none of the sources. Copy it exactly, or give null.")


agent = Agent(
    name="documents",
    instructions=(
        "Answer from the deployment documents alone, in the language of the question. "
        "Their ids are asgi-deploy and reverse-proxy; you may be refused some. Say so when you are. "
        "List each document that you used, with its revision. "
        "Copy a command exactly as the document has it, or give null if the question needs none."
    ),
    tools=[lookup_document],
    first_tool_choice="required",
    max_turns=4,
    answer=Answer,
    validator=check_sources,
)
