"""What the scheduler decides is a function of what it knows and of the time."""

import pytest
from msgspec.structs import replace

from gapless.clock import DAY, SECOND
from gapless.config import read_config
from gapless.config.spec import Column, Layout, Spec
from gapless.sequencer.maintenance import cleaner
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.rescans import SMALL
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.decide import Due, Lane, Recent
from gapless.store.model import Cut, LateRound, Poll, State, Wait

NOW = 1000 * DAY
POLL = 60


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    file = tmp_path_factory.mktemp("schedule") / "gapless.toml"
    birds = '[tables.birds]\nretention = "1h"\n[tables.birds.watermark]'
    file.write_text(f'source = "app.db"\n{birds}\n[tables.view]\npoll = "{POLL}s"')
    config = read_config(file)
    return {name: Spec.of(config, name) for name in config.tables}


def due(spec, *, recent=None, now=NOW, **changes):
    """For a small table that was rescanned a moment ago, but for these changes to its state."""
    key = Column("id", "id", "integer")
    state = replace(State(spec=spec, layout=Layout([key], [key]), rows=5, rescanned=NOW, lineage="a"), **changes)
    return decide.due(state, spec, "a", POLL if spec.polled else None, recent or Recent(), now)


def test_nothing_is_due_for_a_table_that_is_in_order(specs):
    assert due(specs["birds"], now=NOW + DAY - 1) is None
    assert due(specs["view"], now=NOW + POLL * SECOND - 1) is None


@pytest.mark.parametrize(
    ("changes", "reason", "if_small", "if_large"),
    [
        ({"layout": None}, rescans.FIRST_READ, Lane.RESCANS, Lane.RESCANS),
        ({"lineage": "b"}, rescans.STORE_WENT_BACK, Lane.QUICK, Lane.RESCANS),
        ({"rescanned": 0}, rescans.EXPIRED, Lane.ROUND, Lane.ROUND),
        ({"now": NOW - 2 * SECOND}, rescans.CLOCK_WENT_BACK, Lane.ROUND, Lane.ROUND),
        ({"now": NOW + DAY}, rescans.DAILY, Lane.ROUND, Lane.ROUND),
    ],
)
def test_each_rescan_has_a_reason_and_a_lane(specs, changes, reason, if_small, if_large):
    assert due(specs["birds"], **changes) == Due(if_small, reason)
    assert due(specs["birds"], rows=SMALL, **changes) == Due(if_large, reason)


def test_new_settings_come_before_any_other_reason(specs):
    state = State(spec=specs["view"], layout=Layout([], []), lineage="b")
    assert rescans.reason(state, specs["birds"], "a", None, NOW) == rescans.NEW_SETTINGS


def test_a_rescan_that_is_owed_is_not_taken_for_a_routine_one(specs):
    owed = Recent(failed=True, forced=rescans.AFTER_FAILURE)
    assert due(specs["birds"], recent=owed, now=NOW + DAY).reason == rescans.AFTER_FAILURE


def test_a_fault_is_tried_again_in_a_round_whoever_met_it(specs):
    assert due(specs["birds"], recent=Recent(failed=True)) == Due(Lane.ROUND)
    assert due(specs["birds"], fault="It was locked.") == Due(Lane.ROUND)


def test_a_poll_never_takes_the_place_of_a_rescan_and_a_slow_one_not_that_of_a_quick_one(specs):
    later = NOW + POLL * SECOND
    assert due(specs["view"], now=later) == Due(Lane.POLLS, rescans.POLL)
    assert due(specs["view"], now=later, recent=Recent(took=0.2)) == Due(Lane.QUICK, rescans.POLL)
    assert due(specs["view"], layout=None) == Due(Lane.POLLS, rescans.FIRST_READ)


def cut(**late):
    """Round 20 has been in its present pass for a second. `orders` was in round 10, and took two seconds."""
    late = {20: LateRound(since=NOW - SECOND, seen=NOW)._replace(**late)}
    return Cut(number=30, round=30, time=NOW, horizons={}, late=late, waiting={"orders": Wait(10, 2 * SECOND)})


def test_a_table_that_was_late_waits_for_a_later_round_unless_that_is_much_slower_or_dead():
    assert decide.must_wait("orders", cut(), NOW)
    assert not decide.must_wait("lines", cut(), NOW)
    assert not decide.must_wait("orders", cut(since=NOW - 4 * SECOND), NOW)
    assert not decide.must_wait("orders", cut(seen=NOW - 4 * SECOND), NOW)
    assert not decide.must_wait("orders", replace(cut(), waiting={"orders": Wait(25, 2 * SECOND)}), NOW)


def test_a_cut_hands_on_the_late_rounds_of_others_and_nobody_waits_once_the_last_has_ended():
    empty = Cut(number=40, round=40, time=NOW, horizons={})
    assert decide.with_late_rounds(empty, cut(), {40: None}, {}, NOW).waiting == cut().waiting
    assert decide.with_late_rounds(empty, cut(), {20: None}, {"lines": Wait(20, 1)}, NOW) == empty


def test_after_a_late_poll_a_table_rests_for_its_own_slowness_and_not_for_another_tables():
    def resting(seconds):
        poll = Poll(20, round(sum(seconds.values()) * SECOND), NOW, NOW)
        late = Cut(number=40, round=20, time=NOW, horizons=dict.fromkeys(seconds, NOW), poll=poll)
        waits = {name: Wait(20, round(took * SECOND)) for name, took in seconds.items()}
        return decide.with_late_rounds(late, cut(), {20: None}, waits, NOW).resting

    assert resting({"orders": 3, "lines": 0.01}) == ["orders"]
    assert len(resting({f"table{n}": 0.01 for n in range(300)})) == 300


def test_a_round_never_goes_by_the_number_of_one_that_may_still_gain_tables():
    next_round = replace(cut(), number=40, round=40)
    assert decide.says_the_same(next_round, cut())
    assert not decide.says_the_same(next_round, replace(cut(), number=20, round=20))
    assert not decide.says_the_same(next_round, replace(cut(), round=20))


def test_a_pause_after_a_failure_grows_with_its_cost_up_to_a_limit():
    assert [decide.pause_after_failure(spent, 3600, cheap=False) for spent in (0.5, 10, 3600)] == [2, 40, 300]
    assert decide.pause_after_failure(10, 0, cheap=False) == 10  # a first failure may well be the last
    assert decide.pause_after_failure(3600, 3600, cheap=True) < 1


def test_many_tables_take_turns_at_upkeep_but_each_has_many_within_its_retention(specs):
    periods = [cleaner.period(specs["birds"], 600, count) for count in (1, 250, 100_000)]
    assert periods == [30, 250, 360]
