import pytest

from tests.support.history import history, own_history  # noqa: F401
from tests.ui.serving import serving


@pytest.fixture
def site(history):  # noqa: F811
    with serving(history.url) as site:
        yield site
