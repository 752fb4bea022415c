"""What a pass publishes, on both engines."""

from contextlib import closing

import pytest

from gapless.source.interface import BATCH_ROWS
from support.rig import ids, only


def test_writes_arrive_through_the_queue_which_then_is_empty(source, birds):
    source.execute(
        "INSERT INTO birds VALUES (4, 'swift')",
        "UPDATE birds SET name = 'raven' WHERE id = 2",
        "DELETE FROM birds WHERE id = 3",
    )

    def backlog():
        return birds.sequencer.site.source.backlog(birds.state().spec, birds.state().bookmark)

    assert backlog() == 3
    changes = birds.sync()

    assert (ids(changes.put), changes.deleted, changes.rescanned) == ([2, 4], [{"id": 3}], False)
    assert backlog() == 0
    assert not birds.sync()


def test_writes_that_leave_the_table_as_it_was_send_nothing(source, birds):
    source.execute("UPDATE birds SET name = name")
    source.execute(
        "BEGIN", "DELETE FROM birds", "INSERT INTO birds VALUES (3,'kite'), (2,'rook'), (1,'wren')", "COMMIT"
    )
    source.execute("INSERT INTO birds VALUES (9, 'moa')", "DELETE FROM birds WHERE id = 9")
    source.execute("BEGIN", "UPDATE birds SET name = 'dodo'", "ROLLBACK")

    assert not birds.sync()


def test_a_change_to_a_hidden_column_sends_nothing(source, birds):
    birds.follow('[tables.birds]\nhidden = ["name"]\n[tables.birds.watermark]')
    source.execute("UPDATE birds SET name = 'secret'")

    assert not birds.sync()


def test_an_open_transaction_shows_nothing_until_it_commits(source, birds):
    with closing(source.connect()) as db:
        for statement in (
            "BEGIN",
            "UPDATE birds SET name = 'tit'",
            "SAVEPOINT s",
            "DELETE FROM birds",
            "ROLLBACK TO s",
        ):
            db.execute(statement)
        assert not birds.sync()
        db.execute("COMMIT")

    assert ids(birds.sync().put) == [1, 2, 3]


@only("postgres")
def test_a_late_commit_arrives_and_delays_no_other(source, birds):
    with closing(source.connect()) as slow:
        source.execute("INSERT INTO birds VALUES (4, 'before')")
        slow.execute("BEGIN; INSERT INTO birds VALUES (5, 'late')")
        source.execute("INSERT INTO birds VALUES (6, 'after')")
        assert ids(birds.sync().put) == [4, 6]
        slow.execute("COMMIT")

    changes = birds.sync()
    assert (ids(changes.put), changes.rescanned) == ([5], False)


def test_a_new_key_is_a_deletion_and_an_insertion(source, birds):
    source.execute("UPDATE birds SET id = 7 WHERE id = 1")
    changes = birds.sync()

    assert (ids(changes.deleted), ids(changes.put), changes.rescanned) == ([1], [7], False)


@pytest.mark.parametrize(
    ("source", "type_", "before", "after"),
    [
        ("postgres", "numeric", "1.0", "1.00"),
        ("postgres", "interval", "'1 day'", "'24:00:00'"),
        ("sqlite", "text COLLATE NOCASE", "'bob'", "'BOB'"),
        ("sqlite", "", "1", "1.0"),
    ],
    indirect=["source"],
)
def test_a_key_that_compares_equal_but_reads_differently_is_another_key(source, rig, type_, before, after):
    source.execute(f"CREATE TABLE birds (id {type_} PRIMARY KEY)", f"INSERT INTO birds VALUES ({before})")
    rig.follow()
    source.execute(f"UPDATE birds SET id = {after}")
    changes = rig.sync()

    assert [str(row["id"]) for row in changes.deleted + changes.put] == [before.strip("'"), after.strip("'")]


def test_a_soft_delete_is_a_deletion_and_can_be_undone(source, birds):
    birds.follow("[tables.birds]\ndeleted_when = \"name LIKE 'late %' -- a comment\"\n[tables.birds.watermark]")

    source.execute("UPDATE birds SET name = 'late wren' WHERE id = 1", "UPDATE birds SET name = NULL WHERE id = 2")
    assert birds.sync().deleted == [{"id": 1}]

    source.execute("UPDATE birds SET name = 'wren' WHERE id = 1")
    assert ids(birds.sync().put) == [1]


def test_a_keyless_table_counts_each_repeat_of_a_row(source, rig):
    source.execute("CREATE TABLE birds (name text, n int)", "INSERT INTO birds VALUES ('a', 1), ('a', 1), ('b', 2)")
    rig.follow("[tables.birds]")

    source.execute("DELETE FROM birds", "INSERT INTO birds VALUES ('b', 2), ('a', 1), ('a', 1)")
    rig.sync()
    assert rig.state().changes == 3

    source.execute("DELETE FROM birds WHERE n = 1", "INSERT INTO birds VALUES ('a', 1), ('b', 2)")
    rig.sync()
    assert rig.state().changes == 3 + 2
    assert sorted(rig.rows()) == [("a", 1), ("b", 2), ("b", 2)]


def test_a_polled_view_is_rescanned_on_its_schedule_and_nothing_is_installed(source, rig):
    source.execute(
        "CREATE TABLE animals (id int PRIMARY KEY, legs int)",
        "INSERT INTO animals VALUES (1, 2), (2, 4)",
        "CREATE VIEW birds AS SELECT id FROM animals WHERE legs = 2",
    )
    rig.follow('[tables.birds]\npk = ["id"]\npoll = "5m"\n[tables.birds.watermark]')
    source.execute("UPDATE animals SET legs = 6 - legs")

    rig.jump(200)
    assert not rig.sync()
    rig.jump(101)
    changes = rig.sync()

    assert (ids(changes.deleted), ids(changes.put)) == ([1], [2])
    assert rig.sequencer.site.source.uninstall() == 0


@pytest.mark.parametrize("source", ["sqlite", "postgres"], indirect=True)
def test_huge_rows_after_small_ones_come_in_batches_of_bounded_size(source, birds):
    huge = "hex(zeroblob(500000))" if source.engine == "sqlite" else "repeat('x', 1000000)"
    source.execute(
        "WITH RECURSIVE n (i) AS (SELECT 4 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)"
        f" INSERT INTO birds SELECT i, CASE WHEN i BETWEEN 1001 AND 1080 THEN {huge} END FROM n"
    )
    site = birds.sequencer.site
    spec = birds.state().spec
    with closing(site.source.snapshot(site.store.id)) as snapshot, closing(snapshot.table(spec, "")) as table:
        batches = [list(map(len, batch.bodies)) for batch in table.all_rows()]

    assert sum(map(len, batches)) == 20_000
    assert max(map(sum, batches)) < 35_000_000
    assert max(map(len, batches[-3:])) == BATCH_ROWS  # the huge rows have not made later batches small
