import pytest
import stamina

import gapless
from support.hosted import Api
from support.vendor import Vendor


@pytest.fixture(autouse=True)
def retries_without_waiting():
    with stamina.set_testing(True, attempts=10, cap=True):
        yield


@pytest.fixture
def vendor():
    server = Vendor()
    yield server
    server.close()


@pytest.fixture
def api(source, tmp_path):
    """A Gapless server in this process."""
    made = Api(tmp_path, source, "store")
    yield made
    made.close()


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def copy(request, make_database):
    """An empty destination of each engine."""
    return make_database(request.param, "copy")


@pytest.fixture
def sqlite_copy(make_database):
    return make_database("sqlite", "copy")


@pytest.fixture
def sync(vendor):
    """Mirrors the vendor's table, and returns how many rows were added, changed and removed."""

    def run(copy, style="watermark", **options):
        result = gapless.mirror(dest=copy.url, **{"api_key": "first-secret", **vendor.arguments(style), **options})
        return result.added, result.changed, result.removed

    return run
