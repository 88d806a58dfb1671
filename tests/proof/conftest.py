import pytest

pytest.register_assert_rewrite("tests.proof.logs", "tests.proof.simulation")


@pytest.fixture
def log(database):
    from tests.proof.logs import Log  # after the call above, which makes its assertions show their values

    with Log(database) as log:
        yield log
