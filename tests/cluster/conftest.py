import pytest

from tests.cluster.nodes import Cluster, Effects, check_every_turn
from tests.cluster.temporal import TemporalServer


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def temporal():
    """Shared, so a test that stops its server starts one of its own."""
    with TemporalServer() as server:
        yield server


@pytest.fixture
def effects(tmp_path):
    return Effects(tmp_path / "effects")


@pytest.fixture
async def cluster(tmp_path, database_url, temporal):
    with Cluster(tmp_path, database_url, temporal) as cluster:
        yield cluster
        await check_every_turn(database_url)
