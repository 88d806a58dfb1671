"""SQLite or Postgres: connections, tables, the writer, and which workers are alive."""
