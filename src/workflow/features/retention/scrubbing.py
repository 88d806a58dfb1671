"""Removes erased and pruned bytes from SQLite's files.

The old pages stay in the file until a checkpoint, and in the write-ahead log until that is cut to nothing.
"""

import logging
import time
from functools import partial

from sqlalchemy import Connection

from workflow.database.connections import Database

# A reader that began before the erasure keeps the old pages in use. Few reports take this long.
_PATIENCE_SECONDS = 30.0
_PAUSE_SECONDS = 0.2
# Truncating holds writers off while it waits for readers. A worker's own reads take less than this.
_TRUNCATE_WAIT_MS = 50

logger = logging.getLogger("workflow")


def scrub(database: Database) -> None:
    """Logs a warning if a reader keeps the bytes there. One that replicates the log may never let go."""
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while database.is_sqlite and database.read(partial(_checkpoint_is_blocked, database)):
        if time.monotonic() > give_up_at:
            logger.warning(
                "No query can read the removed content now, but its bytes are still in the files of %s. Another "
                "program is reading them: a long query, or a replicator such as Litestream, whose replicas keep the "
                "content too. To clear the files, stop that program and run the same command again.",
                database,
            )
            return
        time.sleep(_PAUSE_SECONDS)


def _checkpoint_is_blocked(database: Database, connection: Connection) -> bool:
    usual_wait_ms = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    connection.exec_driver_sql(f"PRAGMA busy_timeout={_TRUNCATE_WAIT_MS}").close()
    try:
        with database.write_turn():
            return bool(connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0])
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout={usual_wait_ms}").close()
