import pytest

from support.hosted import Api


@pytest.fixture(params=["sqlite", "postgres"])
def api(request, make_database, tmp_path):
    """A server whose source and store are both of one engine."""
    store = "store" if request.param == "sqlite" else make_database("postgres").url
    made = Api(tmp_path, make_database(request.param), store)
    yield made
    made.close()


@pytest.fixture
def sqlite_api(make_database, tmp_path):
    """For what no engine has a part in."""
    made = Api(tmp_path, make_database("sqlite"), "store")
    yield made
    made.close()
