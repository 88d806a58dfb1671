import pytest

from tests.ui.serving import serving


@pytest.fixture
def site(history):
    with serving(history.url) as site:
        yield site
