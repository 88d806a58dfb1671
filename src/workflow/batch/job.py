"""A checked file and the agent that runs it, set against the log. Everything here blocks, and works page by page.

The file's digest is stored before any of its tasks. So whenever some of its rows are in the log, the same file is
recognised, and a rerun after a kill is never taken for another file that overlaps.
"""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, Self

from workflow.batch.cells import BadLine, quoted
from workflow.batch.files import Problems
from workflow.batch.output import check_output
from workflow.batch.rows import Row, read_file
from workflow.batch.summary import BatchSummary
from workflow.core.codes import FINISHED, Status
from workflow.core.errors import InputError
from workflow.core.text import loads
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.loop.task import Task
from workflow.runtime.submission import Submission, submission
from workflow.store import batches, tasks
from workflow.store.tasks import TaskRow

# Enough to see that the template and the columns are read as meant.
_INPUTS_SHOWN = 5
_REWRITTEN = (
    "A spreadsheet may have rewritten numbers or dates, or a column or the template has changed.\n"
    "  To finish that job, use its file and template as they were, or run: workflow resume\n"
    "  To run a few new or corrected rows, put them in a file of their own, with a new --prefix.\n"
    "  If it is a new job, and every row should run, add a new --prefix."
)


class Job:
    """Making one checks the whole file and the output's path, and touches no database. Use it in `with`."""

    def __init__(
        self,
        agent: Agent,
        path: str | os.PathLike[str],
        *,
        output: str | os.PathLike[str] | None = None,
        template: str | None = None,
        id_column: str | None = None,
        prefix: str = "",
    ) -> None:
        self.agent, self.path, self.output, self.prefix = agent, path, output, prefix
        if output is not None:
            check_output(output, path)
        self.rows = read_file(path, template=template, id_column=id_column, prefix=prefix, check=self._submission)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rows.close()

    def survey(self, store: Store | None, *, continue_: bool) -> BatchSummary:
        """How the rows stand in the log, if there is one. Raises InputError where running them could do harm."""
        summary = BatchSummary(len(self.rows), new=len(self.rows))
        if store is None:
            return summary
        problems = Problems(self.path)
        for page in self.rows.pages(tasks.PAGE):
            stored = _stored(store, [row.id for row in page])
            for row in page:
                if task := stored.get(row.id):
                    summary.new -= 1
                    summary.already_done += task.status in FINISHED
                    summary.count(task)
                    if task.fingerprint != self._submission(row).fingerprint:
                        problems.add(BadLine(row.line, self._conflict(task)))
        problems.raise_if_any()
        # Read last, so that a twin of this command that began meanwhile is known by its digest too.
        digest, rough = self.rows.digest, self.rows.rough_digest
        earlier = store.read(lambda connection: batches.related(connection, self.prefix, digest, rough))
        if digest not in earlier:
            if earlier and summary.new:
                raise InputError(self._look_alike(summary, min(earlier.values())))
            self._refuse_stand_ins(store)
            if summary.new < summary.rows and not (self.rows.has_ids or continue_):
                raise InputError(self._overlap(summary))
        return summary

    def first_inputs(self) -> dict[str, Any]:
        steps = {row.id: self._submission(row).queued("", 0).steps[0] for row in islice(self.rows, _INPUTS_SHOWN)}
        return {id: loads(step.masked or step.content or "")["input"] for id, step in steps.items()}

    def submit(self, store: Store) -> Iterator[int]:
        """Store the rows that the log lacks, one commit to a page. Yields the size of each page."""
        prefix, digest, rough, now = self.prefix, self.rows.digest, self.rows.rough_digest, store.clock.now()
        sample = self.rows.sample
        store.write(lambda connection: batches.record(connection, prefix, digest, rough, sample, now)).result()
        for page in self.rows.pages(tasks.PAGE):
            # Compared again, since another process may have taken an id after the survey.
            new = {row.id: self._submission(row) for row in page}
            stored = _stored(store, list(new))
            me, now = store.writer.id, store.clock.now()
            if appends := [each.queued(me, now) for id, each in new.items() if id not in stored]:
                stored |= store.write(partial(batches.queue, appends=appends)).result()
            for id, task in stored.items():
                new[id].check_same(task)
            yield len(page)

    def pages(self, store: Store) -> Iterator[list[TaskRow]]:
        """The submitted tasks' rows, in the file's order."""
        for page in self.rows.pages(tasks.PAGE):
            stored = _stored(store, [row.id for row in page])
            yield [stored[row.id] for row in page]

    def results(self, store: Store, summary: BatchSummary | None = None) -> Iterator[Task]:
        """The tasks, masked and in the file's order. `summary` counts them from the same reading."""
        for page in self.pages(store):
            for log in store.read(partial(tasks.read_logs, rows=page, masked=True)):
                if summary:
                    summary.count(log.row)
                yield Task.of(log.state(), Status(log.row.status))

    def _submission(self, row: Row) -> Submission:
        return submission(self.agent, row.input, id=row.id, tenant=row.tenant, context=row.context)

    def _refuse_stand_ins(self, store: Store) -> None:
        for sample in store.read(lambda connection: batches.samples(connection, self.prefix)):
            found = sorted(self.rows.stand_ins(sample))
            stored = _stored(store, [id for _, *ids in found for id in ids]) if found else {}
            for line, id, earlier_id in found:
                if earlier_id in stored and id not in stored:
                    raise InputError(
                        f"Line {line} of {self.path} looks like the task {quoted(earlier_id)} of an earlier file. It "
                        f"would run a second time, as may other rows, so nothing was run. {_REWRITTEN}"
                    )

    def _conflict(self, task: TaskRow) -> str:
        if task.agent != self.agent.name:
            return f"the id {quoted(task.id)} belongs to a task of the agent {task.agent}. Give this job a --prefix."
        return (
            f"the id {quoted(task.id)} belongs to a task with another input, tenant or context. "
            "Put the row back as it was, or if it is new work, give it a new id or the job a --prefix."
        )

    def _overlap(self, summary: BatchSummary) -> str:
        return (
            f"{self.path} has no ids, and an earlier file had {summary.rows - summary.new:,} of its {summary.rows:,} "
            "rows, so nothing was run.\n"
            f"  If it is more of the same job, add --continue: only the other {summary.new:,} become new tasks.\n"
            "  If it is a new job, and every row should run, add a new --prefix."
        )

    def _look_alike(self, summary: BatchSummary, first_run_at: float) -> str:
        when = datetime.fromtimestamp(first_run_at, UTC)
        return (
            f"{self.path} looks like the file that was first run at {when:%Y-%m-%d %H:%M} UTC, but {summary.new:,} of "
            f"its {summary.rows:,} rows would run a second time, with or without --continue, so nothing was run. "
            f"{_REWRITTEN}"
        )


def _stored(store: Store, ids: Sequence[str]) -> dict[str, TaskRow]:
    return store.read(lambda connection: tasks.read_rows(connection, ids))
