"""Who is really at the keyboard. `--by` is only what they say."""

import getpass
import os
import socket
import sys

from sqlalchemy import text

from workflow.common.text import storable
from workflow.database.connections import Database


def origin(database: Database) -> str:
    """`login@host`, and on Postgres `login@host as role`."""
    place = storable(f"{_login()}@{socket.gethostname()}")
    if database.is_sqlite:
        return place
    return f"{place} as {database.read(lambda connection: connection.scalar(text('SELECT session_user')))}"


def _login() -> str:
    if sys.platform == "win32":
        return getpass.getuser()
    import pwd

    # Not `getpass`, which believes the environment.
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # a container's user may have no name
        return f"uid {os.getuid()}"
