import os
import pwd
import socket

from sqlalchemy import make_url

from tests.support.history import shop_at


def test_every_decision_is_stored_with_its_login_host_and_role_whatever_by_says(own_history, monkeypatch):
    monkeypatch.setenv("LOGNAME", "cfo")
    own_history.output("approve", "awaiting", "--by", "The CFO")
    own_history.output("erase", "flaky", "--by", "The CFO")
    with shop_at(own_history.url) as shop:
        shop.clock.advance(600)
        shop.engine.resolve(shop.engine.get("unknown").blocked.operation_id, failed=True, by="The CFO")
    role = make_url(own_history.url).username
    expected = f"{pwd.getpwuid(os.getuid()).pw_name}@{socket.gethostname()}{f' as {role}' if role else ''}"
    decisions = [row for row in own_history.objects("audit", "decisions") if row["actor"] == "The CFO"]
    assert {row["action"]: row["origin"] for row in decisions} == dict.fromkeys(
        ("approve", "erase", "resolve"), expected
    )
