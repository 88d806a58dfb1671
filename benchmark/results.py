"""The results file: every sample of each section, with the machine and the versions it came from."""

import json
import os
import platform
import sqlite3
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

PACKAGES = ("responses-workflow", "openai", "dbos", "langgraph", "absurd-sdk")


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def replace(self, section: str, rows: list[dict[str, Any]], postgres: str | None) -> None:
        """A section is replaced whole, so that no ratio mixes two runs."""
        versions = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
        versions |= {"Postgres": postgres} if postgres else {}
        for name in PACKAGES:
            with suppress(PackageNotFoundError):  # a run of ours alone needs no peer
                versions[name] = version(name)
        self.sections[section] = {
            "at": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores",
            "versions": versions,
            "rows": rows,
        }
        self.path.write_text(json.dumps(self.sections, indent=1) + "\n")

    def rows(self, section: str) -> list[dict[str, Any]]:
        return list(self.sections.get(section, {}).get("rows", []))

    def samples(self, section: str, entrant: str, figure: str, case: str = "") -> list[float]:
        return [row[figure] for row in self.rows(section) if (row["entrant"], row["case"]) == (entrant, case)]
