import pytest

from gapless.store import open_store


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def location(request, make_database, tmp_path):
    """Where a new store goes. A test for one engine parametrizes this, indirectly."""
    if request.param == "sqlite":
        return str(tmp_path / "store")
    url = make_database("postgres").url
    if request.param == "pgbouncer":
        return request.getfixturevalue("pooler")(request.getfixturevalue("cluster")).url(url)
    return url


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
