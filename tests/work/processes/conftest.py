import pytest

from pullcord.work import reserves
from tests.work.processes.support import hosting


@pytest.fixture
async def host():
    async with hosting() as host:
        yield host


@pytest.fixture
def reserved():
    """What a stop needs is the whole process's, so a count of leaks is taken with it in place."""
    reserves.hold()
    yield
    reserves.release()
