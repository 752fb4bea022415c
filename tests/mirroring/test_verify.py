import asyncio

import pytest

import gapless
from gapless import ConfigError


@pytest.fixture
def verify(vendor):
    def run(copy, style="watermark", **options):
        return gapless.verify(vendor.arguments(style)["url"], copy.url, api_key="first-secret", **options)

    return run


@pytest.fixture(autouse=True)
def five_rows(vendor):
    vendor.put(*({"id": number, "n": number % 2} for number in range(1, 6)))


def found(result):
    return [(difference.problem, *difference.key.values()) for difference in result.tables["items"].differences]


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_damage_is_found_and_left_until_a_repair(vendor, copy, sync, verify, style):
    vendor.now += 1000
    sync(copy, style)
    assert verify(copy, style).ok
    copy.execute(
        "DELETE FROM items WHERE id = 1", "INSERT INTO items VALUES (9, 9)", "UPDATE items SET n = 7 WHERE id = 2"
    )

    first, repaired = verify(copy, style), verify(copy, style, repair=True)

    keyed = [("missing", 1), ("extra", 9), ("different", 2)]
    keyless = [("missing", 1, 1), ("missing", 2, 0), ("extra", 2, 7), ("extra", 9, 9)]
    assert found(first) == found(repaired) == (keyless if style == "tables" else keyed)
    assert (first.ok, repaired.ok, repaired.tables["items"].status) == (False, True, "repaired")
    assert copy.query("SELECT * FROM items ORDER BY id") == [(row["id"], row["n"]) for row in vendor.rows]


@pytest.mark.parametrize(("style", "catching_up"), [("watermark", 1), ("position", 1), ("tables", 5)])
def test_writes_during_the_check_raise_no_alarm(vendor, copy, sync, verify, style, catching_up):
    sync(copy, style)
    sync(copy, style)

    def write(asked):
        vendor.put({"id": 2, "n": 8}, {"id": 6, "n": 6})
        vendor.delete(1)

    vendor.script += [*[None] * catching_up, write]

    assert verify(copy, style).tables["items"].status == "exact"
    assert not vendor.script


def test_writes_during_the_check_hide_no_other_damage(vendor, sqlite_copy, sync, verify):
    sync(sqlite_copy)
    sqlite_copy.execute("DELETE FROM items WHERE id = 4")
    vendor.script += [None, lambda asked: vendor.put({"id": 2, "n": 8})]

    assert found(verify(sqlite_copy)) == [("missing", 4)]


def test_the_filter_is_remembered(sqlite_copy, sync, verify):
    sync(sqlite_copy, filters={"n": 0})

    assert verify(sqlite_copy).ok
    assert sqlite_copy.query("SELECT id FROM items") == [(2,), (4,)]


def test_every_difference_is_counted_but_only_a_thousand_are_listed(vendor, sqlite_copy, sync, verify):
    vendor.page_size = 2000
    vendor.put(*({"id": number} for number in range(1, 1201)))
    sync(sqlite_copy)
    sqlite_copy.execute("DELETE FROM items")

    check = verify(sqlite_copy).tables["items"]

    assert (check.count, len(check.differences)) == (1200, 1000)


def test_there_must_be_a_copy_from_that_url(vendor, sqlite_copy, sync, verify):
    with pytest.raises(ConfigError, match="does not exist"):
        verify(sqlite_copy)
    sync(sqlite_copy)
    with pytest.raises(ConfigError, match=f"Did you mean '{vendor.url}/items'"):
        verify(sqlite_copy, "tables")


def test_both_calls_work_inside_a_running_event_loop(sqlite_copy, sync, verify):
    async def cell():
        return sync(sqlite_copy), verify(sqlite_copy).ok

    assert asyncio.run(cell()) == ((5, 0, 0), True)
