"""A stand-in for a payment provider. It keeps a SQLite file of its own and knows nothing of the log.

It pays every refund that it is asked for, even the same one twice, so a repeat would show in `refunds()`.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (order_id TEXT PRIMARY KEY, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (refund_id INTEGER PRIMARY KEY, order_id TEXT, cents INTEGER, reference TEXT);
CREATE TABLE IF NOT EXISTS receipts (idempotency_key TEXT PRIMARY KEY, order_id TEXT);
INSERT OR IGNORE INTO orders VALUES ('A123', 'kettle', 4200), ('B456', 'teapot', 1850);
"""


class Order(BaseModel):
    order_id: str
    item: str
    cents: int


class Refund(BaseModel):
    refund_id: int
    order_id: str
    cents: int
    reference: str


class Declined(Exception):
    """The provider turned the request down, and did nothing."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Payments:
    """The payment provider's client.

    `reply_delay` is the seconds between paying a refund and saying so: the worst time for its caller to die.
    """

    def __init__(self, path: str | Path, *, reply_delay: float = 0) -> None:
        self.path, self._reply_delay = Path(path).absolute(), reply_delay
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(_SCHEMA)

    def add_order(self, order: Order) -> None:
        self._execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?)", order.order_id, order.item, order.cents)

    def order(self, order_id: str) -> Order:
        """Asking for the order `timeout` times out."""
        if order_id == "timeout":
            raise TimeoutError
        if rows := self._execute("SELECT * FROM orders WHERE order_id = ?", order_id):
            return Order(**rows[0])
        raise Declined("ORDER_NOT_FOUND", "There is no such order.")

    def refund(self, order_id: str, cents: int, *, reference: str) -> Refund:
        price = self.order(order_id).cents
        if not 0 < cents <= price:
            raise Declined("INVALID_AMOUNT", f"A refund of this order is 1 to {price} cents.")
        rows = self._execute("INSERT INTO refunds VALUES (NULL, ?, ?, ?) RETURNING *", order_id, cents, reference)
        time.sleep(self._reply_delay)
        return Refund(**rows[0])

    def find_refund(self, *, reference: str) -> Refund | None:
        rows = self._execute("SELECT * FROM refunds WHERE reference = ?", reference)
        return Refund(**rows[0]) if rows else None

    def refunds(self) -> list[Refund]:
        return [Refund(**row) for row in self._execute("SELECT * FROM refunds ORDER BY refund_id")]

    def send_receipt(self, order_id: str, *, idempotency_key: str) -> None:
        """Sends nothing for a key that it has seen."""
        if not self._execute("SELECT 1 FROM refunds WHERE order_id = ?", order_id):
            raise Declined("NOT_REFUNDED", "This order has no refund.")
        self._execute("INSERT OR IGNORE INTO receipts VALUES (?, ?)", idempotency_key, order_id)

    def receipts(self) -> list[str]:
        """The order of each receipt sent."""
        return [row["order_id"] for row in self._execute("SELECT order_id FROM receipts")]

    def _execute(self, statement: str, *values: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(statement, values)]
