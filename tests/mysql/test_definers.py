"""A trigger fails the application's write if the account that it runs as is gone, or has lost a right."""

import pymysql
import pytest

from gapless.errors import GaplessError
from gapless.source.mysql import memory
from support.database import Database
from support.rig import ids

LOSSES = ["DROP USER {}", "REVOKE TRIGGER ON * FROM {}", "REVOKE INSERT ON * FROM {}"]


@pytest.fixture
def lose(source, site, rig, user, monkeypatch):
    """Another user has installed the triggers. This runs a statement on that account, which makes writes fail."""
    monkeypatch.setattr(memory, "_REVIEW_EVERY", 0)
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
    site.source = former = user("ALL ON *")
    rig.follow().stop()
    site.source = Database(source.url)

    def run(*statements):
        for statement in statements:
            source.server.admin(statement.format(f"{former.name}@'127.0.0.1'"), source.url.rpartition("/")[2])
        with pytest.raises(pymysql.Error, match=former.name):
            source.execute("DELETE FROM birds")

    run.former = former
    return run


@pytest.mark.parametrize("loss", LOSSES)
def test_a_running_server_notices_and_takes_the_triggers_over(source, rig, lose, loss):
    assert not rig.follow().with_work()
    lose(loss)

    assert rig.with_work() == {"birds"}
    rig.sync()
    source.execute("DELETE FROM birds")
    assert ids(rig.sync().deleted) == [1]


def test_check_and_status_name_it_and_install_mends_it(source, site, rig, lose):
    lose("REVOKE ALL ON * FROM {}", "GRANT SELECT, INSERT ON * TO {}", f"GRANT TRIGGER ON {probe_of(source)} TO {{}}")
    site.configure("[tables.birds.watermark]")

    assert "Misfit: Writes fail" in site.run("check", code=1).stdout
    assert "Writes fail" in site.run("status", code=1).stdout
    site.run("install")
    source.execute("DELETE FROM birds")
    assert ids(rig.start().sync().deleted) == [1]


def probe_of(source):
    return source.query("SHOW TABLES LIKE '%00000000'")[0][0]


def test_a_server_that_may_not_mend_it_has_a_fault(source, site, rig, user, lose):
    site.source = user("SELECT, INSERT, UPDATE, DELETE ON *", "TRIGGER ON birds")
    rig.follow().with_work()
    source.server.admin(f"REVOKE TRIGGER ON birds FROM {site.source.name}@'127.0.0.1'", source.url.rpartition("/")[2])
    lose("DROP USER {}")

    with pytest.raises(GaplessError, match="Writes fail"):
        rig.sync()
    assert "does not exist" in rig.state().fault


@pytest.mark.parametrize("loss", LOSSES)
def test_a_server_whose_own_account_is_the_one_has_a_fault(source, site, rig, lose, loss):
    site.source = lose.former
    rig.follow().with_work()
    lose(loss)

    with pytest.raises(GaplessError, match="Writes fail"):
        rig.sync()
    with pytest.raises(GaplessError):
        rig.sync()
    if "TRIGGER" not in loss:  # it could still take the triggers off
        source.execute("DELETE FROM birds")
