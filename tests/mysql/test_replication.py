"""Where replication would keep triggers from telling every change, `poll` is required, and works."""

from contextlib import closing

import pytest

from gapless.errors import ConfigError
from gapless.source import open_source
from gapless.source.mysql import memory
from support.database import Database
from support.mysql import Server
from support.site import eventually

POLLED = '[tables.birds]\npoll = "1h"\n[tables.birds.watermark]\nwritable = ["name"]'
REPLICATING = {
    "mariadb": ("SHOW MASTER STATUS", "CHANGE MASTER TO", "MASTER"),
    "mysql": ("SHOW BINARY LOG STATUS", "CHANGE REPLICATION SOURCE TO SOURCE_AUTO_POSITION = 0,", "SOURCE"),
}


@pytest.fixture(scope="module", params=["mariadb", "mysql"])
def other(request, mysql_server):
    """A second server, which has a binary log."""
    mysql_server(request.param)  # which skips the test if need be
    server = Server(request.param, options=["--log-bin=binlog", "--server-id=2", "--binlog-format=ROW"])
    yield server
    server.remove()


@pytest.fixture
def source(other, make_database):
    return make_database(other.engine)


def test_a_replica_is_noticed_though_it_is_not_read_only(source, birds, other, monkeypatch):
    monkeypatch.setattr(memory, "_REVIEW_EVERY", 0)
    name, replica = source.url.rpartition("/")[2], source.server
    other.admin(f"CREATE DATABASE {name}; CREATE TABLE {name}.birds (id integer PRIMARY KEY, name longtext)")
    status, change, prefix = REPLICATING[other.engine]
    log, position, *_ = other.admin(status)[0]
    primary = {"HOST": "127.0.0.1", "PORT": other.port, "USER": "root", "LOG_FILE": log, "LOG_POS": position}
    birds.with_work()
    replica.admin(f"{change} {', '.join(f'{prefix}_{k} = {v!r}' for k, v in primary.items())}; START REPLICA")
    try:
        other.admin(f"INSERT INTO {name}.birds VALUES (4, 'swift')")

        def arrived():
            assert source.query("SELECT id FROM birds WHERE id = 4")

        eventually(arrived)
        with pytest.raises(ConfigError, match=r"is a replica.*poll"):
            birds.sync()
        with closing(open_source(replica.url(name, "root"))) as privileged:
            assert "is a replica" in privileged.relation("birds").obstacle
        assert len(birds.follow(POLLED).rows()) == 4
    finally:
        replica.admin("STOP REPLICA; RESET REPLICA ALL")


def test_a_server_that_logs_statements_needs_poll_and_can_be_patched(site, rig, other):
    site.source = Database(other.create_database())
    site.source.execute("CREATE TABLE birds (id integer PRIMARY KEY, name text)", "INSERT INTO birds VALUES (1, 'a')")
    other.admin("SET GLOBAL binlog_format = STATEMENT")
    try:
        assert "binlog_format is STATEMENT" in site.configure("[tables.birds]").run("check", code=1).stdout
        gapless = rig.follow(POLLED).sequencer.site.source
        assert gapless.update(rig.state().spec, [1], None, {"name": "jay"}) == b'{"id":1,"name":"jay"}'
    finally:
        other.admin("SET GLOBAL binlog_format = ROW")
