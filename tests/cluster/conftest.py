import pytest

from tests.cluster.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    """Shared, so a test that stops its server starts one of its own."""
    with Postgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()
