"""The log in SQLite or Postgres."""
