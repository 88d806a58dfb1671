"""Tasks under Celery. A message may arrive any number of times, since `engine.run(id=...)` is safe to repeat.

export WORKFLOW_APP=app.py WORKFLOW_DATABASE_URL=postgresql://... CELERY_BROKER_URL=redis://localhost
celery --workdir scripts --app celery_example worker
celery --workdir scripts --app celery_example call run_task --args '["support", "Refund order 42", "ticket-7"]'
"""

import os
from functools import cache

from celery import Celery, Task

from workflow import DatabaseError, Engine, Status, load_app

app = Celery("workflow")
app.conf.update(
    # Acknowledge at the end, so that a killed worker's message is delivered again.
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    worker_prefetch_multiplier=1,
    # How long Redis waits before it hands on the message of a worker that vanished. Too soon does no harm here.
    broker_transport_options={"visibility_timeout": 300},
)


@cache
def engine() -> Engine:
    """Made on first use, which is after Celery has forked: threads and connections do not survive a fork."""
    return Engine(load_app(os.environ["WORKFLOW_APP"]))


@app.task(name="run_task", bind=True, autoretry_for=(DatabaseError,), max_retries=None, default_retry_delay=30)
def run_task(self: Task, agent: str, input: str, id: str) -> dict[str, object]:
    """The sender chooses `id` from the business event, so that sending twice is harmless too."""
    task = engine().run(agent, input, id=id)
    if task.status in (Status.QUEUED, Status.RUNNING, Status.WAITING):
        raise self.retry()  # the provider is down, say; the task carries on from its last step
    return task.to_json()
