"""The log's tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def required(**types):
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def optional(**types):
    return [sa.Column(name, kind) for name, kind in types.items()]


def partial_index(name, table, columns, where):
    op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def upgrade():
    text, whole, seconds = sa.Text, sa.Integer, sa.Double
    op.create_table(
        "workflow_tasks",
        *required(id=text, agent=text, fingerprint=text, status=text, token=whole, last_seq=whole),
        *required(tool_errors=whole, created_at=seconds),
        *optional(tenant=text, parent_id=text, code=text, worker=text, due_at=seconds),
        *optional(operation_id=text, operation_version=whole, finished_at=seconds, erased_at=seconds),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("workflow_tasks_created", "workflow_tasks", ["created_at", "id"])
    partial_index("workflow_tasks_due", "workflow_tasks", ["agent", "due_at"], "due_at IS NOT NULL")
    partial_index("workflow_tasks_held", "workflow_tasks", ["worker"], "worker IS NOT NULL")
    partial_index("workflow_tasks_on_operation", "workflow_tasks", ["operation_id"], "operation_id IS NOT NULL")
    partial_index("workflow_tasks_follow_ups", "workflow_tasks", ["parent_id"], "parent_id IS NOT NULL")

    op.create_table(
        "workflow_steps",
        *required(task_id=text, seq=whole, kind=text, at=seconds, actor=text, version=sa.SmallInteger),
        *optional(turn=whole, attempt=whole, call_id=text, operation_id=text, response_id=text, request_id=text),
        *optional(item_id=text, name=text, status=text, code=text, sdk_version=text),
        *optional(input_tokens=whole, output_tokens=whole, facts=text),
        *optional(message=text, masked=text, content=text, trace=text),
        sa.PrimaryKeyConstraint("task_id", "seq"),
    )

    op.create_table(
        "workflow_operations",
        *required(id=text, version=whole, tool=text, effect=text, status=text, attempt=whole, task_id=text),
        *required(threads=text, started_at=seconds, quiet_at=seconds),
        *optional(tenant=text, key=text, digest=text, sensitive=text, call_id=text),
        *optional(settled_at=seconds, settled_by=text, output_seq=whole, result=text, masked_result=text),
        sa.PrimaryKeyConstraint("id"),
    )

    op.create_table(
        "workflow_events",
        sa.Column("id", whole, primary_key=True),
        *required(at=seconds, actor=text, action=text),
        *optional(task_id=text, operation_id=text, attempt=whole, status=text, message=text, masked=text, content=text),
    )
    op.create_index("workflow_events_operation", "workflow_events", ["operation_id"])
    op.create_index("workflow_events_task", "workflow_events", ["task_id"])

    op.create_table(
        "workflow_workers",
        *required(id=text, commits=sa.BigInteger, expires_at=seconds),
        *optional(host=text, lock_path=text),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table("workflow_definitions", *required(hash=text, body=text), sa.PrimaryKeyConstraint("hash"))
    op.create_table(
        "workflow_keyed_tools",
        *required(agent=text, tool=text, signature=text),
        sa.PrimaryKeyConstraint("agent", "tool"),
    )
    op.create_table(
        "workflow_batches",
        *required(prefix=text, digest=text, rough_digest=text, created_at=seconds),
        *optional(sample=text),
        sa.PrimaryKeyConstraint("prefix", "digest"),
    )


def downgrade():
    for table in ("batches", "keyed_tools", "definitions", "workers", "events", "operations", "steps", "tasks"):
        op.drop_table(f"workflow_{table}")
