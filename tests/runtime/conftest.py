import pytest

from tests.support.clerk import Rig


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def rig(request):
    """For behaviour that has no SQL of its own. The rules and the races override it, and run on both every day."""
    with Rig(request.getfixturevalue("sqlite_url" if request.param == "sqlite" else "_schema_url")) as rig:
        yield rig
