"""Format version 2, which release 0.2.0 stores.

Everything runs in one transaction, so an upgrade that is killed leaves the log as it was. No step is rewritten: the
new columns are null in old rows. Only the table of operations and the indexes take time that grows with the log.
"""

import json
import re
import secrets
import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TEXT, SMALL, WHOLE, BIG, REAL = sa.Text, sa.SmallInteger, sa.Integer, sa.BigInteger, sa.Double

# `database/tables.py` says what the columns hold.
NEW_COLUMNS = {
    "workflow_tasks": {
        "batch": TEXT,
        "priority": WHOLE,
        "wake_at": REAL,
        "caller_id": TEXT,
        "role": TEXT,
        "thread": TEXT,
        "salt": TEXT,
        "prune_id": WHOLE,
    },
    "workflow_steps": {
        "cached_tokens": WHOLE,
        "reasoning_tokens": WHOLE,
        "cost": REAL,
        "origin": TEXT,
        "first_shown": TEXT,
    },
    "workflow_operations": {
        "attempts": TEXT,
        "abandoned": SMALL,
        "key_likeness": BIG,
        "tenant_likeness": BIG,
        "watched": SMALL,
        "undo_id": TEXT,
    },
    "workflow_events": {"origin": TEXT, "first_shown": TEXT},
    "workflow_workers": {"lease": REAL, "renewed": TEXT, "gone": TEXT, "previous_commits": BIG, "timeline": WHOLE},
    "workflow_keyed_tools": {"shape": TEXT, "source": TEXT, "accepted_at": REAL},
}

LANE = "COALESCE(batch, ' ' || CAST(priority AS text), '')"
# For each table, each index's name, columns and condition. `workflow_tasks_due` replaces one of the same name.
NEW_INDEXES = {
    "workflow_tasks": {
        "due": (["agent", LANE, "due_at"], "due_at IS NOT NULL"),
        "due_by_tenant": (["agent", LANE, "COALESCE(tenant, '')", "due_at"], "due_at IS NOT NULL"),
        "blocked": (["agent", "code"], "status = 'blocked'"),
        "batch": (["batch", "created_at", "id"], "batch IS NOT NULL"),
        "wake": (["wake_at"], "wake_at IS NOT NULL"),
        "called": (["caller_id"], "caller_id IS NOT NULL"),
        "open_calls": (["fingerprint"], "role = 'call' AND finished_at IS NULL"),
        "thread": (["thread", "created_at"], "thread IS NOT NULL"),
    },
    "workflow_operations": {
        "likeness": (["tool", "key_likeness", "tenant_likeness"], None),
        "changed": (["watched"], "watched = 2"),
    },
    "workflow_jobs": {
        "open": (["agent", "due_at"], "due_at IS NOT NULL"),
        "created": (["agent", "created_at"], None),
    },
    "workflow_job_requests": {
        "unsent": (["agent", "batch", "model", "created_at"], "job_id IS NULL"),
        "in_job": (["job_id", "id"], "job_id IS NOT NULL"),
        "news": (["is_news"], "is_news IS NOT NULL"),
    },
}


def upgrade():
    for table, columns in NEW_COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    for table, columns in new_tables().items():
        # It is no part of the log, so Postgres keeps it out of its WAL.
        is_unlogged = table == "workflow_live_text" and not is_sqlite()
        op.create_table(table, *columns, prefixes=["UNLOGGED"] if is_unlogged else [])
    give_the_log_an_identity()
    convert_operations()
    convert_workers()
    convert_key_signatures()
    op.drop_index("workflow_tasks_due")
    for table, indexes in NEW_INDEXES.items():
        for name, (columns, where) in indexes.items():
            create_index(f"{table}_{name}", table, columns, where)
    for name, query in changed_views(is_sqlite()).items():
        if is_sqlite():
            recreate_view(name, query)
        else:  # in place, so that what was granted on it stays
            version_1().run(f"CREATE OR REPLACE VIEW workflow_audit_{name} AS {query}")
    for table in version_1().APPEND_ONLY:
        columns = [column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)]
        replace_guards(table, (sqlite_guards if is_sqlite() else postgres_guards)(table, columns))


def downgrade():
    """No command runs this."""
    for query, harm in UNSAFE_TO_DOWNGRADE.items():
        if found := op.get_bind().scalar(sa.text(f"{query} LIMIT 1")):
            raise RuntimeError(harm.format(found))
    before = version_1()
    for table, columns in before.APPEND_ONLY.items():
        replace_guards(table, (before.sqlite_triggers if is_sqlite() else before.postgres_triggers)(table, *columns))
    for name in changed_views(is_sqlite()):
        recreate_view(name, before.views(is_sqlite())[name])
    for table, indexes in NEW_INDEXES.items():
        for name in indexes:
            op.drop_index(f"{table}_{name}")
    create_index("workflow_tasks_due", "workflow_tasks", ["agent", "due_at"], "due_at IS NOT NULL")
    op.add_column("workflow_operations", sa.Column("threads", TEXT, nullable=False, server_default=""))
    for table in new_tables():
        op.drop_table(table)
    for table, columns in NEW_COLUMNS.items():
        for name in columns:
            op.execute(f"ALTER TABLE {table} DROP COLUMN {name}")


UNSAFE_TO_DOWNGRADE = {
    "SELECT o.tool FROM workflow_operations o JOIN workflow_salts s ON s.tool = o.tool": (
        "The operations of {} have salted ids, so an earlier release would repeat them."
    ),
    "SELECT id FROM workflow_operations WHERE undo_id IS NOT NULL OR status = 'pending'": (
        "Operation {} is pending or has an undo, which an earlier release would misread."
    ),
    "SELECT id FROM workflow_tasks WHERE thread IS NOT NULL": (
        "Task {} is in a thread, which an earlier release could not read."
    ),
    "SELECT id FROM workflow_tasks WHERE role = 'call'": (
        "Task {} is a direct call, which an earlier release would send to a model."
    ),
}


def version_1():
    return op.get_context().script.get_revision("0002").module


def is_sqlite():
    return op.get_bind().dialect.name == "sqlite"


# Tables and indexes


def new_tables():
    def key(**kinds):
        return [sa.Column(name, kind, primary_key=True) for name, kind in kinds.items()]

    def required(**kinds):
        return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]

    def optional(**kinds):
        return [sa.Column(name, kind) for name, kind in kinds.items()]

    return {
        "workflow_identity": [
            *key(id=TEXT),
            *required(epoch=BIG, forgotten_through=REAL),
            *optional(home=TEXT, timeline=WHOLE, vouched_timeline=WHOLE),
            *optional(evidence=TEXT, noticed_at=REAL, careful_since=TEXT),
        ],
        "workflow_salts": [*key(tool=TEXT), *required(salt=TEXT)],
        "workflow_named_batches": [
            *key(name=TEXT),
            *required(created_at=REAL, priority=WHOLE, next_request_at=REAL, next_tokens_at=REAL, unpriced_before=BIG),
            *optional(concurrency=WHOLE, requests_per_minute=REAL, tokens_per_minute=REAL),
            *optional(token_ceiling=BIG, max_cost=REAL, delivery=TEXT, paused_at=REAL),
        ],
        "workflow_batch_spending": [
            *key(batch=TEXT, worker=TEXT),
            *required(responses=BIG, unpriced=BIG, tokens=BIG, cost=REAL),
        ],
        "workflow_jobs": [
            *key(id=TEXT),
            *required(agent=TEXT, model=TEXT, task_id=TEXT, size=BIG, created_at=REAL),
            *required(requests=WHOLE, uploads=WHOLE, failures=WHOLE),
            *optional(batch=TEXT, due_at=REAL, worker=TEXT, file_id=TEXT, provider_id=TEXT),
            *optional(emptied_at=REAL, next_size=BIG),
        ],
        "workflow_job_requests": [
            *key(id=TEXT),
            *required(agent=TEXT, model=TEXT, task_id=TEXT, size=BIG, created_at=REAL, turn=WHOLE),
            *optional(batch=TEXT, job_id=TEXT, is_news=SMALL, result=TEXT),
        ],
        "workflow_live_text": [*key(task_id=TEXT, request_seq=WHOLE, number=WHOLE), *required(text=TEXT)],
    }


def create_index(name, table, columns, where):
    condition = {"sqlite_where": sa.text(where), "postgresql_where": sa.text(where)} if where else {}
    op.create_index(name, table, [each if each.isidentifier() else sa.text(each) for each in columns], **condition)


# The rows of version 1

LEASE_SECONDS = 30.0
OPEN_OPERATIONS = """
    SELECT o.id, o.task_id, o.call_id, o.attempt, o.status, o.threads, o.started_at, t.finished_at
    FROM workflow_operations o LEFT JOIN workflow_tasks t ON t.id = o.task_id
    WHERE o.status IN ('started', 'unknown') OR o.threads <> ''"""
STEPS_OF_CALL = """
    SELECT kind, attempt, at, facts FROM workflow_steps
    WHERE task_id = :task_id AND call_id = :call_id AND kind IN ('tool_planned', 'tool_started') ORDER BY seq"""


def give_the_log_an_identity():
    identity = "INSERT INTO workflow_identity (id, epoch, forgotten_through) VALUES (:id, 0, 0.0)"
    op.execute(sa.text(identity).bindparams(id=f"log_{uuid.uuid4().hex}"))
    salt = "INSERT INTO workflow_salts (tool, salt) VALUES ('*', :salt)"
    op.execute(sa.text(salt).bindparams(salt=secrets.token_hex(16)))


def convert_operations():
    """`attempts` replaces `threads`. The keys' likenesses need the app, so a worker adds them when it starts."""
    connection = op.get_bind()
    update = sa.text(
        "UPDATE workflow_operations SET attempts = :attempts, abandoned = :abandoned, version = version + :abandoned"
        " WHERE id = :id"
    )
    for operation in connection.execute(sa.text(OPEN_OPERATIONS)).all():
        abandoned = int(operation.finished_at is not None and operation.status == "unknown")
        attempts = json.dumps(attempts_of(connection, operation))
        connection.execute(update, {"id": operation.id, "attempts": attempts, "abandoned": abandoned})
    op.execute("ALTER TABLE workflow_operations DROP COLUMN threads")
    op.execute("UPDATE workflow_operations SET watched = 2 WHERE id IN (SELECT operation_id FROM workflow_tasks)")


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


def convert_workers():
    connection = op.get_bind()
    update = sa.text("UPDATE workflow_workers SET lease = :lease, renewed = :renewed WHERE id = :id")
    for id, expires_at in connection.execute(sa.text("SELECT id, expires_at FROM workflow_workers")).all():
        connection.execute(update, {"id": id, "lease": LEASE_SECONDS, "renewed": f"[{expires_at - LEASE_SECONDS}]"})


def convert_key_signatures():
    """A key function is now judged by what it returns, and no longer by its syntax."""
    for scope in "tenant", "task":
        op.execute(
            f"UPDATE workflow_keyed_tools SET signature = 'function per {scope}'"
            f" WHERE signature LIKE 'function % per {scope}'"
        )


# Views


def changed_views(sqlite):
    """Postgres can replace a view in place only if its new columns come last."""
    before = version_1().views(sqlite)

    def adding(view, source, *columns):
        return re.sub(rf"\s+FROM {source}", lambda found: f", {', '.join(columns)}{found[0]}", before[view])

    def total_cost(steps):
        """Unknown if the cost of any of these steps is."""
        return f"""(
            SELECT sum(s.cost) FROM workflow_steps s WHERE s.task_id = workflow_tasks.id AND {steps}
            GROUP BY s.task_id HAVING count(s.cost) = count(*))"""

    paid_for = "s.kind = 'response' AND (s.input_tokens > 0 OR s.status = 'completed')"
    with_children = "(s.kind = 'response' OR s.kind = 'child_ended')"
    wake_at = "CAST(to_timestamp(wake_at) AT TIME ZONE 'UTC' AS timestamp(3))"
    if sqlite:
        wake_at = "strftime('%Y-%m-%d %H:%M:%f', wake_at, 'unixepoch')"
    undone_by = "(SELECT u.id FROM workflow_operations u WHERE u.id = o.undo_id AND u.status = 'succeeded')"
    plan = "AND p.kind = 'tool_planned'"
    return {
        "tasks": adding(
            "tasks",
            "workflow_tasks",
            f"batch, {total_cost(paid_for)} AS cost",
            f"CASE WHEN status = 'waiting' THEN code END AS waiting_reason, {wake_at} AS wake_at",
            f"caller_id, role, {total_cost(with_children)} AS total_cost, thread",
        ),
        "responses": adding(
            "responses", "workflow_steps q", "r.cached_tokens, r.reasoning_tokens, r.cost, q.status AS provider"
        ),
        "operations": adding("operations", "workflow_operations o", f"{undone_by} AS undone_by"),
        "decisions": adding("decisions", "workflow_(steps|events)", "origin"),
        "calls": before["calls"].replace(plan, f"{plan} AND {is_last_plan(sqlite)}"),
        "attempts": before["attempts"].replace(plan, f"{plan} AND {is_last_plan(sqlite)}"),
    }


def is_last_plan(sqlite):
    """A call can now be planned more than once, and its last plan counts."""
    later = "FROM workflow_steps n WHERE n.task_id = p.task_id AND n.seq > p.seq AND n.call_id = p.call_id"
    if not sqlite:
        return f"NOT EXISTS (SELECT 1 {later} AND n.kind = 'tool_planned')"
    # SQLite has no hash join, and would read the rest of the task for each call.
    kinds = "('tool_planned', 'tool_started', 'function_call_output')"
    return f"(SELECT n.kind {later} AND n.kind IN {kinds} ORDER BY n.seq LIMIT 1) IS NOT 'tool_planned'"


def recreate_view(name, query):
    version_1().run(f"DROP VIEW workflow_audit_{name}")
    version_1().run(f"CREATE VIEW workflow_audit_{name} AS {query}")


# The guards that keep steps and events append-only. `database/guards.py` compares a log's with what these functions
# give, so all but the last must work outside a migration.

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


def replace_guards(table, statements):
    dropped = [f"DROP FUNCTION IF EXISTS {table}_guard CASCADE"]
    if is_sqlite():
        dropped = [f"DROP TRIGGER IF EXISTS {table}_no_{change}" for change in ("update", "delete", "replace")]
    for statement in *dropped, *statements:
        version_1().run(statement)
