"""The example chat in headless Chromium, as its one command starts it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.log import Log
from tests.support.waiting import eventually
from workflow.examples.payments import Payments

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# Notes every text that an answer has had, so that a test can tell what the customer saw on the way.
RECORDER = """() => {
    window.seen = [];
    const note = () => window.seen.push([...document.querySelectorAll(".answer")].at(-1)?.textContent ?? "");
    new MutationObserver(note).observe(document.querySelector("ol"), {childList: true, subtree: true});
}"""


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    command, printed = [sys.executable, "-m", "workflow.examples.chat", "--port", "0"], folder / "printed"

    def last(pattern):
        return eventually(lambda: re.findall(pattern, printed.read_text()))[-1]

    env = os.environ | {"TMPDIR": str(folder)}
    with printed.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, env=env) as launcher:
        try:
            log = Log(last(r"Log: +(\S+)\n"))
            payments = Payments(Path(log.url.removeprefix("sqlite:///")).with_name("payments.db"))
            urls = {"url": last(r"Chat: +(\S+)/\n"), "staff_url": last(r"Staff: (\S+)\n")}
            yield SimpleNamespace(log=log, payments=payments, last=last, printed=printed, **urls)
        finally:
            launcher.terminate()
    assert launcher.returncode == 0
    for pid in re.findall(r"is process (\d+)", printed.read_text()):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.fixture
def page(browser, chat):
    """A new visitor."""
    troubles = []
    with browser.new_context(base_url=chat.url) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: troubles.append(error))
        page.goto("/")
        page.evaluate(RECORDER)
        yield page
    assert not troubles


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


@pytest.mark.parametrize("victim", ["worker", "web"])
def test_an_answer_survives_a_kill_in_its_middle(chat, page, victim):
    send(page, f"Hello, {victim}")
    expect(page.locator(".answer")).to_contain_text("Hello. I am")
    [(task_id, worker)] = chat.log.query("SELECT id, worker FROM workflow_tasks WHERE status = 'running'")
    pid = worker.split(":")[1] if victim == "worker" else chat.last(r"web is process (\d+)")
    assert f"is process {pid}\n" in chat.printed.read_text()

    os.kill(int(pid), signal.SIGKILL)

    expect(page.locator(".state")).to_have_text("")
    answer, seen = page.locator(".answer").text_content(), page.evaluate("window.seen")
    assert answer.endswith("the last order that you named.")
    assert all(answer.startswith(text) for text in seen), "a word was lost or shown twice"
    assert len(set(seen)) > 3, "the text did not come live"
    kinds = chat.log.column("SELECT kind FROM workflow_audit_steps WHERE task_id = :id", id=task_id)
    assert (kinds.count("request"), kinds.count("response")) == (2 if victim == "worker" else 1, 1)


def test_a_refund_is_approved_confirmed_by_webhook_and_paid_once(chat, page):
    markup = "<img src=x onerror=alert(1)> Refund it again."
    send(page, "Please refund order A123.")
    expect(page.locator(".state")).to_contain_text("approval")
    send(page, markup)
    expect(page.locator(".state").last).to_have_text("Queued.")
    page.reload()
    expect(page.locator(".question")).to_have_text(["Please refund order A123.", markup])
    expect(page.locator(".state")).to_have_text(["Waiting for a colleague's approval.", "Queued."])
    assert chat.payments.refunds() == []

    staff = page.context.new_page()
    staff.goto(chat.staff_url)
    expect(staff.locator("li")).to_contain_text("Order A123: $42.00")
    staff.get_by_role("button", name="Approve").click()

    expect(page.locator(".answer")).to_contain_text(["A123 is refunded.", "A123 was refunded earlier."])
    expect(page.locator(".state")).to_have_text(["", ""])
    assert [(each.order_id, each.cents) for each in chat.payments.refunds()] == [("A123", 4200)]
    assert "payments" in chat.log.column("SELECT actor FROM workflow_events WHERE operation_id IS NOT NULL")
    chat.log.output("verify")


def test_a_visitor_reaches_only_their_own_messages(browser, chat, page):
    path = "/messages/00000000-0000-4000-8000-000000000001"
    sent = [page.request.put(path, data={"text": text}).status for text in ("Order B456?", "Order B456?", "Else", " ")]
    assert sent == [200, 200, 409, 400]
    last_event = page.request.get(f"{path}/events").text().strip().splitlines()[-1]
    assert "teapot" in json.loads(last_event.removeprefix("data: "))["answer"]

    with browser.new_context(base_url=chat.url) as other:
        other.request.get("/")
        assert other.request.get("/messages").json() == []
        assert other.request.get(f"{path}/events").status == 404
        assert other.request.get("/approvals").status == 403
        assert other.request.post("/webhooks/payments", data={"reference": "op_1"}).status == 403
