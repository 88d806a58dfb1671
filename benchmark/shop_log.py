"""Makes a month of a shop's support desk: 500 tasks that the engine runs, multiplied in SQL.

Every id, order number and customer holds `FIRST`, and each copy has its own number in that place.
"""

import random
import re
import time
from datetime import timedelta

from sqlalchemy import inspect

from tests.support.rig import Rig
from tests.support.sql import column, connect, query
from workflow import Agent, Cap, ToolError, tool
from workflow.database import tables
from workflow.testing import Reply, SettableClock, call, refuse, say

FIRST = "K1000"
DAYS = 30
TENANTS = ["acme"] * 10 + [f"shop-{number}" for number in range(10)]  # one has half of the tasks
SURNAMES = ["Müller", "Okafor", "Nguyen", "García", "Smith", "Kowalski", "Иванова", "Haddad", "Tanaka", "Rossi"]
LARGE_BATCH, LONG_THREAD = "backlog", "long-chat"
THREAD_MESSAGES = 200
# How many single tasks there are of each sort. Batches, threads, children and undos bring the total to 500.
SORTS = {"refund": 146, "where": 95, "letter": 40, "missing": 25, "declined": 10, "large": 10, "reset": 3, "abuse": 5}
SORTS |= {"research": 5, "queued": 2, "undone": 2}
ROWS_OF_LARGE_BATCH, ROWS_OF_SMALL_BATCH, THREADS, MESSAGES = 100, 20, 10, 3
LETTER = "I have been your customer for years, and I am sorry to say that the parcel was crushed.\n\n" * 10
_ASKED = re.compile(r"(\w+): order (\S+) for (\S+ \S+)\.")
_TIMES = {"at", "created_at", "finished_at", "started_at", "settled_at", "quiet_at", "due_at", "wake_at"}
_NAMES = {"task_id", "parent_id", "caller_id", "batch", "thread", "key", "facts", "message", "content", "masked"}


@tool(effect="read")
def lookup(order: str, customer: str, in_full: bool) -> dict:
    """Find an order."""
    if order.endswith("X"):
        raise ToolError("ORDER_NOT_FOUND", f"There is no order {order}")
    lines = [{"sku": f"SKU-{4000 + line}", "item": "Stoneware mug", "cents": 1250} for line in range(16 * in_full)]
    return {"order": order, "customer": customer, "status": "delivered", "parcel": f"P{order[::-1][:3]}{order[:5]}"} | (
        {"lines": lines} if lines else {}
    )


@tool(
    key="order",
    sensitive=("card",),
    settle=0,
    approval=lambda ctx, cents, **_: cents > 50_000,
    caps=[Cap(10**9, of="cents", window=2 * DAYS * 86400)],
)
def refund(order: str, cents: int, card: str) -> dict:
    """Refund an order."""
    if card.endswith("0002"):
        raise ToolError("DECLINED", "The card was declined", retryable=True)
    if card.endswith("0119"):
        raise ConnectionError("Reset by peer")
    return {"receipt": f"R{order[::-1][:3]}{order[:5]}", "cents": cents}


@tool(undoes=refund)
def charge_back(order: str) -> str:
    """Take a refund back."""
    return "charged"


def _model(turn):
    sort, order, customer = _ASKED.search(turn.input).groups()
    card = {"declined": "4000-0000-0000-0002", "reset": "4000-0000-0000-0119"}.get(sort, "4111-2222-3333-4444")
    find = call("lookup", order=order + "X" * (sort == "missing"), customer=customer, in_full=sort == "letter")
    pay = call("refund", order=order, cents=90_000 if sort == "large" else 1250, card=card)
    script = {"where": [find], "missing": [find], "abuse": [refuse("I cannot help with that.")], "chat": []}
    script["research"] = [call("tracker", input=f"where: order {order} for {customer}.")]
    entries = script.get(sort, [find, pay])
    entry = entries[turn.number] if turn.number < len(entries) else say(f"That is settled for order {order}.")
    return Reply(entry, usage={"input_tokens": 900 + 150 * turn.number, "output_tokens": 40})


def _run_originals(url, seconds):
    """Runs the first copy, whose tasks are spread over the first `seconds` of the month."""
    chance, numbers, clock = random.Random(1), iter(range(100, 1000)), SettableClock()
    clock.advance(-DAYS * 86400)

    def asking(sort):
        name = f"{chance.choice(['Ana', 'Jonas', 'Mei', 'Omar'])} {chance.choice(SURNAMES)}"
        return f"{sort}: order {FIRST}-{next(numbers)} for {name}. " + (LETTER if sort == "letter" else "Please help.")

    def options():
        id, user = f"task_{chance.getrandbits(108):027x}{FIRST}", f"u{chance.randrange(1000)}{FIRST}"
        return {"id": id, "tenant": chance.choice(TENANTS), "context": {"user": user}, "metadata": {"via": "web"}}

    with Rig(url, _model, clock=clock) as rig:
        given = {"client": rig.client(), "prices": {"input": 2.5, "output": 10.0}}
        tracker = Agent("tracker", tools=[lookup], **given)
        engine = rig.open(
            Agent("support", tools=[lookup, refund, charge_back, tracker.as_tool()], **given), tracker, lease=seconds
        )
        for number in range(THREAD_MESSAGES):
            text = f"chat: order L-{number} for Ana Rossi."
            engine.run("support", text, id=f"{LONG_THREAD}-{number}", thread=LONG_THREAD, tenant="acme")
        for name, rows in (LARGE_BATCH, ROWS_OF_LARGE_BATCH), (f"nightly-{FIRST}", ROWS_OF_SMALL_BATCH):
            sorts = chance.choices(["refund", "where", "missing", "declined", "abuse"], [70, 20, 5, 3, 2], k=rows)
            listed = [
                {"id": f"{name[0]}{row}-{FIRST}", "input": asking(sort), "tenant": "acme"}
                for row, sort in enumerate(sorts)
            ]
            engine.batch("support", listed, name=name)
        for thread in range(THREADS):
            same = {"thread": f"chat-{thread}-{FIRST}", "tenant": chance.choice(TENANTS)}
            for _ in range(MESSAGES):
                engine.run("support", asking("chat"), **options() | same)
        sorts = [sort for sort, count in SORTS.items() for _ in range(count)]
        chance.shuffle(sorts)
        for sort in sorts:
            clock.advance(0.9 * seconds / len(sorts))
            if sort == "queued":
                engine.submit("support", asking("where"), not_before=timedelta(days=chance.randrange(2)), **options())
            else:
                task = engine.run("support", asking(sort), **options())
            if sort == "undone":
                engine.wait(engine.undo(task.id, by="ana").id)


def _in_copy(table, name, seconds):
    """SQL for a column's value in copy `n`. A greater number is later."""
    if name in _TIMES:
        return f"{name} + n * {seconds}"
    if name in ("operation_id", "undo_id", "response_id", "request_id") or (
        table is tables.operations and name == "id"
    ):
        return f"{name} || n"
    if name in ("key_likeness", "plain_likeness"):
        return f"{name} / 2 + n"
    if name == "call_id":
        return "replace(call_id, 'call_', 'call_' || n)"
    if name in _NAMES or name == "id" or (table is tables.named_batches and name == "name"):
        numbered = f"replace({name}, '{FIRST}', '{FIRST[0]}' || ({FIRST[1:]} + n))"
        return f"replace(replace({numbered}, 'child_', 'child_' || n || '_'), 'undo_', 'undo_' || n || '_')"
    return name


def _multiply(url, copies, seconds):
    owners = {tables.tasks: "id", tables.operations: "task_id", tables.steps: "task_id"}
    for table, owner in (owners | {tables.named_batches: "name", tables.batch_spending: "batch"}).items():
        names = table.c.keys()
        in_time = next((f", {name}" for name in names if name in _TIMES), "")
        in_time += ", seq" if table is tables.steps else ""
        # The oldest first, and each task's rows together, as in a log that grew.
        query(
            url,
            f"""
            INSERT INTO {table.name} ({", ".join(names)})
            WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
            SELECT {", ".join(_in_copy(table, name, seconds) for name in names)}
            FROM numbers CROSS JOIN {table.name}
            WHERE n <= {copies} AND {owner} NOT LIKE '{LONG_THREAD}%' AND {owner} <> '{LARGE_BATCH}'
            ORDER BY n{in_time}""",
        )
    sums = ", ".join(f"{name} = {name} * {copies + 1}" for name in ("responses", "tokens", "cost"))
    query(url, f"UPDATE {tables.batch_spending.name} SET {sums} WHERE batch = '{LARGE_BATCH}'")
    # The copies' ids are not those of their keys, which an agent takes for a changed key until that is accepted.
    query(url, f"UPDATE {tables.keyed_tools.name} SET accepted_at = {time.time()}")


def fill(url, tasks):
    """Makes a log of at least this many tasks, unless the database has one."""
    with connect(url) as connection:
        if inspect(connection).has_table(tables.tasks.name):
            return
    rounds = -(-tasks // 500)
    seconds = DAYS * 86400 / rounds
    _run_originals(url, seconds)
    _multiply(url, rounds - 1, seconds)
    if not url.startswith("sqlite"):
        with connect(url) as connection:  # upkeep that would otherwise start during the timing
            connection.connection.dbapi_connection.autocommit = True
            connection.exec_driver_sql("VACUUM ANALYZE")
            connection.exec_driver_sql("CHECKPOINT")


def size(url):
    """The numbers of tasks and of steps."""
    return [column(url, f"SELECT count(*) FROM workflow_{name}")[0] for name in ("tasks", "steps")]
