"""What the console is sent."""

from datetime import UTC, datetime

import msgspec

from gapless.status.overview import PAGE, ListQuery, Question, overview
from gapless.status.report import CheckpointStatus, KeyStatus, Report, TableStatus


def site_with(tables, keys):
    """Each key is further behind than the one before it. The last has synced every table."""

    def key(n):
        synced = range(tables if n == keys - 1 else 1)
        checkpoints = [
            CheckpointStatus(table=f"t{t:04}", style="sync", state="ok", lag_seconds=n, expires_in_seconds=None)
            for t in synced
        ]
        usage = {"last_request": None, "rate_used": 0, "rate_limit": None, "expires_in_seconds": None}
        return KeyStatus(name=f"k{n:05}", state="active", owners={}, lag_seconds=n, checkpoints=checkpoints, **usage)

    return Report(
        ok=True,
        time=datetime.now(UTC),
        problems=[],
        warnings=["Something about a key."] * keys,
        source_reachable=True,
        store_bytes=0,
        tables=[TableStatus(name=f"t{n:04}", state="ok") for n in range(tables)],
        keys=[key(n) for n in range(keys)],
    )


def test_an_answer_is_as_small_with_10000_keys_and_1000_tables_as_with_a_hundredth_of_that():
    large = overview(site_with(1000, 10_000), Question(opened="k09999"))
    small = overview(site_with(PAGE, 100), Question(opened="k00099"))

    assert len(msgspec.json.encode(large)) < 1.1 * len(msgspec.json.encode(small))
    assert (large["furthest_behind"]["name"], large["checkpoints"].matching) == ("k09999", 1000)


def test_the_key_whose_very_name_is_searched_for_comes_first():
    report = site_with(1, 100)
    report.keys[0].name = "k000"

    found = overview(report, Question(keys=ListQuery(search="k000")))["keys"]

    assert [key["name"] for key in found.rows[:2]] == ["k000", "k00099"]


def test_rows_that_are_gone_give_way_and_a_page_past_the_end_is_the_last():
    report = site_with(PAGE + 2, 0)

    kept = overview(report, Question(tables=ListQuery(offset=10 * PAGE, keep=["t0026", "dropped"])))["tables"]

    assert ([table.name for table in kept.rows], kept.offset, kept.in_order) == (["t0026", "t0025"], PAGE, False)
