"""Each protocol as another vendor's server speaks it."""

import time
from datetime import datetime

import pytest

import gapless
from gapless import ConfigError, GaplessError, TryAgainError
from support.vendor import Answer


def ids(copy, table="items"):
    return [id_ for (id_,) in copy.query(f"SELECT id FROM {table} ORDER BY id")]


def sent(vendor, parameter):
    return [asked.params[parameter] for asked in vendor.asked if parameter in asked.params]


def reads(vendor):
    return sum(asked.path == "/v1/operations/items" for asked in vendor.asked)


@pytest.fixture(autouse=True)
def three_rows(vendor):
    vendor.put(*({"id": number, "state": "open"} for number in (1, 2, 3)))


@pytest.mark.parametrize(
    ("style", "headers"),
    [
        ("tables", ("first-secret", None)),
        ("watermark", (None, "Bearer first-secret")),
        ("position", (None, "Bearer first-secret")),
    ],
)
def test_each_style_sends_the_secret_in_its_own_header(vendor, sqlite_copy, sync, style, headers):
    sync(sqlite_copy, style)

    assert {(asked.headers["X-API-Key"], asked.headers["Authorization"]) for asked in vendor.asked} == {headers}


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_filters_apply_locally_and_a_new_filter_rebuilds(vendor, sqlite_copy, sync, style):
    sync(sqlite_copy, style, filters={"state": "open"})
    vendor.put({"id": 2, "state": "closed"})

    assert sync(sqlite_copy, style, filters={"state": "open"}) == (0, 0, 1)
    assert sent(vendor, "state") == []
    assert sync(sqlite_copy, style, filters={"id": 2}) == (1, 0, 2)
    with pytest.raises(ConfigError, match=r"no column 'stat' to filter by\. Did you mean 'state'"):
        sync(sqlite_copy, style, filters={"stat": "open"})
    assert ids(sqlite_copy) == [2]


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_another_secret_may_be_another_owner_so_it_rebuilds(vendor, sqlite_copy, sync, style):
    sync(sqlite_copy, style)
    sync(sqlite_copy, style)
    del vendor.changes[1]

    assert sync(sqlite_copy, style, api_key="second-secret") == (0, 0, 1)


def test_the_watermark_goes_back_untouched_and_once_a_day_a_run_overlaps(vendor, sqlite_copy, sync, monkeypatch):
    sync(sqlite_copy)
    start = vendor.now
    vendor.now += 3600
    sync(sqlite_copy)
    vendor.put({"id": 4}, at=start - 1)  # committed late
    assert sync(sqlite_copy) == (0, 0, 0)

    tomorrow = time.time() + 90_000
    monkeypatch.setattr(time, "time", lambda: tomorrow)

    assert sync(sqlite_copy) == (1, 0, 0)
    sync(sqlite_copy)
    assert sent(vendor, "updated_after") == list(map(str, [0, start, start + 3600, start - 10, start + 3601]))


def test_a_lost_cursor_restarts_from_the_stored_watermark(vendor, sqlite_copy, sync):
    sync(sqlite_copy)
    stored, vendor.page_size = vendor.now, 1
    vendor.put({"id": 4}, {"id": 5})
    vendor.script += [None, Answer({"error": {"code": "resource_missing"}}, 404)]

    assert sync(sqlite_copy) == (2, 0, 0)
    assert sent(vendor, "updated_after")[1:] == [str(stored)] * 4


def test_a_refused_page_size_is_lowered_and_remembered(vendor, sqlite_copy, sync):
    vendor.script += [Answer({"message": "limit must be at most 200"}, 400)] * 2

    sync(sqlite_copy)
    sync(sqlite_copy)

    assert sent(vendor, "limit") == ["10000", "1000", "100", "100"]


@pytest.mark.parametrize("style", ["watermark", "position"])
def test_expiry_is_recognised_in_any_shape_of_error(vendor, sqlite_copy, sync, style):
    sync(sqlite_copy, style)
    del vendor.changes[2]
    vendor.script.append(Answer({"errors": [{"reason": "sync_window_expired"}]}, 400))

    assert sync(sqlite_copy, style) == (0, 0, 1)


def test_changes_are_followed_from_before_the_listing_by_the_servers_clock(vendor, sqlite_copy, sync):
    vendor.now += 5000
    start, vendor.page_size = vendor.now, 2

    def slow_page(asked):
        vendor.delete(1)
        vendor.now += 1000

    vendor.script += [None, slow_page]
    sync(sqlite_copy, "position")

    assert datetime.fromisoformat(sent(vendor, "since")[0]).timestamp() == start - 300
    assert 1 not in ids(sqlite_copy)


def test_a_position_walk_keeps_each_page_as_it_arrives(vendor, sqlite_copy, sync):
    sync(sqlite_copy, "position")
    vendor.page_size = 1
    vendor.put({"id": 4}, {"id": 5})
    vendor.script += [None, Answer({"error": {"message": "Key revoked"}}, 401)]

    with pytest.raises(GaplessError, match="401 Unauthorized: Key revoked"):
        sync(sqlite_copy, "position")

    assert ids(sqlite_copy) == [1, 2, 3, 4]
    assert sync(sqlite_copy, "position") == (1, 0, 0)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (Answer({"messages": []}), "missing required field `data`"),
        (Answer({"data": []}), "missing required field `has_more`"),
        (Answer({"data": [], "has_more": True}), "no next_cursor"),
        (Answer({"data": [], "has_more": False}, headers={"Date": None}), "neither next_since nor a Date header"),
        (Answer({"data": [3], "has_more": False}), "not a list of objects"),
        (Answer({"data": [{"uuid": 3}], "has_more": False}), "key field 'id'.*--pk"),
    ],
)
def test_a_list_of_another_shape_is_told_what_it_lacks(vendor, sqlite_copy, sync, answer, complaint):
    vendor.script.append(answer)

    with pytest.raises(GaplessError, match=complaint):
        sync(sqlite_copy, "position")


def test_a_table_in_the_newest_second_is_read_once_more_and_then_left_alone(vendor, sqlite_copy, sync):
    sync(sqlite_copy, "tables")
    vendor.put({"id": 4}, at=vendor.synced_at)

    assert sync(sqlite_copy, "tables") == (1, 0, 0)
    assert sync(sqlite_copy, "tables") == (0, 0, 0)
    assert reads(vendor) == 2
    assert datetime.fromisoformat(sent(vendor, "since")[-1]).timestamp() == vendor.synced_at - 1
    assert vendor.asked[-1].headers["If-None-Match"]


def test_a_table_too_quiet_to_be_listed_is_loaded_once(vendor, sqlite_copy, sync):
    vendor.synced_at -= 200 * 86400

    assert sync(sqlite_copy, "tables") == (3, 0, 0)
    sync(sqlite_copy, "tables")
    assert reads(vendor) == 1


def test_a_since_that_is_too_old_reloads_but_another_400_does_not(vendor, sqlite_copy, sync):
    sync(sqlite_copy, "tables")
    sync(sqlite_copy, "tables")
    del vendor.changes[2]
    vendor.script += [None, None, Answer({"detail": "Unknown category 'x'."}, 400)]
    with pytest.raises(GaplessError, match="Unknown category"):
        sync(sqlite_copy, "tables")

    vendor.script += [None, None, Answer({"detail": "'since' must not be older than 120 days."}, 400)]

    assert sync(sqlite_copy, "tables") == (0, 0, 1)


def test_a_reload_during_paging_restarts_the_table_but_not_for_ever(vendor, sqlite_copy, sync):
    vendor.page_size = 2
    conflict = Answer({"detail": "Table was re-synced during pagination; restart without cursor."}, 409)
    vendor.script += [None, None, *[None, None, conflict] * 5]
    with pytest.raises(TryAgainError, match="start again 5 times"):
        sync(sqlite_copy, "tables")

    vendor.script += [None, None, conflict, None, None, conflict]  # the first meets the cursor that was saved

    assert sync(sqlite_copy, "tables") == (3, 0, 0)


def test_repeated_and_null_keys_stay_and_a_column_that_goes_becomes_null(vendor, copy, sync):
    sync(copy, "tables")
    vendor.script += [None, None, None, {"data": [{"id": 1}, {"id": 1}, {"id": None}], "next_cursor": "last"}]
    vendor.script.append({"data": [], "next_cursor": None})

    sync(copy, "tables")

    assert sorted(copy.query("SELECT id, state FROM items"), key=str) == [(1, None), (1, None), (None, None)]


def test_an_empty_table_gets_its_columns_with_its_first_rows(vendor, copy, sync):
    vendor.delete(1, 2, 3)
    assert sync(copy, "tables") == (0, 0, 0)
    vendor.put({"id": 4})

    assert sync(copy, "tables") == (1, 0, 0)


def test_one_tables_failure_does_not_stop_the_others(vendor, sqlite_copy, sync):
    vendor.script.append({"categories": [{"category": "operations", "tables": ["broken", "items"]}]})

    with pytest.raises(GaplessError, match=r"Table 'broken': .* 404"):
        sync(sqlite_copy, "tables", tables=())

    assert ids(sqlite_copy) == [1, 2, 3]


def test_a_raw_name_is_not_copied_twice_and_a_table_that_goes_away_stays(vendor, sqlite_copy):
    vendor.script += [None, [{"table_name": "erp__items"}, {"table_name": "later", "status": "pending"}]]
    first = gapless.mirror(vendor.url, sqlite_copy.url, style="tables")
    vendor.script.append({"categories": []})
    second = gapless.mirror(vendor.url, sqlite_copy.url, style="tables")

    assert {name: table.status for name, table in first.tables.items()} == {"items": "created", "later": "pending"}
    assert second.tables["items"].status == "gone"
    assert ids(sqlite_copy) == [1, 2, 3]
