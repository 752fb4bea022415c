"""A session that is ended in the middle of a COPY means "try again", for each part that writes by COPY."""

from contextlib import closing

import pytest

from gapless.db.postgres import connect, copying
from gapless.errors import TryAgainError
from gapless.loading.kinds import Kind, TargetTable
from gapless.loading.targets import Target, open_database
from gapless.mirroring.columns import CopyColumn, Shape
from gapless.mirroring.destinations.postgres import Postgres
from gapless.store.postgres.database import ConnectionPool, Database


@pytest.fixture
def database(make_database):
    made = make_database("postgres")
    made.execute("CREATE TABLE birds (id bigint)")
    return made


@pytest.fixture(params=["direct", "pgbouncer"])
def url(request, database, cluster):
    return database.url if request.param == "direct" else request.getfixturevalue("pooler")(cluster).url(database.url)


@pytest.fixture
def cut_off(database):
    """Yields one item, having ended the session that is waiting for it."""

    def items(item):
        ended = database.query(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND state = 'active' AND query LIKE 'COPY%'"
        )
        assert ended == [(True,)]
        yield item

    return items


def test_store(url, cut_off):
    with closing(ConnectionPool(Database(url), 1)) as lane:
        with pytest.raises(TryAgainError), lane.transaction() as transaction:
            transaction.copy("birds", ["int8"], cut_off([7]))

        assert lane.run("SELECT * FROM birds") == []


def test_load(url, cut_off):
    with pytest.raises(TryAgainError), open_database(url) as source:
        target = Target(source, "birds", 1)
        target.create_stage(TargetTable((target.new_column("id", Kind.INTEGER),), ()))
        target.fill_stage(cut_off([[2], [7]]))


def test_mirror(url, database, cut_off):
    shape = Shape((CopyColumn("id", "id", "integer"),))
    with closing(Postgres(url)) as copy, pytest.raises(TryAgainError), copy.transaction():
        copy.insert("birds", shape, [[2]])
        copy.insert("birds", shape, [list(cut_off(7))])

    assert database.query("SELECT * FROM birds") == []


def test_fault_of_our_own_is_not_taken_for_a_lost_connection(database):
    with closing(connect(database.url)) as db, pytest.raises(ValueError, match="seven"), copying(db, "birds") as copy:
        copy.write_row([int("seven")])
