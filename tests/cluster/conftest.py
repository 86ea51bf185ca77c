import pytest


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()
