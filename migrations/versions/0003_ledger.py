"""What the ledger must know of attempts in doubt, of workers' deaths, of lookalike keys and of deployed tools."""

import json
import re
import secrets
import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ADDED = {
    "workflow_operations": {
        "attempts": sa.Text,
        "abandoned": sa.SmallInteger,
        "key_likeness": sa.BigInteger,
        "tenant_likeness": sa.BigInteger,
    },
    "workflow_workers": {"lease": sa.Double, "renewed": sa.Text, "gone": sa.Text},
    "workflow_keyed_tools": {"shape": sa.Text, "source": sa.Text, "accepted_at": sa.Double},
}
LEASE_SECONDS = 30.0
BLOCKED = sa.text("status = 'blocked'")

OPEN_OPERATIONS = """
    SELECT o.id, o.task_id, o.call_id, o.attempt, o.status, o.threads, o.started_at, t.finished_at
    FROM workflow_operations o LEFT JOIN workflow_tasks t ON t.id = o.task_id
    WHERE o.status IN ('started', 'unknown') OR o.threads <> ''"""
STEPS_OF_CALL = """
    SELECT kind, attempt, at, facts FROM workflow_steps
    WHERE task_id = :task_id AND call_id = :call_id AND kind IN ('tool_planned', 'tool_started') ORDER BY seq"""


def earlier():
    return op.get_context().script.get_revision("0002").module


def views(sqlite):
    """A call can now be planned more than once, and its last plan counts."""
    later = "FROM workflow_steps n WHERE n.task_id = p.task_id AND n.seq > p.seq AND n.call_id = p.call_id"
    is_last = f"NOT EXISTS (SELECT 1 {later} AND n.kind = 'tool_planned')"
    if sqlite:  # it has no hash join, and would read the rest of the task for each call
        kinds = "('tool_planned', 'tool_started', 'function_call_output')"
        is_last = f"(SELECT n.kind {later} AND n.kind IN {kinds} ORDER BY n.seq LIMIT 1) IS NOT 'tool_planned'"
    last_plan = f"AND p.kind = 'tool_planned' AND {is_last}"
    before = earlier().views(sqlite)
    return {name: before[name].replace("AND p.kind = 'tool_planned'", last_plan) for name in ("calls", "attempts")}


def replace_views(queries):
    for name, query in queries.items():
        # Replaced in place where that is possible, so that what was granted on it stays.
        if op.get_bind().dialect.name == "sqlite":
            earlier().run(f"DROP VIEW workflow_audit_{name}")
            earlier().run(f"CREATE VIEW workflow_audit_{name} AS {query}")
        else:
            earlier().run(f"CREATE OR REPLACE VIEW workflow_audit_{name} AS {query}")


def attempts_of(connection, operation):
    """Version 1 did not record whether the tool had a reconciler, or whether an attempt was a rerun."""
    steps = connection.execute(sa.text(STEPS_OF_CALL), operation._asdict()).all()
    plan = next((json.loads(step.facts) for step in steps if step.kind == "tool_planned"), {})
    first = next((step for step in steps if step.kind == "tool_started"), None)
    threads = [thread.split(":", 1) for thread in operation.threads.split()]
    return {
        "policy": [plan.get("timeout", 0.0), plan.get("settle", 0.0), plan.get("attempts", 1), plan.get("window")],
        "open": [[int(name.partition(".")[0]), worker, name] for name, worker in threads],
        "landing_from": [operation.started_at],
        "first": first.attempt if first else 1,
        "first_start": [first.at if first else operation.started_at],
        "is_rerun": first is not None and first.attempt != operation.attempt,
        "reconcilable": False,
    }


EVIDENCE = {
    "workflow_tasks": {"salt": sa.Text, "prune_id": sa.Integer},
    "workflow_steps": {"origin": sa.Text, "first_shown": sa.Text},
    "workflow_events": {"origin": sa.Text, "first_shown": sa.Text},
}
# `verify` compares a log's guards with what the functions below give, so they must work outside a migration.
REFUSAL = "The log is append-only. To remove the content of a task, run: workflow erase"
WORDS = ("message", "masked", "content", "trace", "first_shown")


def allowed_changes(table, columns, same):
    """The conditions on which a row of an append-only table may be updated, and may be deleted."""
    words = [name for name in WORDS if name in columns]

    def logged(action, condition):
        return f"EXISTS (SELECT 1 FROM workflow_events e WHERE {condition} AND e.action = '{action}')"

    emptied = {name: f"NEW.{name} IS NULL" for name in words}
    erased = [*emptied.values(), logged("erase", "e.task_id = OLD.task_id")]
    masked_again = [f"NEW.content {same} OLD.content", "NEW.first_shown <> COALESCE(OLD.first_shown, '')"]
    copy_erased = [
        *(is_null for name, is_null in emptied.items() if name != "content"),
        "OLD.status = 'replayed'",
        "replace(NEW.content, 'result_unavailable', '') <> NEW.content",
        logged("erase_copy", "e.task_id = OLD.task_id AND e.operation_id = OLD.operation_id"),
    ]
    cases = [erased, masked_again, *([copy_erased] if table == "workflow_steps" else [])]
    kept = " AND ".join(f"NEW.{name} {same} OLD.{name}" for name in sorted(columns) if name not in words)
    either = " OR ".join(f"({' AND '.join(case)})" for case in cases)
    pruned = logged("prune", "e.id = (SELECT t.prune_id FROM workflow_tasks t WHERE t.id = OLD.task_id)")
    return f"COALESCE({kept} AND ({either}), false)", pruned


def sqlite_guards(table, columns):
    may_update, may_delete = allowed_changes(table, columns, "IS")
    refuse = f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
    yield f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} WHEN NOT {may_update} {refuse}"
    yield f"CREATE TRIGGER {table}_no_delete BEFORE DELETE ON {table} WHEN NOT {may_delete} {refuse}"
    # INSERT OR REPLACE deletes a row without firing the trigger above.
    same_key = "task_id = NEW.task_id AND seq = NEW.seq" if table == "workflow_steps" else "id = NEW.id"
    taken = f"EXISTS (SELECT 1 FROM {table} WHERE {same_key})"
    yield f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} WHEN {taken} {refuse}"


def postgres_guard_body(table, columns):
    may_update, may_delete = allowed_changes(table, columns, "IS NOT DISTINCT FROM")
    return f"""
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                IF {may_update} THEN RETURN NEW; END IF;
            ELSIF TG_OP = 'DELETE' THEN
                IF {may_delete} THEN RETURN OLD; END IF;
            END IF;
            RAISE EXCEPTION '{REFUSAL}';
        END """


def postgres_guards(table, columns):
    yield (
        f"CREATE FUNCTION {table}_guard() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT"
        f" AS $${postgres_guard_body(table, columns)}$$"
    )
    for change, each in ("update", "ROW"), ("delete", "ROW"), ("truncate", "STATEMENT"):
        when = f"BEFORE {change.upper()} ON {table} FOR EACH {each}"
        yield f"CREATE TRIGGER {table}_no_{change} {when} EXECUTE FUNCTION {table}_guard()"


def drop_guards(table, sqlite):
    if not sqlite:
        earlier().run(f"DROP FUNCTION IF EXISTS {table}_guard CASCADE")
        return
    for change in "update", "delete", "replace":
        earlier().run(f"DROP TRIGGER IF EXISTS {table}_no_{change}")


def upgrade_evidence():
    """Salts, masks that are added later, prunings, and where a decision came from. It guards every column so far."""
    connection = op.get_bind()
    sqlite = connection.dialect.name == "sqlite"
    for table, columns in EVIDENCE.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    salts = op.create_table(
        "workflow_salts", sa.Column("tool", sa.Text, primary_key=True), sa.Column("salt", sa.Text, nullable=False)
    )
    op.execute(salts.insert().values(tool="*", salt=secrets.token_hex(16)))
    decisions = earlier().views(sqlite)["decisions"]
    replace_views({"decisions": re.sub(r"\s+FROM workflow_(steps|events) WHERE", r", origin\g<0>", decisions)})
    for table in earlier().APPEND_ONLY:
        drop_guards(table, sqlite)
        columns = [column["name"] for column in sa.inspect(connection).get_columns(table)]
        for statement in (sqlite_guards if sqlite else postgres_guards)(table, columns):
            earlier().run(statement)


def downgrade_evidence():
    sqlite = op.get_bind().dialect.name == "sqlite"
    salted = "SELECT o.tool FROM workflow_operations o JOIN workflow_salts s ON s.tool = o.tool LIMIT 1"
    if tool := op.get_bind().scalar(sa.text(salted)):
        raise RuntimeError(f"The operations of {tool} have salted ids, so an earlier release would repeat them.")
    for table, columns in earlier().APPEND_ONLY.items():
        drop_guards(table, sqlite)
        for statement in (earlier().sqlite_triggers if sqlite else earlier().postgres_triggers)(table, *columns):
            earlier().run(statement)
    earlier().run("DROP VIEW workflow_audit_decisions")
    earlier().run(f"CREATE VIEW workflow_audit_decisions AS {earlier().views(sqlite)['decisions']}")
    op.drop_table("workflow_salts")
    for table, columns in EVIDENCE.items():
        for name in columns:
            op.execute(f"ALTER TABLE {table} DROP COLUMN {name}")


MONEY = {"cached_tokens": sa.Integer, "reasoning_tokens": sa.Integer, "cost": sa.Double}


def views_with_money(sqlite):
    """A task's cost is unknown if that of any response that was paid for is."""
    cost = """(SELECT sum(s.cost) FROM workflow_steps s
        WHERE s.task_id = workflow_tasks.id AND s.kind = 'response' AND (s.input_tokens > 0 OR s.status = 'completed')
        GROUP BY s.task_id HAVING count(s.cost) = count(*))"""
    before = earlier().views(sqlite)
    return {
        "tasks": before["tasks"].replace("FROM workflow_tasks", f", batch, {cost} AS cost FROM workflow_tasks"),
        "responses": before["responses"].replace(
            "AS seconds", "AS seconds, r.cached_tokens, r.reasoning_tokens, r.cost, q.status AS provider"
        ),
    }


def add_money(sqlite):
    for name, kind in MONEY.items():
        op.add_column("workflow_steps", sa.Column(name, kind))
    op.add_column("workflow_tasks", sa.Column("batch", sa.Text))
    op.add_column("workflow_tasks", sa.Column("priority", sa.Integer))
    in_batch = sa.text("batch IS NOT NULL")
    where = {"sqlite_where": in_batch, "postgresql_where": in_batch}
    op.create_index("workflow_tasks_batch", "workflow_tasks", ["batch", "created_at", "id"], **where)
    replace_views(views_with_money(sqlite))


def drop_money(sqlite):
    for name in views_with_money(sqlite):
        earlier().run(f"DROP VIEW workflow_audit_{name}")
        earlier().run(f"CREATE VIEW workflow_audit_{name} AS {earlier().views(sqlite)[name]}")
    op.drop_index("workflow_tasks_batch")
    for name in MONEY:
        op.execute(f"ALTER TABLE workflow_steps DROP COLUMN {name}")
    for name in "batch", "priority":
        op.execute(f"ALTER TABLE workflow_tasks DROP COLUMN {name}")


def add_identity():
    op.add_column("workflow_workers", sa.Column("previous_commits", sa.BigInteger))
    op.add_column("workflow_workers", sa.Column("timeline", sa.Integer))
    optional = {"home": sa.Text, "timeline": sa.Integer, "vouched_timeline": sa.Integer}
    optional |= {"evidence": sa.Text, "noticed_at": sa.Double, "careful_since": sa.Text}
    identity = op.create_table(
        "workflow_identity",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("forgotten_through", sa.Double, nullable=False),
        *(sa.Column(name, kind) for name, kind in optional.items()),
    )
    op.bulk_insert(identity, [{"id": f"log_{uuid.uuid4().hex}", "epoch": 0, "forgotten_through": 0.0}])


def drop_identity():
    op.drop_table("workflow_identity")
    for name in "previous_commits", "timeline":
        op.execute(f"ALTER TABLE workflow_workers DROP COLUMN {name}")


WAITS = {
    "workflow_tasks": {"wake_at": sa.Double, "caller_id": sa.Text, "role": sa.Text},
    "workflow_operations": {"watched": sa.SmallInteger, "undo_id": sa.Text},
}
WAIT_INDEXES = {
    "workflow_tasks_wake": ("workflow_tasks", "wake_at", "wake_at IS NOT NULL"),
    "workflow_tasks_called": ("workflow_tasks", "caller_id", "caller_id IS NOT NULL"),
    "workflow_operations_changed": ("workflow_operations", "watched", "watched = 2"),
}


def views_before_waits(sqlite):
    return {"tasks": views_with_money(sqlite)["tasks"], "operations": earlier().views(sqlite)["operations"]}


def views_with_waits(sqlite):
    wake_at = "CAST(to_timestamp(wake_at) AT TIME ZONE 'UTC' AS timestamp(3))"
    if sqlite:
        wake_at = "strftime('%Y-%m-%d %H:%M:%f', wake_at, 'unixepoch')"
    total_cost = """(
        SELECT sum(s.cost) FROM workflow_steps s WHERE s.task_id = workflow_tasks.id
            AND (s.kind = 'response' OR s.kind = 'child_ended')
        GROUP BY s.task_id HAVING count(s.cost) = count(*))"""
    undone_by = "(SELECT u.id FROM workflow_operations u WHERE u.id = o.undo_id AND u.status = 'succeeded')"
    added = {
        "tasks": f"CASE WHEN status = 'waiting' THEN code END AS waiting_reason, {wake_at} AS wake_at, "
        f"caller_id, role, {total_cost} AS total_cost",
        "operations": f"{undone_by} AS undone_by",
    }
    parts = {name: query.rpartition(f"FROM workflow_{name}") for name, query in views_before_waits(sqlite).items()}
    return {name: f"{head}, {added[name]} {source}{tail}" for name, (head, source, tail) in parts.items()}


def add_waits(sqlite):
    """Long timers, operations that tasks wait on, undos, and tasks that other tasks start."""
    for table, columns in WAITS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    op.execute("UPDATE workflow_operations SET watched = 2 WHERE id IN (SELECT operation_id FROM workflow_tasks)")
    for name, (table, column, where) in WAIT_INDEXES.items():
        op.create_index(name, table, [column], sqlite_where=sa.text(where), postgresql_where=sa.text(where))
    replace_views(views_with_waits(sqlite))


def drop_waits(sqlite):
    undone = "SELECT id FROM workflow_operations WHERE undo_id IS NOT NULL OR status = 'pending' LIMIT 1"
    if operation := op.get_bind().scalar(sa.text(undone)):
        raise RuntimeError(f"Operation {operation} is pending or has an undo, which an earlier release would misread.")
    for name, query in views_before_waits(sqlite).items():
        earlier().run(f"DROP VIEW workflow_audit_{name}")
        earlier().run(f"CREATE VIEW workflow_audit_{name} AS {query}")
    for name in WAIT_INDEXES:
        op.drop_index(name)
    for table, columns in WAITS.items():
        for name in columns:
            op.execute(f"ALTER TABLE {table} DROP COLUMN {name}")


LANE = "COALESCE(batch, ' ' || CAST(priority AS text), '')"
QUEUED = {"sqlite_where": sa.text("due_at IS NOT NULL"), "postgresql_where": sa.text("due_at IS NOT NULL")}


def add_named_batches():
    def required(**kinds):
        return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]

    limits = {"concurrency": sa.Integer, "requests_per_minute": sa.Double, "tokens_per_minute": sa.Double}
    limits |= {"token_ceiling": sa.BigInteger, "max_cost": sa.Double, "delivery": sa.Text, "paused_at": sa.Double}
    op.create_table(
        "workflow_named_batches",
        sa.Column("name", sa.Text, primary_key=True),
        *required(created_at=sa.Double, priority=sa.Integer, next_request_at=sa.Double, next_tokens_at=sa.Double),
        *required(unpriced_before=sa.BigInteger),
        *(sa.Column(name, kind) for name, kind in limits.items()),
    )
    op.create_table(
        "workflow_batch_spending",
        sa.Column("batch", sa.Text, primary_key=True),
        sa.Column("worker", sa.Text, primary_key=True),
        *required(responses=sa.BigInteger, unpriced=sa.BigInteger, tokens=sa.BigInteger, cost=sa.Double),
    )
    op.drop_index("workflow_tasks_due")
    op.create_index("workflow_tasks_due", "workflow_tasks", ["agent", sa.text(LANE), "due_at"], **QUEUED)
    by_tenant = ["agent", sa.text(LANE), sa.text("COALESCE(tenant, '')"), "due_at"]
    op.create_index("workflow_tasks_due_by_tenant", "workflow_tasks", by_tenant, **QUEUED)


def drop_named_batches():
    op.drop_index("workflow_tasks_due_by_tenant")
    op.drop_index("workflow_tasks_due")
    op.create_index("workflow_tasks_due", "workflow_tasks", ["agent", "due_at"], **QUEUED)
    op.drop_table("workflow_batch_spending")
    op.drop_table("workflow_named_batches")


def add_jobs():
    def table(name, required, optional):
        columns = [sa.Column(column, kind, nullable=False) for column, kind in required.items()]
        columns += [sa.Column(column, kind) for column, kind in optional.items()]
        op.create_table(name, sa.Column("id", sa.Text, primary_key=True), *columns)

    def index(table, name, columns, where):
        condition = {"sqlite_where": sa.text(where), "postgresql_where": sa.text(where)} if where else {}
        op.create_index(f"{table}_{name}", table, columns, **condition)

    shared = {"agent": sa.Text, "model": sa.Text, "task_id": sa.Text, "size": sa.BigInteger, "created_at": sa.Double}
    counts = {"requests": sa.Integer, "uploads": sa.Integer, "failures": sa.Integer}
    progress = {"due_at": sa.Double, "worker": sa.Text, "file_id": sa.Text, "provider_id": sa.Text}
    progress |= {"emptied_at": sa.Double, "next_size": sa.BigInteger}
    table("workflow_jobs", shared | counts, {"batch": sa.Text} | progress)
    index("workflow_jobs", "open", ["agent", "due_at"], "due_at IS NOT NULL")
    index("workflow_jobs", "created", ["agent", "created_at"], None)
    outcome = {"job_id": sa.Text, "is_news": sa.SmallInteger, "result": sa.Text}
    table("workflow_job_requests", shared | {"turn": sa.Integer}, {"batch": sa.Text} | outcome)
    index("workflow_job_requests", "unsent", ["agent", "batch", "model", "created_at"], "job_id IS NULL")
    index("workflow_job_requests", "in_job", ["job_id", "id"], "job_id IS NOT NULL")
    index("workflow_job_requests", "news", ["is_news"], "is_news IS NOT NULL")


def drop_jobs():
    op.drop_table("workflow_job_requests")
    op.drop_table("workflow_jobs")


def views_with_threads(sqlite):
    head, source, tail = views_with_waits(sqlite)["tasks"].rpartition("FROM workflow_tasks")
    return {"tasks": f"{head}, thread {source}{tail}"}


def add_threads(sqlite):
    """Threads, and the text of responses that are still being written, which Postgres keeps out of its WAL."""
    op.add_column("workflow_tasks", sa.Column("thread", sa.Text))
    where = dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text("thread IS NOT NULL"))
    op.create_index("workflow_tasks_thread", "workflow_tasks", ["thread", "created_at"], **where)
    replace_views(views_with_threads(sqlite))
    op.create_table(
        "workflow_live_text",
        sa.Column("task_id", sa.Text, primary_key=True),
        sa.Column("request_seq", sa.Integer, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("text", sa.Text, nullable=False),
        prefixes=[] if sqlite else ["UNLOGGED"],
    )


def drop_threads(sqlite):
    if task := op.get_bind().scalar(sa.text("SELECT id FROM workflow_tasks WHERE thread IS NOT NULL LIMIT 1")):
        raise RuntimeError(f"Task {task} is in a thread, which an earlier release could not read.")
    op.drop_table("workflow_live_text")
    earlier().run("DROP VIEW workflow_audit_tasks")
    earlier().run(f"CREATE VIEW workflow_audit_tasks AS {views_with_waits(sqlite)['tasks']}")
    op.drop_index("workflow_tasks_thread")
    op.execute("ALTER TABLE workflow_tasks DROP COLUMN thread")


def add_direct_calls():
    where = sa.text("role = 'call' AND finished_at IS NULL")
    op.create_index(
        "workflow_tasks_open_calls", "workflow_tasks", ["fingerprint"], sqlite_where=where, postgresql_where=where
    )


def drop_direct_calls():
    if task := op.get_bind().scalar(sa.text("SELECT id FROM workflow_tasks WHERE role = 'call' LIMIT 1")):
        raise RuntimeError(f"Task {task} is a direct call, which an earlier release would send to a model.")
    op.drop_index("workflow_tasks_open_calls")


def upgrade():
    add_identity()
    connection = op.get_bind()
    for table, columns in ADDED.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))

    update = sa.text(
        "UPDATE workflow_operations SET attempts = :attempts, abandoned = :abandoned, version = version + :abandoned"
        " WHERE id = :id"
    )
    for operation in connection.execute(sa.text(OPEN_OPERATIONS)).all():
        abandoned = int(operation.finished_at is not None and operation.status == "unknown")
        attempts = json.dumps(attempts_of(connection, operation))
        connection.execute(update, {"id": operation.id, "attempts": attempts, "abandoned": abandoned})
    op.execute("ALTER TABLE workflow_operations DROP COLUMN threads")

    update = sa.text("UPDATE workflow_workers SET lease = :lease, renewed = :renewed WHERE id = :id")
    for id, expires_at in connection.execute(sa.text("SELECT id, expires_at FROM workflow_workers")).all():
        connection.execute(update, {"id": id, "lease": LEASE_SECONDS, "renewed": f"[{expires_at - LEASE_SECONDS}]"})

    # A key function is now judged by what it returns, and no longer by its syntax.
    for scope in "tenant", "task":
        op.execute(
            f"UPDATE workflow_keyed_tools SET signature = 'function per {scope}'"
            f" WHERE signature LIKE 'function % per {scope}'"
        )

    op.create_index("workflow_operations_likeness", "workflow_operations", ["tool", "key_likeness", "tenant_likeness"])
    where = {"sqlite_where": BLOCKED, "postgresql_where": BLOCKED}
    op.create_index("workflow_tasks_blocked", "workflow_tasks", ["agent", "code"], **where)
    replace_views(views(connection.dialect.name == "sqlite"))
    add_money(connection.dialect.name == "sqlite")
    add_named_batches()
    add_jobs()
    add_waits(connection.dialect.name == "sqlite")
    add_direct_calls()
    add_threads(connection.dialect.name == "sqlite")
    upgrade_evidence()  # last, so that the guards cover every column


def downgrade():
    downgrade_evidence()
    drop_threads(op.get_bind().dialect.name == "sqlite")
    drop_direct_calls()
    drop_waits(op.get_bind().dialect.name == "sqlite")
    drop_jobs()
    drop_named_batches()
    drop_money(op.get_bind().dialect.name == "sqlite")
    before = earlier().views(op.get_bind().dialect.name == "sqlite")
    replace_views({name: before[name] for name in ("calls", "attempts")})
    op.drop_index("workflow_tasks_blocked")
    op.drop_index("workflow_operations_likeness")
    op.add_column("workflow_operations", sa.Column("threads", sa.Text, nullable=False, server_default=""))
    for table, columns in ADDED.items():
        for name in columns:
            op.execute(f"ALTER TABLE {table} DROP COLUMN {name}")
    drop_identity()
