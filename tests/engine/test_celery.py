from pathlib import Path

import pytest
from celery import Celery

from tests.support.sql import column
from tests.support.waiting import eventually

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.slow
def test_celery_refunds_once_when_its_worker_is_killed_and_when_a_message_comes_twice(open_shop, sqlite_url, redis_url):
    shop = open_shop(sqlite_url)
    worker = shop.start(
        *("--workdir", SCRIPTS, "--app", "celery_example", "worker", "--concurrency", 2),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        program=["-m", "celery"],
        CELERY_BROKER_URL=redis_url,
        CELERY_RESULT_BACKEND=redis_url,
    )
    try:
        with Celery(broker=redis_url, backend=redis_url, set_as_current=False) as sender:

            def send(order):
                return sender.send_task("run_task", ["support", f"Refund {order}", f"ticket-{order}"])

            def answers(*results):
                return [result.get(timeout=60)["answer"] for result in results]

            hold = shop.server.hold()
            first = send("a")
            hold.wait()
            second = send("a")  # while the first is in flight
            eventually(lambda: sender.backend.client.hlen("unacked") == 2)
            hold.release()
            assert answers(first, second) == ["a", "a"]
            assert answers(send("a")) == ["a"]  # and after it has finished
            assert len(shop.server.requests) == 2

            # Sent once: only Celery's redelivery can finish it.
            assert answers(send("SIGKILL-1")) == ["SIGKILL-1"]
            del first, second  # a result talks to Redis when it is collected
    finally:
        worker.terminate()  # a kill would orphan its pool
        worker.wait()
    assert shop.refunded() == ["SIGKILL-1", "a"]
    assert len(column(sqlite_url, "SELECT seq FROM workflow_audit_steps WHERE kind = 'reconciled'")) == 1
