"""Only whoever started the page can read it."""

import stat

import pytest

from tests.ui.serving import chromium, serving
from workflow.ui.server import account_token


def test_without_the_token_only_the_counts_are_served(sqlite_log_url):
    with serving(sqlite_log_url, token="right") as site:
        paths = ("/", "/?token=", "/?token=wr%C3%B6ng", "/tasks/t", "/step?task=t&seq=1", "/metrics/../")
        assert {site.ask(path).status for path in paths} == {site.ask("/", Cookie="workflow_ui=wrong").status} == {403}
        assert "workflow ui" in site.ask("/").body and site.get("/metrics") and site.get("/healthz")
        welcome = site.ask("/?token=right")
        cookie, *attributes = welcome.headers["Set-Cookie"].split("; ")
        assert (welcome.headers["Location"], "HttpOnly" in attributes) == ("/", True)
        assert (site.ask("/", Cookie=cookie).status, site.ask("/", Cookie=cookie, Host="x.test").status) == (200, 400)


def test_the_token_is_private_and_outlasts_a_restart_if_it_can_be_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKFLOW_STATE_DIR", str(tmp_path / "new"))
    assert account_token() == account_token() == (tmp_path / "new/ui-token").read_text()
    assert stat.S_IMODE((tmp_path / "new/ui-token").stat().st_mode) == 0o600
    monkeypatch.setenv("WORKFLOW_STATE_DIR", str(tmp_path / "new/ui-token/no-folder"))
    assert len({account_token(), account_token(), ""}) == 3


@pytest.mark.slow
def test_a_browser_that_was_given_the_token_goes_on_updating(sqlite_log_url):
    with serving(sqlite_log_url, token="right") as site, chromium() as browser:
        page = browser.new_page()
        page.goto(f"{site.url}/?token=right")
        with page.expect_response(lambda response: response.request.resource_type == "fetch") as update:
            pass
        assert (page.url, update.value.status) == (f"{site.url}/", 200)
