from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually
from workflow import Agent, Engine


@pytest.mark.slow
def test_a_wait_for_the_database_is_said_once_and_without_its_password(own_postgres, caplog):
    url = own_postgres.create_database() + "?password=hunter2"
    with Engine([Agent("support")], url) as engine, ThreadPoolExecutor() as pool:
        caplog.clear()  # of the news that a log was created
        own_postgres.stop()
        try:
            submitted = pool.submit(engine.submit, "support", "Hi")
            eventually(lambda: caplog.records)
        finally:
            own_postgres.start()
        assert submitted.result().status == "queued"
    (warning,) = caplog.messages
    assert warning.startswith("Waiting for the database postgresql://") and "hunter2" not in warning
