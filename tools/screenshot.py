"""Runs a batch against the scripted server, and photographs the inbox as docs/images/page.png.

    python -m tools.screenshot [--all FOLDER]

With --all, every kind of page goes to FOLDER as well: light, dark and narrow.
"""

import argparse
import logging
import random
import tempfile
from pathlib import Path

from tests.ui.serving import anything, chromium, serving
from workflow import Agent, Engine, ToolError, tool
from workflow.testing import ScriptedServer, SettableClock, call, refuse, say

IMAGE = Path(__file__).parents[1] / "docs" / "images" / "page.png"
TASKS = 150
LOOKS = {"light": ("light", 1200), "dark": ("dark", 1200), "narrow": ("light", 390)}


@tool(key="order_id", approval=lambda ctx, order_id, cents, card: cents > 50_000, sensitive=("card",))
def refund(order_id: str, cents: int, card: str) -> dict:
    """Refund an order."""
    if order_id == "A1131":
        raise ConnectionError("The payment service closed the connection")
    if int(order_id[1:]) % 13 == 0:
        raise ToolError("CARD_EXPIRED", "The card has expired")
    return {"refunded": cents}


def model(turn):
    order = turn.input.split()[-1]
    if turn.number == 0:
        cents = {"A1140": 84_900, "A1146": 129_000}.get(order, 4200)
        return (
            refuse("I cannot help with that.")
            if int(order[1:]) % 37 == 0
            else call("refund", order_id=order, cents=cents, card="4111111111111111")
        )
    done = turn.outputs[0]["ok"]
    return say(f"Order {order} is refunded." if done else f"The card for order {order} has expired.")


def fill(url):
    """The engine's clock starts in the past and is moved on, so that the batch spans the chart."""
    chance, clock = random.Random(1), SettableClock(skip_waits=True)
    clock.advance(-860)
    with ScriptedServer(model) as server:
        agent = Agent("refunds", tools=[refund], client=server.client())
        with Engine([agent], url, clock=clock) as engine:
            for number in range(TASKS):
                engine.run(
                    agent, f"Refund order A{1000 + number}", id=f"ticket-{7000 + number}", tenant="acme", by="sam"
                )
                clock.advance(chance.expovariate(TASKS / 900))
            return engine.get("ticket-7131").blocked.operation_id


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", type=Path, metavar="FOLDER")
    folder = parser.parse_args().all
    logging.disable(logging.WARNING)
    IMAGE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="shop-") as scratch:
        url = f"sqlite:///{scratch}/workflow.db"
        operation = fill(url)
        with serving(url, may=anything) as site, chromium() as browser:
            page = browser.new_page(viewport={"width": 1200, "height": 830})
            page.goto(f"{site.url}/inbox")
            page.get_by_text("Change the arguments").first.click()
            page.screenshot(path=IMAGE)
            paths = {
                "overview": "/",
                "inbox": "/inbox",
                "task": "/tasks/ticket-7131",
                "operation": f"/operations/{operation}",
            }
            for look, (scheme, width) in LOOKS.items() if folder else ():
                page = browser.new_page(viewport={"width": width, "height": 1700}, color_scheme=scheme)
                for name, path in paths.items():
                    page.goto(site.url + path)
                    page.screenshot(path=folder / f"{name}-{look}.png")
                page.get_by_role("button", name="It happened").click()
                page.screenshot(path=folder / f"asked-{look}.png")
    print(f"{IMAGE}: {IMAGE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
