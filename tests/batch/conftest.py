import pytest

from tests.support.refunds import Refunds


@pytest.fixture
def shop(tmp_path, sqlite_url, monkeypatch):
    with Refunds(tmp_path, sqlite_url) as refunds:
        for name, value in refunds.env.items():
            monkeypatch.setenv(name, value)
        yield refunds
