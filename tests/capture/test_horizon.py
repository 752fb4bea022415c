"""Stamps, the horizon and the floor, whatever the clock does; and what the store may keep."""

import pytest

from gapless.clock import DAY, SECOND
from gapless.errors import GaplessError
from gapless.reading.checkpoints import can_follow
from gapless.store.model import Selection, State
from support.rig import ids, only
from support.tidying import prune

pytestmark = only("sqlite")  # none of this depends on the source

YEAR = 365 * 86400


@pytest.mark.parametrize("jumps", [[5 * 3600, -3600], [YEAR, -YEAR]], ids=["back", "a year ahead and back"])
def test_after_the_clock_jumps_the_horizon_moves_on_with_the_time_that_passes(source, birds, jumps):
    horizons = [birds.state().horizon]
    for jump in (*jumps, 10, 10):
        birds.jump(jump)
        assert not birds.sync()
        horizons.append(birds.state().horizon)

    assert horizons == sorted(horizons)
    assert horizons[-1] - horizons[-2] >= 9 * SECOND
    source.execute("DELETE FROM birds WHERE id = 1")
    assert ids(birds.sync().deleted) == [1]


def test_a_clock_that_goes_back_just_after_a_start_leaves_no_horizon_within_the_downtime(source, birds):
    birds.jump(5)
    birds.sequencer.note_start()
    birds.jump(-3600)
    assert not birds.sync()

    assert can_follow(birds.state(), birds.state().horizon)


def test_expiry_leaves_no_watermark_that_could_be_from_before_or_after(birds):
    birds.jump(5.4)
    birds.sync()
    watermark = birds.state().horizon // SECOND
    birds.sequencer.passes["birds"].expire(wait=1)
    state = birds.state()

    assert state.horizon == state.floor + 1 >= (watermark + 1) * SECOND
    assert state.horizon % SECOND == 0
    assert birds.sync().expired
    assert not birds.sync()


def test_pruning_takes_deletions_up_to_the_floor_and_none_from_under_a_reader(source, birds):
    birds.follow('[tables.birds]\nretention = "1d"\n[tables.birds.watermark]')
    passes, store = birds.sequencer.passes["birds"], birds.sequencer.site.store
    first = birds.frozen = birds.now() + 10 * SECOND
    source.execute("DELETE FROM birds WHERE id < 3")
    passes.run(wait=1)  # the two tombstones are stamped `first`, and one microsecond later

    def tombstones(view, after):
        return len(view.departed(Selection(), after=after, at=view.state.horizon, limit=10))

    with store.read("birds") as before:
        birds.frozen += DAY
        passes.run(wait=1)
        prune(birds.sequencer.site, "birds", settled=birds.now())
        assert before.state.floor < first
        assert tombstones(before, after=0) == 2

    with store.read("birds") as after:
        assert after.state.floor == first
        assert tombstones(after, after=0) == tombstones(after, after=first) == 1


def test_hiding_a_column_takes_it_out_of_tombstones_and_replaced_versions(source, birds):
    birds.follow('[tables.birds]\ntombstones = "row"\n[tables.birds.watermark]')
    source.execute("DELETE FROM birds WHERE id = 1", "UPDATE birds SET name = 'raven' WHERE id = 2")
    birds.sync()
    changes = birds.start('[tables.birds]\nhidden = ["name"]\n[tables.birds.watermark]').sync()

    assert (ids(changes.put), changes.expired) == ([2, 3], False)
    assert {field for body in birds.history() for field in body} == {"id"}


def test_renaming_a_hidden_column_stops_the_table_and_does_not_publish_it(source, birds):
    settings = '[tables.birds]\nhidden = ["name"]\n[tables.birds.watermark]'
    birds.follow(settings)
    source.execute("ALTER TABLE birds RENAME COLUMN name TO species")

    with pytest.raises(GaplessError, match="no column 'name'"):
        birds.start(settings).sync()
    assert birds.rows() == [(1,), (2,), (3,)]


def test_a_new_filter_finds_old_rows_and_sends_none_again(birds):
    assert not birds.start('[tables.birds]\nfilters = ["name"]\n[tables.birds.watermark]').sync()
    assert birds.rows(equal={0: b"rook"}) == [(2, "rook")]


def test_a_table_that_gets_members_is_not_left_behind_its_ledger(source, rig):
    """Or a member's next leaving would seem older than the stays, and expire its checkpoints."""
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, flock integer)",
        "CREATE TABLE keepers (flock integer, keeper integer, PRIMARY KEY (flock, keeper))",
        "INSERT INTO birds VALUES (1, 1)",
    )
    birds = '[tables.birds]\nowner_column = "flock"\n[tables.birds.watermark]\n'
    rig.follow(birds).start(
        f'[[members]]\ntable = "keepers"\nowner_column = "flock"\nmember_column = "keeper"\n{birds}'
    )
    rig.frozen = rig.now()
    passes = rig.sequencer.passes["birds"]
    with rig.sequencer.site.store.write(passes.spec.ledger, wait=5) as ledger:
        ledger.save(State(horizon=rig.frozen + SECOND))  # a new ledger starts in the next second

    state = passes.run(wait=5)
    assert state.horizon >= state.stays_since > rig.frozen + SECOND
