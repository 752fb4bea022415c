"""What is due for a table is a function of its state and the time."""

import pytest
from msgspec.structs import replace

from gapless.clock import DAY, SECOND
from gapless.config import read_config
from gapless.config.spec import Column, Layout, Spec
from gapless.sequencer import schedule
from gapless.sequencer.schedule import SMALL, Due, Lane, Recent
from gapless.store.model import SlowSpell, State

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
    return schedule.due(state, spec, "a", POLL if spec.polled else None, recent or Recent(), now)


def test_nothing_is_due_for_a_table_that_is_in_order(specs):
    assert due(specs["birds"], now=NOW + DAY - 1) is None
    assert due(specs["view"], now=NOW + POLL * SECOND - 1) is None


@pytest.mark.parametrize(
    ("changes", "reason", "place_if_small"),
    [
        ({"layout": None}, schedule.FIRST_READ, Lane.RESCANS),
        ({"lineage": "b"}, schedule.STORE_WENT_BACK, Lane.QUICK),
        ({"rescanned": 0}, schedule.EXPIRED, Lane.ROUND),
        ({"now": NOW - 2 * SECOND}, schedule.CLOCK_WENT_BACK, Lane.ROUND),
        ({"now": NOW + DAY}, schedule.DAILY, Lane.ROUND),
        ({"recent": Recent(forced=schedule.REQUESTED)}, schedule.REQUESTED, Lane.ROUND),
    ],
)
def test_each_rescan_has_a_reason_and_that_of_a_large_table_leaves_the_round(specs, changes, reason, place_if_small):
    assert due(specs["birds"], **changes) == Due(place_if_small, reason)
    assert due(specs["birds"], rows=SMALL, **changes) == Due(Lane.RESCANS, reason)


def test_new_settings_come_before_any_other_reason(specs):
    state = State(spec=specs["view"], layout=Layout([], []), lineage="b")
    assert schedule.rescan_reason(state, specs["birds"], "a", None, NOW) == schedule.NEW_SETTINGS


def test_a_rescan_that_is_owed_is_not_taken_for_a_routine_one(specs):
    owed = Recent(failed=True, forced=schedule.AFTER_FAILURE)
    assert due(specs["birds"], recent=owed, now=NOW + DAY).reason == schedule.AFTER_FAILURE


def test_a_fault_is_tried_again_in_a_round_whoever_met_it(specs):
    assert due(specs["birds"], recent=Recent(failed=True)) == Due(Lane.ROUND)
    assert due(specs["birds"], fault="It was locked.") == Due(Lane.ROUND)


def test_a_poll_never_takes_the_place_of_a_rescan_and_a_slow_one_not_that_of_a_quick_one(specs):
    later = NOW + POLL * SECOND
    assert due(specs["view"], now=later) == Due(Lane.POLLS, schedule.POLL)
    assert due(specs["view"], now=later, recent=Recent(was_quick=True)) == Due(Lane.QUICK, schedule.POLL)
    assert due(specs["view"], layout=None) == Due(Lane.POLLS, schedule.FIRST_READ)


def test_slow_passes_are_followed_by_a_break_which_a_waiting_request_or_a_jump_of_the_clock_shortens():
    last = SlowSpell(ended=10_000, took=800)

    def allowed(now):
        return [schedule.may_make_slow_passes(last, now, is_wanted=is_wanted) for is_wanted in (True, False)]

    assert [allowed(now) for now in (10_100, 10_200, 10_400)] == [[False, False], [True, False], [True, True]]
    assert allowed(0) == [True, True]


def test_a_pause_after_a_failure_grows_with_its_cost_up_to_a_limit():
    assert [schedule.pause_after_failure(spent, cheap=False) for spent in (0.5, 10, 3600)] == [2, 40, 300]
    assert schedule.pause_after_failure(3600, cheap=True) < 1


def test_many_tables_take_turns_at_upkeep_but_each_has_several_within_its_retention(specs):
    periods = [schedule.upkeep_period(specs["birds"], 600, count) for count in (1, 250, 100_000)]
    assert periods == [30, 250, 900]
