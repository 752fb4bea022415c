"""A first read that was cut off goes on from its last part, and ends as exact as any other."""

import threading

import pytest

import gapless
from gapless.sequencer.passes import first_read
from gapless.sequencer.passes.table import StoppedError, Turn
from gapless.store.interface import PassRunningError
from support.rig import ids, only

ROWS = 14_000
SETTINGS = '[tables.birds]\npk = ["id"]\n[tables.birds.watermark]'
BY_NAME = '[tables.birds]\npk = ["id"]\nowner_column = "name"\n[tables.birds.watermark]'
MEMBERS = '[[members]]\ntable = "keepers"\nowner_column = "name"\nmember_column = "user_id"\n'


class AfterBatches(threading.Event):
    """A request to stop, which comes after so many batches."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def is_set(self):
        self.left -= 1
        return self.left < 0


@pytest.fixture
def settings():
    return SETTINGS


@pytest.fixture
def cut_off(source, rig, settings, monkeypatch):
    """A rig whose first read stopped after a few parts, of one batch each."""
    monkeypatch.setattr(first_read, "SHORTEST_PART", 0)
    source.execute(
        "CREATE TABLE birds (id integer NOT NULL, name text)",
        "CREATE INDEX birds_by_id ON birds (id)",
        f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS})"
        " INSERT INTO birds SELECT i, 'wren' FROM n",
    )
    rig.start(settings)
    with pytest.raises(StoppedError):
        rig.sequencer.passes["birds"].run(wait=1, turn=Turn(AfterBatches(3), tidy=None))
    assert rig.state().layout is None
    assert 0 < rig.state().unfinished.state.rows < ROWS
    rig.jump(2)  # past the reservation
    return rig


def assert_exact(rig, source):
    assert not rig.state().unfinished
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")


def test_it_goes_on_without_reading_the_stored_rows_again_and_takes_the_writes_in_between(source, cut_off):
    source.execute(
        "UPDATE birds SET name = 'rook' WHERE id IN (5, 13000)",
        "DELETE FROM birds WHERE id IN (6, 13001)",
        "INSERT INTO birds VALUES (0, 'kite')",
    )
    with cut_off.sequencer.site.store.write("birds", wait=1) as writer:  # a mark that reading the row would wipe out
        writer.rewrite([(writer.stamps(0, 2**62, 1)[0], b'{"id":1,"name":"marked"}')])

    cut_off.sync()

    assert cut_off.rows() == [(0, "kite"), (1, "marked"), *source.query("SELECT * FROM birds WHERE id > 1 ORDER BY id")]
    source.execute("DELETE FROM birds WHERE id = 1")
    assert not cut_off.sync().rescanned
    assert_exact(cut_off, source)


@pytest.mark.parametrize(
    "upset",
    [
        "DELETE FROM birds WHERE id < 3000",  # so rows that it never read are among those that it skips
        "DELETE FROM birds WHERE id > 10",
        "ALTER TABLE birds ADD COLUMN wings integer",
    ],
)
def test_it_is_exact_though_the_table_has_changed_past_recognition(source, cut_off, upset):
    source.execute(upset)
    cut_off.sync()
    assert_exact(cut_off, source)


@only("sqlite")
@pytest.mark.parametrize(
    "settings",
    [SETTINGS.replace("\n", '\ndeleted_when = "id % 1000 = 0"\ncomplete_since = 2020-01-01T00:00:00Z\n', 1)],
    ids=["complete_since"],
)
def test_with_complete_since_it_ends_with_a_tombstone_for_each_deleted_row(source, cut_off):
    source.execute("INSERT INTO birds VALUES (0, 'gone'), (-1, 'new')")
    assert ids(cut_off.sync().deleted) == list(range(0, ROWS + 1, 1000))
    assert cut_off.rows() == source.query("SELECT * FROM birds WHERE id % 1000 <> 0 ORDER BY id")
    assert cut_off.state().taken_over and cut_off.state().floor == cut_off.state().born


@only("sqlite")
def test_it_takes_new_settings(source, cut_off):
    cut_off.start('[tables.birds]\npk = ["name", "id"]').sync()
    assert_exact(cut_off, source)


@only("sqlite")
@pytest.mark.parametrize("settings", [BY_NAME])
@pytest.mark.parametrize("members", ["", MEMBERS], ids=["as it was", "with members"])
def test_an_owner_has_no_row_until_the_end_and_then_all(source, cut_off, members):
    assert cut_off.rows(owner=b"wren") == []
    source.execute("CREATE TABLE keepers (user_id integer PRIMARY KEY, name text)")

    assert len(cut_off.start(members + BY_NAME).sync(owner="wren").put) == ROWS


@only("sqlite")
def test_a_key_that_repeats_in_a_later_part_is_found(source, cut_off):
    source.execute("INSERT INTO birds VALUES (1, 'again')")
    cut_off.sync()
    assert [row.key for row in cut_off.state().bad_rows] == ["1"]


@only("sqlite")
def test_another_worker_leaves_it_alone_between_two_parts(cut_off):
    cut_off.frozen = cut_off.state().unfinished.reserved - 1
    with pytest.raises(PassRunningError):
        cut_off.sequencer.passes["birds"].run(wait=0)


@only("sqlite")
def test_an_erasure_takes_its_rows(source, site, cut_off):
    cut_off.stop()
    source.execute("DELETE FROM birds WHERE id = 1")
    gapless.erase("birds", keys=[1], config=site.config)

    assert cut_off.start(SETTINGS).history() == []
    cut_off.sync()
    assert_exact(cut_off, source)
