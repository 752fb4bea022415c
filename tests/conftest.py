import gc
import os
import re
import shutil
import signal
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from gapless.sequencer.scheduling import freshness  # noqa: E402
from support import mysql, patience  # noqa: E402
from support.database import Database  # noqa: E402
from support.pgbouncer import PgBouncer, find_pgbouncer  # noqa: E402
from support.postgres import Cluster, Pair, find_tools  # noqa: E402
from support.release import release_command  # noqa: E402
from support.rig import Rig  # noqa: E402
from support.site import Site  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# The tests that `make test` leaves to `make test-more`, by their ids.
MORE = [
    r"^tests/mysql/|\[.*(mysql|mariadb)",  # the third engine
    r"^tests/cluster/",  # many servers
    r"^tests/clients/|test_(real_vendors|migration_tools|console|guides)\.py",  # other people's programs
    r"test_every_guarantee_holds\[(?!sqlite)|test_a_deliberate_fault_is_caught",  # long rounds
]


@pytest.hookimpl(tryfirst=True)  # before -m picks among them
def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in MORE):
            item.add_marker("more")
    items.sort(key=lambda item: item.path.parent.name not in ("torture", "clients"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all the modules and tests again


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def patient_servers():
    patience.lengthen()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/startup"), prepend=os.pathsep)
        yield


@pytest.fixture
def impatient(monkeypatch):
    """A server in this process gives up on a busy table at the usual time."""
    monkeypatch.setattr(freshness, "PATIENCE", patience.USUAL)


@pytest.fixture(scope="session")
def require():
    """Skip a test whose program is not installed. In CI that is a failure."""

    def check(found, hint):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(hint)
        return found

    return check


@pytest.fixture(scope="session")
def cluster(require):
    require(find_tools(), "PostgreSQL is not installed: put initdb on PATH (on Debian, apt-get install postgresql)")
    made = Cluster(logical=True)
    yield made
    made.remove()


@pytest.fixture(scope="session")
def mysql_server(require):
    """Gives the server of "mariadb" or "mysql", which starts on first use."""
    with ExitStack() as stack:

        @cache
        def server(engine):
            require(mysql.find_server(engine), mysql.HINTS[engine])
            made = mysql.Server(engine)
            stack.callback(made.remove)
            return made

        yield server


@pytest.fixture(scope="module")
def chromium(require):
    from selenium import webdriver

    hint = "Chromium is not installed (on Debian, apt-get install chromium chromium-driver)"
    options = webdriver.ChromeOptions()
    options.binary_location = require(shutil.which("chromium"), hint)
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # it refuses to start as root otherwise
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(require(shutil.which("chromedriver"), hint))) as driver:
        yield driver


@pytest.fixture(scope="session")
def release(require, tmp_path_factory):
    """The command that runs Gapless 0.1.0, for `site.command`."""
    return require(release_command(tmp_path_factory.mktemp("release")), "0.1.0 is not in this copy's git history")


@pytest.fixture(scope="session")
def second_release(require, tmp_path_factory):
    command = release_command(tmp_path_factory.mktemp("release"), "0.2.0")
    return require(command, "0.2.0 is not in this copy's git history")


@pytest.fixture
def pair(cluster):
    """A primary and a standby of the test's own, which it may stop. (`cluster` skips it if need be.)"""
    made = Pair()
    yield made
    made.remove()


@pytest.fixture
def pooler(require):
    """Starts a PgBouncer in front of a cluster."""
    require(find_pgbouncer(), "PgBouncer is not installed (on Debian, apt-get install pgbouncer)")
    with ExitStack() as stack:
        yield lambda cluster, **options: stack.enter_context(closing(PgBouncer(cluster, **options)))


@pytest.fixture
def make_database(request, tmp_path):
    """Makes an empty database of an engine: "sqlite", "postgres", "mariadb", "mysql" or "duckdb"."""

    def make(engine, name="app"):
        if engine == "postgres":
            cluster = request.getfixturevalue("cluster")
            url = cluster.create_database()
            request.addfinalizer(lambda: cluster.drop_database(url))
            return Database(url)
        if engine in mysql.HINTS:
            server = request.getfixturevalue("mysql_server")(engine)
            made = Database(server.create_database())
            made.server = server
            request.addfinalizer(lambda: server.drop_database(made.url))
            return made
        return Database(tmp_path / f"{name}.{'duckdb' if engine == 'duckdb' else 'db'}")

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, make_database):
    """An empty source. A test for one engine says @pytest.mark.parametrize("source", ["sqlite"], indirect=True)."""
    return make_database(request.param)


@pytest.fixture
def site(source, tmp_path):
    made = Site(tmp_path, source)
    yield made
    made.close()


@pytest.fixture
def sqlite_site(make_database, tmp_path):
    made = Site(tmp_path, make_database("sqlite"))
    yield made
    made.close()


@pytest.fixture
def rig(site):
    made = Rig(site)
    yield made
    made.stop()


@pytest.fixture
def birds(source, rig):
    """A rig that has read in a table of three birds."""
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text)",
        "INSERT INTO birds VALUES (1, 'wren'), (2, 'rook'), (3, 'kite')",
    )
    return rig.follow()
