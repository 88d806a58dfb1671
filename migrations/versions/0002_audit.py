"""The audit views, the indexes that find a task by any id, and the triggers that keep the log append-only.

No view parses JSON, so one odd payload cannot break a query. None selects `trace`, or `content` where it is masked.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# Each id is indexed on as few steps as will find its task. SQLite sees that `a = x` implies an OR, but not an IN.
INDEXES = {
    "call_id": "kind = 'function_call' OR kind = 'mcp_approval_request'",
    "operation_id": "(kind = 'tool_planned' OR kind = 'decision') AND operation_id IS NOT NULL",
    "response_id": "response_id IS NOT NULL",
    "request_id": "request_id IS NOT NULL",
}

STEP_NUMBERS = ("turn", "attempt", "input_tokens", "output_tokens")
STEP_LABELS = ("call_id", "operation_id", "response_id", "request_id", "item_id")
STEP_LABELS += ("name", "status", "code", "sdk_version")
# For each append-only table: the columns that never change, and those that erasing clears.
APPEND_ONLY = {
    "workflow_steps": (
        ("task_id", "seq", "kind", "at", "actor", "version", "facts", *STEP_NUMBERS, *STEP_LABELS),
        ("message", "masked", "content", "trace"),
    ),
    "workflow_events": (
        ("id", "at", "actor", "action", "task_id", "operation_id", "attempt", "status"),
        ("message", "masked", "content"),
    ),
}
KEYS = {"workflow_steps": ("task_id", "seq"), "workflow_events": ("id",)}
REFUSAL = "The log is append-only. To remove the content of a task, run: workflow erase"

REPLIES = ("response_started", "response", "request_failed")
ENVELOPE_DATA_KEY = '"data":'
ENVELOPE_TAIL = ',"error":{"code":null,"message":null,"retryable":false}}'


def views(sqlite):
    def utc(seconds):
        if sqlite:
            return f"strftime('%Y-%m-%d %H:%M:%f', {seconds}, 'unixepoch')"
        return f"CAST(to_timestamp({seconds}) AT TIME ZONE 'UTC' AS timestamp(3))"

    def shown(row):
        return f"COALESCE({row}.masked, {row}.content)"

    def member(name, json_text):
        return f"""COALESCE(',"{name}":' || {json_text}, '')"""

    def quoted(column):
        return f"NULLIF(json_quote({column}), 'null')" if sqlite else f"CAST(to_json({column}) AS text)"

    members = [member(name, f"s.{name}") for name in STEP_NUMBERS]
    members += [member(name, quoted(f"s.{name}")) for name in (*STEP_LABELS, "message")]
    members += [member("facts", "s.facts"), member("content", shown("s"))]
    payload = " || ".join(["""'{"version":'""", "s.version", *members, "'}'"])

    data_at = f"({'instr' if sqlite else 'strpos'}({shown('s')}, '{ENVELOPE_DATA_KEY}') + {len(ENVELOPE_DATA_KEY)})"
    data = f"substr({shown('s')}, {data_at}, length({shown('s')}) - {data_at} - {len(ENVELOPE_TAIL) - 1})"

    def through_next(row, than, condition):
        """SQLite has no hash join. Unbounded, it would read the rest of the task for each step."""
        after = f"x.task_id = {than}.task_id AND x.seq > {than}.seq AND {condition}"
        first = f"SELECT x.seq FROM workflow_steps x WHERE {after} ORDER BY x.seq LIMIT 1"
        return f"AND {row}.seq <= COALESCE(({first}), {2**31})" if sqlite else ""

    def later(row, kind, than):
        """A later step of the same call."""
        same_call = f"{row}.task_id = {than}.task_id AND {row}.call_id = {than}.call_id"
        bound = through_next(row, than, f"x.kind = 'function_call_output' AND x.call_id = {than}.call_id")
        return f"workflow_steps {row} ON {same_call} AND {row}.seq > {than}.seq AND {row}.kind = '{kind}' {bound}"

    return {
        "tasks": f"""
            SELECT id AS task_id, agent, tenant, status,
                CASE WHEN status = 'failed' THEN code END AS error_code, tool_errors,
                {utc("created_at")} AS created_at, {utc("finished_at")} AS finished_at,
                CASE WHEN status = 'blocked' THEN code END AS blocked_reason, parent_id,
                {utc("erased_at")} AS erased_at
            FROM workflow_tasks""",
        "steps": f"""
            SELECT s.task_id, s.seq, s.kind, {utc("s.at")} AS at, s.actor, {payload} AS payload,
                s.name, s.status, s.code
            FROM workflow_steps s""",
        # The last reply to each request. Under an OR, the NOT EXISTS would cost Postgres a subquery for each row.
        "responses": f"""
            SELECT q.task_id, q.turn, r.response_id, r.request_id, COALESCE(r.name, q.name) AS model, q.sdk_version,
                CASE WHEN r.kind IS NULL OR r.kind = 'response_started' THEN 'pending' ELSE r.status END AS status,
                r.input_tokens, r.output_tokens, q.attempt, r.code AS error_code, r.message,
                {utc("q.at")} AS requested_at,
                CASE WHEN r.kind <> 'response_started' THEN r.at - q.at END AS seconds
            FROM workflow_steps q
            LEFT JOIN workflow_steps r ON r.task_id = q.task_id AND r.seq > q.seq
                {through_next("r", "q", "x.kind = 'request'")}
                AND r.turn = q.turn AND r.attempt = q.attempt AND r.kind IN {REPLIES}
            WHERE q.kind = 'request' AND NOT EXISTS (
                SELECT 1 FROM workflow_steps e
                WHERE r.kind = 'response_started' AND e.task_id = r.task_id AND e.seq > r.seq
                    AND e.turn = r.turn AND e.attempt = r.attempt AND e.kind IN {REPLIES})""",
        "calls": f"""
            SELECT c.task_id, c.response_id, c.item_id, c.call_id, c.name AS tool, {shown("c")} AS arguments,
                p.operation_id, o.status <> 'error' AS ok, o.code AS error_code,
                COALESCE(o.status = 'replayed', false) AS replayed, {shown("o")} AS output,
                c.turn, {utc("c.at")} AS called_at
            FROM workflow_steps c
            LEFT JOIN {later("o", "function_call_output", "c")}
            LEFT JOIN {later("p", "tool_planned", "c")}
            WHERE c.kind = 'function_call'""",
        "operations": f"""
            SELECT o.id AS operation_id, o.tenant, o.tool, o.key, o.effect, o.status, o.attempt AS attempts,
                COALESCE(o.masked_result, o.result, {data}) AS result, o.settled_by,
                {utc("o.started_at")} AS started_at, {utc("o.settled_at")} AS settled_at, o.task_id, o.call_id
            FROM workflow_operations o
            LEFT JOIN workflow_steps s ON s.task_id = o.task_id AND s.seq = o.output_seq""",
        # The call and its plan are joined for their indexes.
        "attempts": f"""
            SELECT c.task_id, c.call_id, p.operation_id, s.attempt, s.actor AS worker, f.status AS outcome,
                {utc("s.at")} AS started_at, {utc("f.at")} AS finished_at, c.name AS tool, p.status AS effect,
                f.code AS error_code, CASE WHEN f.actor = s.actor THEN f.at - s.at END AS seconds
            FROM workflow_steps c
            JOIN {later("p", "tool_planned", "c")}
            JOIN {later("s", "tool_started", "p")}
            LEFT JOIN {later("f", "tool_finished", "s")} AND f.attempt = s.attempt
            WHERE c.kind = 'function_call'""",
        "validations": f"""
            SELECT task_id, turn, status = 'ok' AS ok, code AS error_type, message, {utc("at")} AS at
            FROM workflow_steps WHERE kind = 'validation'""",
        "decisions": f"""
            SELECT task_id, operation_id, name AS action, actor, message AS reason, {utc("at")} AS at,
                call_id, CAST(NULL AS text) AS verdict
            FROM workflow_steps WHERE kind = 'decision'
            UNION ALL
            SELECT task_id, operation_id, action, actor, message, {utc("at")}, NULL, status
            FROM workflow_events WHERE action <> 'late_success'""",
        "misreports": f"""
            SELECT m.task_id, m.turn, m.call_id, o.name AS tool, m.status AS finding, o.code AS error_code,
                {shown("o")} AS envelope, {shown("m")} AS answer, {utc("m.at")} AS at
            FROM workflow_steps m
            LEFT JOIN workflow_steps o ON o.task_id = m.task_id AND o.call_id = m.call_id
                AND o.kind = 'function_call_output'
            WHERE m.kind = 'misreport'""",
        "late_results": f"""
            SELECT e.task_id, e.operation_id, e.attempt, e.actor AS worker, e.status = 'contradiction' AS contradicts,
                {shown("e")} AS result, {utc("e.at")} AS at
            FROM workflow_events e WHERE e.action = 'late_success'""",
    }


def is_an_erasure(kept, cleared, same):
    """Whether an update only clears the content of a task whose erasure is logged."""
    logged = "EXISTS (SELECT 1 FROM workflow_events e WHERE e.task_id = OLD.task_id AND e.action = 'erase')"
    unchanged = [f"NEW.{name} {same} OLD.{name}" for name in kept]
    return " AND ".join([*(f"NEW.{name} IS NULL" for name in cleared), *unchanged, logged])


def sqlite_triggers(table, kept, cleared):
    refuse = f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
    allowed = is_an_erasure(kept, cleared, "IS")
    yield f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} WHEN NOT ({allowed}) {refuse}"
    yield f"CREATE TRIGGER {table}_no_delete BEFORE DELETE ON {table} {refuse}"
    # INSERT OR REPLACE deletes a row without firing the trigger above.
    taken = f"EXISTS (SELECT 1 FROM {table} WHERE {' AND '.join(f'{name} = NEW.{name}' for name in KEYS[table])})"
    yield f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} WHEN {taken} {refuse}"


def postgres_triggers(table, kept, cleared):
    yield f"""
        CREATE FUNCTION {table}_guard() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                IF {is_an_erasure(kept, cleared, "IS NOT DISTINCT FROM")} THEN RETURN NEW; END IF;
            END IF;
            RAISE EXCEPTION '{REFUSAL}';
        END $$"""
    guard = f"EXECUTE FUNCTION {table}_guard()"
    yield f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} FOR EACH ROW {guard}"
    yield f"CREATE TRIGGER {table}_no_delete BEFORE DELETE OR TRUNCATE ON {table} FOR EACH STATEMENT {guard}"


def run(statement):
    # SQLAlchemy would take the colons in the JSON and the time format for parameters.
    op.execute(statement.replace(":", r"\:"))


def upgrade():
    sqlite = op.get_bind().dialect.name == "sqlite"
    for column, where in INDEXES.items():
        condition = {"sqlite_where": sa.text(where), "postgresql_where": sa.text(where)}
        # Some servers use the same call ids in every task. A join on that id alone would be quadratic.
        columns = [column, "task_id"] if column == "call_id" else [column]
        op.create_index(f"workflow_steps_{column}", "workflow_steps", columns, **condition)
    for name, query in views(sqlite).items():
        run(f"CREATE VIEW workflow_audit_{name} AS {query}")
    for table, columns in APPEND_ONLY.items():
        for statement in (sqlite_triggers if sqlite else postgres_triggers)(table, *columns):
            run(statement)


def downgrade():
    sqlite = op.get_bind().dialect.name == "sqlite"
    for table in APPEND_ONLY:
        if sqlite:
            for change in "update", "delete", "replace":
                run(f"DROP TRIGGER {table}_no_{change}")
        else:
            run(f"DROP FUNCTION {table}_guard CASCADE")
    for name in views(sqlite):
        run(f"DROP VIEW workflow_audit_{name}")
    for column in INDEXES:
        op.drop_index(f"workflow_steps_{column}")
