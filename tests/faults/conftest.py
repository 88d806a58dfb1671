import pytest

from tests.support.rig import Rig


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request):
    """For behaviour that has no SQL of its own. Files about races override it with `database`."""
    return request.getfixturevalue("sqlite_url" if request.param == "sqlite" else "_schema_url")


@pytest.fixture
def rig(url):
    with Rig(url) as rig:
        yield rig
