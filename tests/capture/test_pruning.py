"""Pruning keeps what reads at the needed horizons show, and says of every other horizon whether it is still whole."""

import random

import pytest

from gapless.clock import SECOND
from gapless.sequencer.maintenance import pruning
from gapless.sequencer.maintenance.open_runs import OpenRuns, Period
from gapless.store.chunks import SLOTS
from support.rig import only
from support.tidying import pack, prune
from support.versions import by_stamp, chunks


@pytest.fixture
def site(site, make_database):
    if site.source.engine == "postgres":
        site.store = make_database("postgres").url
    return site


def snapshot(site, at):
    with site.store.read("birds") as view:
        return by_stamp(view, at=at, tombstones=False).rows


def prune_all(site, **options):
    while prune(site, "birds", **options):
        pass


@pytest.mark.parametrize("most_gaps", [200, 1])
def test_no_horizon_is_called_whole_that_is_not_and_the_needed_ones_stay_whole(source, birds, monkeypatch, most_gaps):
    monkeypatch.setattr(pruning, "_MOST_ROWS", 2)
    monkeypatch.setattr(pruning, "_MOST_GAPS", most_gaps)
    site, chance = birds.sequencer.site, random.Random(3)
    shown, needed, spoiled = {}, [], 0
    for step in range(40):
        bird = chance.randrange(5)
        source.execute(
            f"DELETE FROM birds WHERE id = {bird}",
            chance.choice([f"INSERT INTO birds VALUES ({bird}, '{step}')", f"UPDATE birds SET name = '{step}'"]),
        )
        at = birds.sequencer.passes["birds"].run(wait=5).horizon
        shown[at] = snapshot(site, at)
        if step % 7 == 1:
            needed = [*needed[-2:], at]
        if step % 3 == 0:
            prune_all(site, settled=at, needed=[Period(at, at) for at in needed])
            whole = set(filter(birds.state().is_whole_at, shown))
            assert whole >= {at, *needed}
            assert [at for at in whole if snapshot(site, at) != shown[at]] == []
            spoiled += sum(at not in whole for at in shown if needed and at > needed[0])
            assert len(birds.state().gaps) <= most_gaps
    assert spoiled > 20


def test_the_store_stays_small_while_random_rows_keep_changing(source, birds):
    rows, dice, site = 5000, random.Random(1), birds.sequencer.site
    source.execute("DELETE FROM birds", "INSERT INTO birds (id) VALUES " + ", ".join(f"({n})" for n in range(rows)))
    birds.sync()

    for turn in range(12):
        ids = ", ".join(map(str, dice.sample(range(rows), rows // 4)))
        source.execute(f"UPDATE birds SET name = 'turn {turn}' WHERE id IN ({ids})")
        assert len(birds.sync().put) == rows // 4
        prune_all(site, settled=2**62)
        while pack(site, "birds"):
            pass
        assert len(chunks(site.config.store)) < 1.5 * rows / SLOTS


def test_all_of_a_large_change_goes_once_it_is_replaced_although_an_older_run_is_open(source, birds, monkeypatch):
    monkeypatch.setattr(pruning, "_MOST_ROWS", 2)
    run = birds.state().horizon
    for name in ("first", "second", "third"):
        source.execute(f"UPDATE birds SET name = '{name}'")
        birds.sync()

    prune_all(birds.sequencer.site, settled=birds.state().horizon, needed=[Period(run, run)])

    assert sorted(row["name"] for row in birds.history()) == ["kite", "rook", "third", "third", "third", "wren"]


@only("sqlite")
def test_a_run_is_open_for_the_ttl_from_its_first_page_however_old_its_horizon_is(birds):
    runs = OpenRuns(birds.sequencer.site.store, snapshot_ttl=100)
    birds.jump(50)
    runs.note([7 * SECOND + 5])
    birds.jump(90)
    runs._writing.shutdown()
    assert runs.periods() == [Period(7 * SECOND, 8 * SECOND - 1)]

    birds.jump(15)
    assert runs.periods() == []


@only("sqlite")
def test_a_run_stays_open_for_its_ttl_when_the_clock_is_set_back(birds):
    runs = OpenRuns(birds.sequencer.site.store, snapshot_ttl=100)
    runs.note([7 * SECOND])
    runs._writing.shutdown()
    for seconds, is_open in [(-3600, True), (90, True), (15, False)]:
        birds.jump(seconds)
        assert bool(runs.periods()) == is_open
