"""A list of task ids that takes no more memory as it grows."""

import copy
from collections.abc import Iterator
from itertools import chain
from os import SEEK_END
from tempfile import TemporaryFile
from typing import IO

from workflow.common.text import dumps, loads

IDS_IN_MEMORY = 2000


class IdSpool:
    """Each full page goes to a temporary file with no name, so a short list touches no disk."""

    def __init__(self) -> None:
        self._last_page, self._full_pages = list[str](), 0
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return self._full_pages * IDS_IN_MEMORY + len(self._last_page)

    def append(self, task_id: str) -> None:
        self._last_page.append(task_id)
        if len(self._last_page) == IDS_IN_MEMORY:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            self._file.seek(0, SEEK_END)
            self._file.write(f"{dumps(self._last_page)}\n".encode())
            self._last_page, self._full_pages = [], self._full_pages + 1

    def pages(self) -> Iterator[list[str]]:
        """One reading at a time, with no `append` meanwhile."""
        if self._file:
            self._file.seek(0)
            for line in self._file:
                yield loads(line.decode())
        if self._last_page:
            yield self._last_page

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.pages())

    def emptied(self) -> "IdSpool":
        """Move its ids to a new spool, and return that."""
        taken = copy.copy(self)
        self._last_page, self._full_pages, self._file = [], 0, None
        return taken

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._last_page, self._full_pages, self._file = [], 0, None
