"""What each agent was last run with: its definition, and how its tools were keyed."""

from collections.abc import Mapping

from sqlalchemy import Connection, select, text

from workflow.core.errors import DefinitionError
from workflow.store.decisions import Signature
from workflow.store.tables import events, keyed_tools

ACCEPT = "accept"

_ADD_DEFINITION = text("INSERT INTO workflow_definitions (hash, body) VALUES (:hash, :body) ON CONFLICT DO NOTHING")
_ADD_KEY = text(
    "INSERT INTO workflow_keyed_tools (agent, tool, signature) VALUES (:agent, :tool, :key) ON CONFLICT DO NOTHING"
)


def key_changes(connection: Connection, agent: str, keys: Mapping[str, str | None]) -> list[str]:
    """How `keys`, each tool's key signature today, could make an old operation look new.

    A tool that is gone stays on record, so that removing it in one deploy and adding it under another name in the
    next is seen as well.
    """
    rows = connection.execute(select(keyed_tools.c.tool, keyed_tools.c.signature).where(keyed_tools.c.agent == agent))
    stored = {row.tool: row.signature for row in rows.all()}
    changes = [
        f"the key of {tool} changed from [{signature}] to [{keys[tool] or 'none'}]"
        for tool, signature in sorted(stored.items())
        if keys.get(tool, signature) != signature
    ]
    gone = sorted(stored.keys() - keys.keys())
    new = sorted(tool for tool, signature in keys.items() if signature and tool not in stored)
    if gone and new:
        changes.append(f"{', '.join(gone)} may have been renamed to {', '.join(new)}")
    return changes


def register(connection: Connection, agent: str, keys: Mapping[str, str | None], digest: str, body: str) -> None:
    if changes := key_changes(connection, agent, keys):
        raise DefinitionError(
            f"Agent {agent} is refused: {'; '.join(changes)}. Operations done before would look new, and could be "
            "done again. Undo that, or if it is meant, run: workflow accept --app APP"
        )
    _add_keys(connection, agent, keys)
    connection.execute(_ADD_DEFINITION, {"hash": digest, "body": body})


def accept(connection: Connection, agent: str, keys: Mapping[str, str | None], signature: Signature) -> list[str]:
    changes = key_changes(connection, agent, keys)
    if changes:
        connection.execute(keyed_tools.delete().where(keyed_tools.c.agent == agent))
        _add_keys(connection, agent, keys)
        connection.execute(
            events.insert().values(signature.event(ACCEPT) | {"status": f"{agent}: {'; '.join(changes)}"})
        )
    return changes


def _add_keys(connection: Connection, agent: str, keys: Mapping[str, str | None]) -> None:
    if rows := [{"agent": agent, "tool": tool, "key": key} for tool, key in sorted(keys.items()) if key]:
        connection.execute(_ADD_KEY, rows)
