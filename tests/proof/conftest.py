import pytest

pytest.register_assert_rewrite("tests.proof.logs", "tests.proof.simulation")


@pytest.fixture
def log(log_url):
    from tests.proof.logs import ReusedLog  # after the call above, so that its assertions show their values

    with ReusedLog(log_url) as log:
        yield log
