from tests.support.history import history, own_history  # noqa: F401
