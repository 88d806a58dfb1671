import pytest

from tests.ui.office import Office
from tests.ui.serving import serving


@pytest.fixture
def site(history):
    with serving(history.url) as site:
        yield site


@pytest.fixture
def office(rig):
    with Office(rig) as office:
        yield office
