import pytest

from support.hosted import Api


@pytest.fixture
def make_api(request, make_database, tmp_path):
    """Makes a server whose source and store are both of one engine. MySQL, which is no store, gets SQLite's."""

    def make(engine):
        store = make_database("postgres").url if engine == "postgres" else "store"
        made = Api(tmp_path, make_database(engine), store)
        request.addfinalizer(made.close)
        return made

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def api(request, make_api):
    """Files in which the source has a large part replace this with one that also runs on MariaDB."""
    return make_api(request.param)


@pytest.fixture
def sqlite_api(make_api):
    """For what no engine has a part in."""
    return make_api("sqlite")
