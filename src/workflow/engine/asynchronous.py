"""`AsyncEngine`: runs tasks on the caller's event loop."""

import asyncio
import inspect
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack

from workflow.batch.job import Job
from workflow.batch.rows import RowOptions, Rows
from workflow.batch.summary import BatchProgress, BatchSummary
from workflow.core.clock import Clock
from workflow.core.codes import FINISHED, WaitReason
from workflow.core.commands import command_line
from workflow.core.defaults import DEFAULT_CONCURRENCY, DEFAULT_LEASE_SECONDS
from workflow.core.errors import InputError
from workflow.core.text import dumps
from workflow.core.threads import helper_threads
from workflow.database import queue
from workflow.database.store import Store
from workflow.database.writer import Probe
from workflow.definition.agent import Agent, check_agents
from workflow.engine import batching, rehearsing
from workflow.engine.app import App, app_names
from workflow.engine.batch_control import settings_of
from workflow.engine.files import with_files
from workflow.engine.operator import Operator, operator_over
from workflow.engine.records import Filters, Records
from workflow.engine.watching import Watchers
from workflow.ledger.storage import read_operation
from workflow.log.steps import changed
from workflow.loop.decisions import operations_of
from workflow.loop.follow_ups import UNDO_NOTE, left_open, left_unknown
from workflow.loop.state import State
from workflow.loop.task import Answer, Task
from workflow.loop.watching.events import Event, Finished
from workflow.runtime.forecast import Forecast
from workflow.runtime.resources import Resources
from workflow.runtime.runs import Run, Stop, check_positive
from workflow.runtime.submission import Input, Submission, start_time, submission
from workflow.runtime.worker import Worker
from workflow.store import threads
from workflow.store.appends import Appended, append_all
from workflow.store.family import news_of_undos
from workflow.store.tasks import Log, TaskRow

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("workflow")


class EngineOptions(TypedDict, total=False):
    lease: float  # seconds
    requests_per_minute: float | None
    tokens_per_minute: float | None
    masked: bool  # hide sensitive values in the tasks returned; answers are then plain JSON
    set_up: bool  # create the log in an empty database whose URL was given; True by default
    clock: Clock
    probe: Probe  # for the crash harness


class TaskOptions(TypedDict, total=False):
    id: str | None
    tenant: str | None
    context: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    files: Sequence[str | os.PathLike[str]]
    follows: str | None  # the id of a finished task whose history this one continues
    thread: str | None  # its tasks run one at a time, in order, each following the one before
    instructions: str | None  # in place of the agent's
    priority: int  # workers take higher ones first
    not_before: datetime | timedelta | None
    model: str | None  # likewise


def _threaded(
    method: Callable[Concatenate[Operator, P], T],
) -> Callable[Concatenate["AsyncEngine", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(engine: "AsyncEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await helper_threads.call(method, engine.operator, *args, **kwargs)

    return call


class AsyncEngine:
    """`database` is a URL; without one, WORKFLOW_DATABASE_URL, or an existing ./workflow.db."""

    def __init__(self, agents: Iterable[Agent], database: str | None = None, **options: Unpack[EngineOptions]) -> None:
        _check_names(options, EngineOptions)
        self.agents = check_agents(agents)
        lease = options.get("lease", DEFAULT_LEASE_SECONDS)
        rates = options.get("requests_per_minute"), options.get("tokens_per_minute")
        check_positive(lease=lease, requests_per_minute=rates[0], tokens_per_minute=rates[1])
        self._rates = rates
        self._masked = options.get("masked", False)
        self.store = Store(
            database,
            runs_tasks=True,
            set_up=options.get("set_up", True),
            apps=app_names(self.agents.values()),
            lease_seconds=lease,
            clock=options.get("clock"),
            probe=options.get("probe"),
        )
        self._records = Records(self.store, self.agents, masked=self._masked)
        self.operator, self.app = operator_over(self._records), App(self._records)
        self._worker = Worker(Resources(self.store, self.agents, *rates))
        self.deploys = self._worker.resources.deploys
        self.run_job = partial(batching.run_job, self._worker, self._records)
        self._watchers = Watchers(self._records)
        self._outlasting: dict[str, asyncio.Task[Task]] = {}  # waits that may outlast their timeout, by task id
        self._loop: asyncio.AbstractEventLoop | None = None
        self.last_stop: Stop | None = None  # why the latest resume, batch or work ended early, if it did

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit | asyncio.CancelledError):
            self.stop()
        await self.close()

    async def close(self) -> None:
        """Stop, let running tools finish and be recorded, and give up the lease."""
        if self.store.database.is_inherited:
            return
        try:
            self._worker.stop()
            await self._watchers.close()
            await asyncio.gather(*self._outlasting.values(), return_exceptions=True)
            await self._worker.close()
        finally:
            await helper_threads.call(self.operator.close)

    async def prepare(self) -> None:
        """Check the database, the API key and the tools' keys, and enter the lifespans. The first use does this too."""
        await self._open()
        for name in self.agents:
            await self._worker.resources.prepared(name)

    def stop(self) -> None:
        """Start nothing new, in any run, from now on. Each call returns once its running tools are recorded."""
        self.store.database.hurry()
        self._worker.stop()

    get = _threaded(Operator.get)
    get_many = _threaded(Operator.get_many)
    ids = _threaded(Operator.ids)
    counts = _threaded(Operator.counts)
    stats = _threaded(Operator.stats)
    batches = _threaded(Operator.batches)
    pause = _threaded(Operator.pause)
    unpause = _threaded(Operator.unpause)
    unknown_operations = _threaded(Operator.unknown_operations)
    approve = _threaded(Operator.approve)
    deny = _threaded(Operator.deny)
    retry = _threaded(Operator.retry)
    resolve = _threaded(Operator.resolve)
    deliver = _threaded(Operator.deliver)
    undo = _threaded(Operator.undo)
    recover = _threaded(Operator.recover)
    audit = _threaded(Operator.audit)
    verify = _threaded(Operator.verify)
    seal = _threaded(Operator.seal)
    timeline = _threaded(Operator.timeline)
    request_body = _threaded(Operator.request_body)
    erase = _threaded(Operator.erase)
    prune = _threaded(Operator.prune)

    async def accept(self, agent: Agent | str, *, by: str | None = None, reason: str | None = None) -> list[str]:
        """Let an agent run although its keyed tools were renamed, dropped or keyed anew. Returns the changes."""
        known = self.app.agent(agent)
        await self._open()
        return await self.deploys.accept(known, self._records.author(by, reason))

    async def run(self, agent: Agent[Answer] | str, input: Input, **options: Unpack[TaskOptions]) -> Task[Answer]:
        """Run a task until it finishes or needs a person. With the same id and submission, it is the same task."""
        return await self._run(Run(many=False), await self._submission(agent, input, options))

    async def stream(self, agent: Agent | str, input: Input, **options: Unpack[TaskOptions]) -> AsyncGenerator[Event]:
        """Like `run`, yielding events as they happen. Leaving early stops the task, which stays resumable."""
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        new = await self._submission(agent, input, options)
        running = asyncio.create_task(self._run(Run(many=False, listener=events.put_nowait), new))
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            yield Finished(running.result())
        finally:
            running.cancel()

    async def watch(self, id: str, *, after: int = 0) -> AsyncGenerator[Event]:
        """Yield a task's events after the step `after`, wherever it runs, until it has ended. Runs nothing."""
        await self._open()
        async with aclosing(self._watchers.watch(id, after)) as events:
            async for event in events:
                yield event

    async def submit(self, agent: Agent[Answer] | str, input: Input, **options: Unpack[TaskOptions]) -> Task[Answer]:
        """Store a task for a worker or a resume to run."""
        new = await self._submission(agent, input, options)
        stored = self._enqueue(new)
        hinted = self.store.write_async(queue.notify)
        if (await asyncio.gather(stored, hinted))[0] is Appended.FENCED:
            new.check_same(await self._row(new.id))
        return await self.get(new.id)

    async def wait(self, id: str, *, timeout: float | None = None) -> Task:
        """Wait until a task finishes or needs a person, running it here if its agent is loaded and nobody holds it.

        After `timeout` seconds, returns the task as it stands. The engine goes on with it until it is closed.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InputError(f"timeout must be a number of seconds, zero or more, not {timeout!r}.")
        await self._open()
        row = await self._row(id)
        if timeout is None:
            return await self._wait(row)
        # Stopping at each timeout would abandon, and pay again for, every response that is slower than the polling.
        if id not in self._outlasting:
            self._outlasting[id] = asyncio.create_task(self._wait(row))
            self._outlasting[id].add_done_callback(lambda _: self._outlasting.pop(id))
        done, _ = await asyncio.wait([self._outlasting[id]], timeout=timeout)
        return done.pop().result() if done else await self.get(id)

    async def cancel(
        self, id: str, *, undo: bool = False, by: str | None = None, reason: str | None = None, dry_run: bool = False
    ) -> Task:
        """As `Operator.cancel`. If the task's agent is loaded, its background response is cancelled upstream too."""
        task = await helper_threads.call(self.operator.cancel, id, undo=undo, by=by, reason=reason, dry_run=dry_run)
        is_generating = not dry_run and task.agent in self.agents and (await self._row(id)).due_at is not None
        return await self.wait(id) if is_generating else task

    async def resume(
        self,
        ids: Sequence[str] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        token_budget: int | None = None,
        **filters: Unpack[Filters],
    ) -> list[Task]:
        """Carry on the named tasks, or every unfinished task of these agents that no live worker holds."""
        tasks = self.resuming(ids, concurrency=concurrency, token_budget=token_budget, **filters)
        return sorted([task async for task in tasks], key=lambda task: (task.created_at, task.id))

    async def resuming(
        self,
        ids: Sequence[str] | None = None,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        token_budget: int | None = None,
        **filters: Unpack[Filters],
    ) -> AsyncGenerator[Task]:
        """Like `resume`, yielding each task as it comes to rest, in flat memory."""
        check_positive(concurrency=concurrency, token_budget=token_budget)
        await self._open()
        pages = await helper_threads.call(self.app.resumable, ids, filters)
        await self._worker.watcher.sweep()
        finished: list[str] = []

        async def unheld() -> AsyncIterator[str]:
            while page := await helper_threads.call(next, pages, None):
                await self._worker.unblock(page)
                for row in page:
                    if self._worker.is_done_with(row):
                        finished.append(row.id)
                    elif row.agent in self.agents and (ids is not None or row.worker is None):
                        await self._worker.resources.prepared(row.agent)
                        yield row.id

        async with self._worker.running(Run(many=True, token_budget=token_budget)) as run:
            async with aclosing(self._worker.carry_all(run, unheld(), concurrency)) as results:
                async for carried in results:
                    if carried.final:
                        yield await self._result(carried.task_id, carried.state)
            self.last_stop = run.stopped
        for task in await self.get_many(finished):
            yield task

    async def forecast(self, ids: Sequence[str] | None = None, **filters: Unpack[Filters]) -> list[Forecast]:
        """What `resume` would do. Changes nothing."""
        return await helper_threads.call(lambda: list(self.app.forecast(ids, filters)))

    async def batch(
        self,
        agent: Agent | str,
        path: Rows,
        *,
        output: str | os.PathLike[str] | None = None,
        continue_: bool = False,
        allow_repeats: bool = False,
        limit: int | None = None,
        rehearse: bool = False,
        redo: Iterable[str] = (),
        redo_changed: bool = False,
        name: str | None = None,
        priority: int = 0,
        concurrency: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        token_budget: int | None = None,
        max_cost: float | None = None,
        delivery: Literal["batch", "direct"] | None = None,
        submit_only: bool = False,
        dry_run: bool = False,
        on_progress: Callable[[BatchProgress], object] | None = None,
        **options: Unpack[RowOptions],
    ) -> BatchSummary:
        """Run one task for each row of a file, an iterable of mappings or a DataFrame. No row runs twice.

        Whatever goes wrong, call it again. Rows that are bad or ambiguous raise InputError, with nothing changed.
        `on_progress` is called twice a second, on the event loop.
        """
        settings = settings_of(
            path,
            options.get("prefix", ""),
            name=name,
            priority=priority,
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            token_budget=token_budget,
            max_cost=max_cost,
            delivery=delivery,
        )
        known = self.app.agent(agent)
        if rehearse and (dry_run or submit_only):
            raise InputError("A rehearsal runs the model, and stores nothing. Leave out dry_run and submit_only.")
        job = await helper_threads.call(
            Job,
            known,
            path,
            output=output,
            continue_=continue_,
            allow_repeats=allow_repeats,
            limit=limit,
            rehearse=rehearse,
            redo=redo,
            redo_changed=redo_changed,
            **options,
        )
        with job:
            if dry_run:
                return await helper_threads.call(batching.preview, self.store, job)
            if rehearse:
                async with self._worker.running(Run(many=True, token_budget=token_budget)) as run:
                    return await rehearsing.rehearse(self.store, job, run, settings, self._rates)
            await self._open()
            summary = await self.run_job(
                job,
                settings,
                submit_only=submit_only,
                on_progress=on_progress,
            )
        self.last_stop = summary.stop
        return summary

    async def work(
        self,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        until_idle: bool = False,
        token_budget: int | None = None,
        on_task: Callable[[Task], object] | None = None,
    ) -> None:
        """Run these agents' tasks as they become due, until `stop`. `on_task` hears of each that ends or blocks."""
        check_positive(concurrency=concurrency, token_budget=token_budget)
        await self.prepare()

        async def on_end(state: State) -> None:
            if on_task is None:
                return
            task = await self._result(state.task_id, state)
            try:
                if inspect.isawaitable(told := on_task(task)):
                    await told
            except Exception:
                logger.exception("on_task raised for task %s. Its outcome is stored, and the work goes on.", task.id)

        async with self._worker.running(Run(many=True, token_budget=token_budget)) as run:
            run.standing = not (until_idle or token_budget)
            await self._worker.work(run, list(self.agents), concurrency, on_end, until_idle=until_idle)
        self.last_stop = run.stopped

    async def _open(self) -> None:
        self.store.database.check_process()
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise InputError("This engine belongs to another event loop. Open one in each asyncio.run, or use Engine.")
        if not self.store.is_open:
            await helper_threads.call(self.store.open)

    async def _submission(self, agent: Agent | str, input: Input, options: TaskOptions) -> Submission:
        _check_names(options, TaskOptions)
        known = self.app.agent(agent)
        await self._open()
        files, follows = options.get("files"), options.get("follows")
        if follows is not None and options.get("thread") is not None:
            raise InputError("A task in a thread follows the one before it. Leave out either follows or thread.")
        parent = None if follows is None else await self._parent(follows, options.get("tenant"))
        new = submission(
            known,
            await helper_threads.call(with_files, input, files) if files else input,
            id=options.get("id"),
            tenant=options.get("tenant"),
            context=options.get("context"),
            metadata=options.get("metadata"),
            instructions=options.get("instructions"),
            priority=options.get("priority", 0),
            not_before=start_time(options.get("not_before"), self.store.clock.now()),
            model=options.get("model"),
            thread=options.get("thread"),
            parent=(parent.row.id, parent.row.last_seq) if parent else None,
            left_open=await self._left_open(parent) if parent else None,
        )
        if new.step.thread is not None:
            thread = threads.ThreadKey(new.step.thread, new.step.tenant)
            return replace(new, history=await self.store.read_async(partial(threads.steps_to_mask_by, thread=thread)))
        if parent is None:
            return new
        # The keys and digests of the operations that it may ask for again can be compared only under their salt.
        if parent.row.salt and left_unknown(parent.state(), new.step.left_open or {}):
            new = replace(new, row=new.row | {"salt": parent.row.salt})
        if note := await self.store.read_async(partial(news_of_undos, parent=parent)):
            content = new.step.value() | {UNDO_NOTE: note}
            new = replace(new, step=changed(new.step, content=dumps(content), parsed=content))
        return replace(new, history=parent.all_steps())

    def _enqueue(self, new: Submission) -> "asyncio.Future[Appended]":
        writer, now = self.store.writer, self.store.clock.moment()
        queued = new.queued(writer.id, now.at)
        if new.step.thread is None:
            return writer.submit_async(append_all, queued)
        thread = threads.ThreadKey(new.step.thread, new.step.tenant)
        return writer.submit_async(threads.join_all, threads.Arrival(thread, queued, now))

    async def _left_open(self, parent: Log) -> dict[str, str]:
        state, now = parent.state(), self.store.clock.moment()
        ids = operations_of(state)
        found = await self.store.read_async(lambda connection: {id: read_operation(connection, id, now) for id in ids})
        return left_open(state, found)

    async def _parent(self, id: str, tenant: str | None) -> Log:
        log = (await helper_threads.call(self._records.logs, [await self._row(id)]))[0]
        state = log.state()
        if log.row.status not in FINISHED:
            raise InputError(
                f"Task {id} is {log.row.status}. Finish it before following it up, or end it with: "
                f"{command_line('cancel', [], [id])}"
            )
        if log.row.erased_at is not None or any(steps[0].content is None for _, steps in log.ancestors):
            raise InputError(f"The history of task {id} was erased. Start a new task instead.")
        if state.has_no_model:
            raise InputError(f"Task {id} has no model, and so no history to follow up. Start a new task instead.")
        if state.tenant != tenant:
            raise InputError(f"Task {id} belongs to another tenant. Give the follow-up the same tenant.")
        return log

    async def _run(self, run: Run, new: Submission) -> Task:
        async with self._worker.running(run):
            if new.step.not_before is None and new.row["parent_id"] is None and new.step.thread is None:
                created, state = await self._worker.start(run, new.row, new.step)
                if created:
                    return await self._result(new.id, state)
            else:
                # A follow-up's history is its parent's log, which a claim reads. A later task must wait for its claim.
                await self._worker.resources.prepared(new.row["agent"])
                await self._enqueue(new)
            row = await self._row(new.id)
            new.check_same(row)
            return await self._result(new.id, await self._carry(run, row))

    async def _wait(self, row: TaskRow) -> Task:
        async with self._worker.running(Run(many=False)) as run:
            return await self._result(row.id, await self._carry(run, row))

    async def _carry_earlier(self, run: Run, row: TaskRow) -> TaskRow:
        """Carry the tasks before this one in its thread, until it is let in or one of them needs a person."""
        carried = None
        while row.thread is not None and row.code == WaitReason.THREAD and not run.stopped:
            thread = threads.ThreadKey(row.thread, row.tenant)
            earlier = await self.store.read_async(partial(threads.current, thread=thread))
            if earlier is None or earlier.id in (carried, row.id):
                return await self._row(row.id)
            async with self._worker.running(Run(many=False)) as unheard:  # its events are not this task's
                await self._carry(unheard, earlier)
            carried, row = earlier.id, await self._row(row.id)
        return row

    async def _carry(self, run: Run, row: TaskRow) -> State | None:
        row = await self._carry_earlier(run, row)
        if self._worker.is_done_with(row):
            return None
        if row.agent not in self.agents:
            await self._worker.watcher.until_due(row.id, run, claim=False)
            return None
        await self._worker.resources.prepared(row.agent)
        await self._worker.unblock([row])
        return await self._worker.carry(run, row.id)

    async def _row(self, id: str) -> TaskRow:
        return (await helper_threads.call(self._records.rows, [id]))[0]

    async def _result(self, id: str, state: State | None) -> Task:
        """A finished task's state is final, so it need not be read again."""
        if state is None or state.status not in FINISHED or self._masked:
            return await self.get(id)
        return self._records.task(state)

    list = _threaded(Operator.list)


def _check_names(given: Mapping[str, object], options: type) -> None:
    if unknown := given.keys() - options.__annotations__.keys():
        raise InputError(f"There is no option {min(unknown)}. Use: {', '.join(options.__annotations__)}.")
