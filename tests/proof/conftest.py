import pytest

from tests.proof.logs import Log


@pytest.fixture
def log(database):
    with Log(database) as log:
        yield log
