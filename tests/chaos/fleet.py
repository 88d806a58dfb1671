"""Worker processes, and the signals that they get."""

import asyncio
import multiprocessing
import os
import signal
from multiprocessing.process import BaseProcess

from tests.chaos import app


class Fleet:
    def __init__(self, size: int, *work_arguments: object) -> None:
        # Forked from a process that has done the imports, so that a killed worker is replaced at once.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([app.__name__, "workflow.responses.model", "psycopg"])
        self._work_arguments = work_arguments
        self._workers: dict[int, BaseProcess] = {}
        self.frozen: set[int] = set()
        for _ in range(size):
            self._start()

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.kill()
            worker.join()
        self.frozen.clear()

    def running(self) -> set[int]:
        """The process ids of those that are not frozen."""
        for pid, worker in self._workers.items():
            if worker.exitcode == app.REWOUND:
                raise SystemExit(f"A false alarm: worker {pid} found the log rewound, with no restore.")
            if worker.exitcode is not None:
                raise SystemExit(f"Worker {pid} ended by itself, with the exit code {worker.exitcode}.")
        return self._workers.keys() - self.frozen

    async def until_rewound(self, seconds: float) -> None:
        """Every worker must stop by itself."""
        async with asyncio.timeout(seconds):
            while any(worker.exitcode is None for worker in self._workers.values()):
                await asyncio.sleep(0.05)
        if (codes := {worker.exitcode for worker in self._workers.values()}) != {app.REWOUND}:
            raise SystemExit(f"After the restore, the workers ended with the exit codes {codes}.")

    def kill(self, pid: int) -> None:
        worker = self._workers.pop(pid)
        worker.kill()
        worker.join()
        self._start()

    def freeze(self, pid: int, seconds: float) -> None:
        os.kill(pid, signal.SIGSTOP)
        self.frozen.add(pid)
        asyncio.get_running_loop().call_later(seconds, self._thaw, pid)

    def _thaw(self, pid: int) -> None:
        if pid in self.frozen:
            self.frozen.remove(pid)
            os.kill(pid, signal.SIGCONT)

    def _start(self) -> None:
        worker = self._context.Process(target=app.work, args=self._work_arguments, daemon=True)
        worker.start()
        self._workers[worker.pid] = worker
