"""Run by `workflow db upgrade`, which hands over a connection that already holds the migration lock."""

from alembic import context

from workflow.database.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    transactional_ddl=True,
    # The database may hold the user's own tables too.
    include_name=lambda name, kind, _: kind != "table" or name.startswith("workflow_"),
)
with context.begin_transaction():
    context.run_migrations()
