"""Feeds that a user writes."""

import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal

import pytest

import gapless
from gapless import ConfigError, Expired, Feed, GaplessError, Page, TryAgainError
from gapless.mirroring import transfer
from support.vendor import Answer, exactly


@pytest.fixture
def run(vendor):
    """Mirrors a feed, and returns how many rows were added, changed and removed."""

    def run(copy, feed, **options):
        feed = feed if isinstance(feed, Feed) else Feed(feed)
        result = gapless.mirror(f"{vendor.url}/api", copy.url, feeds={"items": feed}, **options)
        return result.added, result.changed, result.removed

    return run


def giving(*pages, **options):
    return Feed(lambda http, checkpoint: pages, **options)


def rows(copy, columns="id"):
    return copy.query(f"SELECT {columns} FROM items ORDER BY 1")


def changes(http, checkpoint):
    while True:
        answer = http.get("changes", params={"since": checkpoint})
        if answer.status_code == 410:
            raise Expired
        body = answer.json()
        checkpoint = body["seq"]
        yield Page(body.get("rows", []), deleted=body.get("gone", []), checkpoint=checkpoint)
        if not body.get("more"):
            return


def test_a_feed_goes_on_from_its_checkpoint_and_reads_everything_when_that_expires(vendor, copy, run):
    vendor.script += [{"rows": [{"id": 1}, {"id": 2}], "seq": 7, "more": True}, {"rows": [{"id": 3}], "seq": 0}]
    assert run(copy, changes) == (3, 0, 0)
    vendor.script += [{"rows": [{"id": 4}], "gone": [1, 4], "seq": 9}]
    assert run(copy, changes) == (0, 0, 1)
    vendor.script += [Answer({}, 410), {"rows": [{"id": 3}], "seq": 1}]
    assert run(copy, changes) == (0, 0, 1)

    assert [asked.params.get("since") for asked in vendor.asked] == [None, "7", "0", "9", None]
    assert {asked.path for asked in vendor.asked} == {"/api/changes"}
    assert rows(copy) == [(3,)]


def test_a_checkpoint_keeps_its_type_and_a_run_that_gives_none_keeps_the_last(sqlite_copy, run):
    given, checkpoint = [], {"at": [2**70, "x", 1.5]}

    def feed(http, last):
        given.append(last)
        return [Page([{"id": 1}], checkpoint=checkpoint)] if last is None else []

    for _ in range(3):
        run(sqlite_copy, feed)

    assert given == [None, checkpoint, checkpoint]
    assert rows(sqlite_copy) == [(1,)]


def test_with_no_checkpoint_every_run_is_whole_and_writes_the_differences(vendor, sqlite_copy, run):
    run(sqlite_copy, giving(Page([{"id": 1, "n": 1}, {"id": 2, "n": 2}, {"id": 3, "n": 3}])))
    feed = giving(Page([{"id": 1, "n": 1}]), Page(row for row in [{"id": 2, "n": 9}]))

    table = gapless.mirror(f"{vendor.url}/api", sqlite_copy.url, feeds={"items": feed}).tables["items"]

    assert (table.status, table.added, table.changed, table.removed) == ("current", 0, 1, 1)


def test_a_refusal_is_never_taken_for_an_empty_page(vendor, sqlite_copy, run):
    def lenient(http, checkpoint):
        yield Page(http.get("all").json().get("rows", []))

    vendor.script += [{"rows": [{"id": 1}]}, Answer({"message": "Bad token hunter2-secret"}, 401)]
    headers = {"Authorization": "token hunter2-secret"}
    run(sqlite_copy, lenient, headers=headers)

    with pytest.raises(GaplessError, match="401 Unauthorized: Bad token …"):
        run(sqlite_copy, lenient, headers=headers)

    assert rows(sqlite_copy) == [(1,)]
    assert vendor.asked[0].headers["Authorization"] == "token hunter2-secret"


def test_http_retries_sends_bodies_and_keeps_to_its_origin(vendor, sqlite_copy, run, monkeypatch):
    def feed(http, checkpoint):
        yield Page(http.post("/sync", json={"a": 1}, params={"b": 2}).json())
        yield Page(http.request("REPORT", "form", data={"c": "d e"}).json())
        http.get("http://127.0.0.1:1/elsewhere")

    monkeypatch.setenv("GAPLESS_API_KEY", "for-another-server")
    vendor.script += [Answer(b"", 503), Answer({}, 403, {"Retry-After": 1}), [{"id": 1}], [{"id": 2}]]

    with pytest.raises(GaplessError, match="was not sent the key"):
        run(sqlite_copy, feed)

    sent = [(asked.path, asked.params, asked.body, asked.headers["Authorization"]) for asked in vendor.asked]
    assert sent == [("/sync", {"b": "2"}, b'{"a":1}', None)] * 3 + [("/api/form", {}, b"c=d+e", None)]


def test_values_stay_exact_on_their_way_through_python(vendor, sqlite_copy, run):
    deep, long = "[" * 2000 + "]" * 2000, "12345678901234567890.123456789"
    vendor.script.append({"rows": [{"id": 2**63 - 1, "a": exactly(long), "b": 0.1, "c": exactly(deep)}], "seq": 1})
    run(sqlite_copy, changes)
    run(sqlite_copy, giving(Page([{"id": 1, "a": Decimal(long), "d": date(2026, 2, 3)}])))

    assert rows(sqlite_copy, "*") == [(1, long, None, None, "2026-02-03"), (2**63 - 1, long, 0.1, deep, None)]


def test_an_interrupted_first_copy_goes_on_from_its_last_checkpoint(vendor, copy, run, monkeypatch):
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    vendor.script += [{"rows": [{"id": 1}, {"id": 2}], "seq": 1, "more": True}, Answer({}, 429, {"Retry-After": 999})]
    with pytest.raises(TryAgainError):
        run(copy, changes)
    vendor.script += [{"rows": [{"id": 3}], "gone": [1], "seq": 2}, {"seq": 2}]

    assert run(copy, changes, headers={"X-Token": "a newer one"}) == (2, 0, 0)

    assert [asked.params.get("since") for asked in vendor.asked] == [None, "1", "1", "2"]


def test_a_rebuild_that_fails_changes_nothing_whatever_checkpoints_it_gave(vendor, sqlite_copy, run):
    run(sqlite_copy, giving(Page([{"id": 1}], checkpoint=1)))
    vendor.script += [Answer({}, 410), {"rows": [{"id": 2}], "seq": 2, "more": True}, Answer({}, 400)]

    with pytest.raises(GaplessError, match="400"):
        run(sqlite_copy, changes)

    assert rows(sqlite_copy) == [(1,)]


@pytest.mark.parametrize("commits", ["once", "each page", "one page"])
def test_an_absent_field_of_a_partial_row_keeps_its_value(copy, run, commits):
    first = [{"id": n, "a": "a", "b": "b"} for n in (1, 2, 3)]
    run(copy, giving(Page(first), Page([{"id": 1, "b": "B"}], checkpoint=1), partial=True))
    news = [
        [{"id": 1, "a": None}],
        [{"id": 1, "c": 1}, {"id": 2, "b": "x"}],
        [{"id": 2, "a": "y"}, {"id": 3, "a": "z"}],
    ]
    news = [[row for page in news for row in page]] if commits == "one page" else news
    pages = [Page(page, checkpoint=2 if commits == "each page" else None) for page in news]

    run(copy, giving(Page(deleted=[3]), *pages, partial=True))

    assert rows(copy, "id, a, b, c") == [(1, None, "B", 1), (2, "y", "x", None), (3, "z", None, None)]


def test_a_feed_may_ask_the_copy_for_its_rows_by_time(copy, run):
    times = ["2026-01-01T00:00:00Z", "2026-01-01T02:00:10.5+02:00", "2026-01-01T00:00:20", None]
    start, answers = 1767225600, []

    class ByTime(Feed):
        def pages(self, http, tables):
            [(name, held)] = tables.items()
            by_text, by_number = held.by_time("at"), held.by_time("ms", 1000)
            answers.append(by_text.count(0, 2e9))
            new = [{"id": n, "part": "é", "at": at, "ms": n * 1500} for n, at in enumerate(times)]
            yield {name: Page(new[:1] if held.checkpoint is None else new, checkpoint=1)}
            if held.checkpoint:
                answers.extend([by_text.count(start, start + 20), by_text.time_at(1, 0, 2e9), by_number.count(1.5, 3)])
                yield {name: Page(deleted=by_text.keys(start + 1, start + 19))}

    for _ in range(2):
        run(copy, ByTime(None, key=["id", "part"]))

    assert answers == [0, 1, 3, start + 10.5, 2]
    assert rows(copy) == [(0,), (2,), (3,)]


def test_verify_takes_the_same_feeds(vendor, copy, run):
    feed = Feed(lambda http, checkpoint: [Page([] if checkpoint else [{"id": 1}, {"id": 2}], checkpoint=1)])
    run(copy, feed)
    copy.execute("DELETE FROM items WHERE id = 2")
    with pytest.raises(ConfigError, match="same feeds"):
        gapless.verify(f"{vendor.url}/api", copy.url)

    checked = gapless.verify(f"{vendor.url}/api", copy.url, feeds={"items": feed}, repair=True)

    assert (checked.tables["items"].status, rows(copy)) == ("repaired", [(1,), (2,)])


def test_a_feed_runs_in_the_callers_process_even_if_that_has_the_file_open(sqlite_copy, run):
    calls = []

    def feed(http, checkpoint):
        calls.append(checkpoint)
        yield Page([{"id": len(calls)}], checkpoint=None if len(calls) == 3 else len(calls))
        if len(calls) == 3:
            raise KeyError("a slip of the user's")

    run(sqlite_copy, feed)
    with closing(sqlite3.connect(sqlite_copy.url)) as db:
        db.execute("SELECT * FROM items").fetchall()
        run(sqlite_copy, feed)
        with pytest.raises(KeyError, match="a slip"):
            run(sqlite_copy, feed)

        assert (calls, db.execute("SELECT id FROM items").fetchall()) == ([None, 1, 2], [(1,), (2,)])


def expiring(http, checkpoint):
    raise Expired


@pytest.mark.parametrize(
    ("feed", "complaint"),
    [
        (giving([{"id": 2}]), "must yield gapless.Page"),
        (giving(Page({"id": 2})), "must be lists"),
        (giving(Page([{"id": object()}])), "JSON cannot hold"),
        (giving(Page([{"uuid": 2}])), "no value for its key field 'id'"),
        (giving(Page(checkpoint=object())), "must be a JSON value"),
        (giving(Page([{"id": 2}]), Page(whole=True)), "in the middle of a run"),
        (giving(Page(deleted=[1]), key=None), "With no key"),
        (Feed(expiring), "start again 5 times"),
    ],
)
def test_a_mistake_in_a_feed_is_named_and_changes_nothing(sqlite_copy, run, feed, complaint):
    run(sqlite_copy, giving(Page([{"id": 1}], checkpoint=1)))

    with pytest.raises(GaplessError, match=complaint):
        run(sqlite_copy, feed)

    assert rows(sqlite_copy) == [(1,)]
