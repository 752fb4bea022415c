import pytest

from gapless.store import open_store


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, make_database, tmp_path):
    """Where a new store goes. A test for one engine parametrizes this, indirectly."""
    return make_database("postgres").url if request.param == "postgres" else str(tmp_path / "store")


@pytest.fixture
def opened():
    """Opens stores, as so many processes would, and closes them after the test."""
    stores = []

    def open_(location, clock=None):
        stores.append(open_store(location, clock))
        return stores[-1]

    yield open_
    for store in stores:
        store.close()


@pytest.fixture
def store(location, opened):
    return opened(location)
