"""Plain SQL on a test's database, through a connection that is not the engine's."""

from contextlib import contextmanager

from sqlalchemy import NullPool, create_engine, text


@contextmanager
def connect(url):
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg://", 1), poolclass=NullPool)
    with engine.begin() as connection:
        yield connection


def query(url, statement, **parameters):
    """The rows, if the statement has any. It is committed."""
    with connect(url) as connection:
        result = connection.execute(text(statement), parameters)
        return result.all() if result.returns_rows else None


def column(url, statement, **parameters):
    return [row[0] for row in query(url, statement, **parameters)]
