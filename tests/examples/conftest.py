import pytest

from tests.support.rig import Rig


@pytest.fixture
def server(sqlite_url):
    """The examples have no client of their own, so they find the model through the environment."""
    with Rig(sqlite_url) as rig:
        yield rig.server
