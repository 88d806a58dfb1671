"""What each agent was last run with: its definition, and how its tools were keyed."""

from collections.abc import Mapping

from sqlalchemy import Connection, select, text

from workflow.core.errors import DefinitionError
from workflow.database.tables import events, keyed_tools
from workflow.store.decisions import Author

ACCEPT = "accept"
# How the signature of a tool with scope="task" ends. No other agent's task can meet its operations.
_WITHIN_A_TASK = " per task"

_ADD_DEFINITION = text("INSERT INTO workflow_definitions (hash, body) VALUES (:hash, :body) ON CONFLICT DO NOTHING")
_ADD_KEY = text(
    "INSERT INTO workflow_keyed_tools (agent, tool, signature) VALUES (:agent, :tool, :key) ON CONFLICT DO NOTHING"
)


def key_changes(connection: Connection, agent: str, keys: Mapping[str, str | None]) -> list[str]:
    """How `keys`, each tool's key signature today, could make an old operation look new.

    A tool that is gone stays on record, so that removing it in one deploy and adding it under another name in the
    next is seen as well. Operations belong to no agent, so a tool that is new to this one is compared with its
    namesakes in the others.
    """
    relevant = (keyed_tools.c.agent == agent) | keyed_tools.c.tool.in_(keys)
    rows = connection.execute(select(keyed_tools).where(relevant).order_by(keyed_tools.c.agent)).all()
    stored = {row.tool: row.signature for row in rows if row.agent == agent}
    changes = [
        f"the key of {tool} changed from [{signature}] to [{keys[tool] or 'none'}]"
        for tool, signature in sorted(stored.items())
        if keys.get(tool, signature) != signature
    ]
    gone = sorted(stored.keys() - keys.keys())
    new = sorted(tool for tool, signature in keys.items() if signature and tool not in stored)
    if gone and new:
        changes.append(f"{', '.join(gone)} may have been renamed to {', '.join(new)}")
    for tool in new:
        namesakes = {row.signature: row.agent for row in rows if row.tool == tool}
        shared = [signature for signature in namesakes if not signature.endswith(_WITHIN_A_TASK)]
        if shared and keys[tool] not in namesakes:
            changes.append(
                f"the key of {tool} is [{keys[tool]}], but was [{shared[0]}] in agent {namesakes[shared[0]]}"
            )
    return changes


def register(connection: Connection, agent: str, keys: Mapping[str, str | None], digest: str, body: str) -> None:
    if changes := key_changes(connection, agent, keys):
        raise DefinitionError(
            f"Agent {agent} is refused: {'; '.join(changes)}. Operations done before would look new, and could be "
            "done again. Undo that, or if it is meant, run: workflow accept --app APP"
        )
    _add_keys(connection, agent, keys)
    connection.execute(_ADD_DEFINITION, {"hash": digest, "body": body})


def accept(connection: Connection, agent: str, keys: Mapping[str, str | None], author: Author) -> list[str]:
    changes = key_changes(connection, agent, keys)
    if changes:
        connection.execute(keyed_tools.delete().where(keyed_tools.c.agent == agent))
        _add_keys(connection, agent, keys)
        connection.execute(events.insert().values(author.event(ACCEPT) | {"status": f"{agent}: {'; '.join(changes)}"}))
    return changes


def _add_keys(connection: Connection, agent: str, keys: Mapping[str, str | None]) -> None:
    if rows := [{"agent": agent, "tool": tool, "key": key} for tool, key in sorted(keys.items()) if key]:
        connection.execute(_ADD_KEY, rows)
