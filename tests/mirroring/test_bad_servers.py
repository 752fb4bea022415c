"""Servers and networks that misbehave."""

import gzip
import json
import time

import pytest

from gapless import GaplessError, TryAgainError
from gapless.mirroring import http
from support.vendor import Answer, Vendor, exactly


def page(*rows, cursor=None):
    return {"data": rows, "has_more": cursor is not None, "next_cursor": cursor, "watermark": 1}


@pytest.mark.parametrize("cursors", ["aa", "aba"])
def test_cursors_that_go_round_are_an_error_and_the_checkpoint_stays(vendor, sqlite_copy, sync, cursors):
    sync(sqlite_copy)
    vendor.script += [page({"id": 1}, cursor=cursor) for cursor in cursors]

    with pytest.raises(GaplessError, match="same cursor twice"):
        sync(sqlite_copy)

    assert sync(sqlite_copy) == (0, 0, 0)
    assert vendor.asked[-1].params["updated_after"] == str(vendor.now)
    assert sqlite_copy.query("SELECT * FROM items") == []


def test_a_position_that_never_advances_is_an_error(vendor, sqlite_copy, sync):
    sync(sqlite_copy, "position")
    vendor.script += [{"data": {"updated": [], "deleted": [], "has_more": True, "next_since": "stuck"}}] * 2

    with pytest.raises(GaplessError, match="same cursor twice"):
        sync(sqlite_copy, "position")


def test_empty_pages_with_more_to_come_do_not_end_the_run(vendor, sqlite_copy, sync):
    vendor.script += [page({"id": 1}, cursor="c"), *(page(cursor=f"c{n}") for n in range(97)), page({"id": 2})]

    assert sync(sqlite_copy) == (2, 0, 0)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (Answer(b"<html>Please sign in</html>"), "a web page where JSON was expected"),
        (Answer(b'{"data": [{"id": 1}'), "broken JSON"),
        (Answer(b'{"data": []', headers={"Content-Length": 500}), "no complete answer"),
        (Answer(b"not gzip", headers={"Content-Encoding": "gzip"}), "no complete answer"),
        (Answer(b"", 503), "503 Service Unavailable"),
        (Answer(b"", 429, {"Retry-After": 1}), "429 Too Many Requests"),
        (None, "timed out"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_explained(
    vendor, sqlite_copy, sync, monkeypatch, answer, complaint
):
    if answer is None:
        monkeypatch.setattr(http, "SILENCE_SECONDS", 0.3)
    fault = answer or (lambda asked: vendor.closing.wait(30))
    vendor.put({"id": 1})
    vendor.script += [fault] * (http.ATTEMPTS + 1)

    with pytest.raises(TryAgainError, match=complaint):
        sync(sqlite_copy)

    assert sync(sqlite_copy) == (1, 0, 0)


def test_a_long_retry_after_is_not_waited_for(vendor, sqlite_copy, sync):
    vendor.script.append(Answer({"detail": "Rate limit exceeded"}, 429, {"Retry-After": 3600}))

    with pytest.raises(TryAgainError, match=r"Rate limit exceeded\. Try again in 3600 seconds"):
        sync(sqlite_copy)

    assert len(vendor.asked) == 1


def test_the_secret_follows_a_redirect_only_within_its_origin(vendor, sqlite_copy, sync, request):
    other = Vendor()
    request.addfinalizer(other.close)
    vendor.put({"id": 1})
    vendor.script.append(Answer(b"", 302, {"Location": f"{other.url}/items?updated_after=0"}))
    with pytest.raises(GaplessError, match="was not sent the key"):
        sync(sqlite_copy)

    vendor.script.append(Answer(b"", 307, {"Location": "/items?updated_after=0"}))
    assert sync(sqlite_copy) == (1, 0, 0)

    entry = {
        "table_name": "t",
        "category": "operations",
        "api_table_name": "items",
        "last_sync_at": "2026-01-01T00:00:00",
    }
    vendor.script += [None, None, [entry | {"endpoint_url": f"{other.url}/v1/operations/items"}]]
    sync(sqlite_copy, "tables")
    assert other.asked == []


def test_a_secret_that_the_server_echoes_is_not_repeated(vendor, sqlite_copy, sync):
    vendor.script.append(Answer({"error": {"message": "Unknown key first-secret"}}, 401))

    with pytest.raises(GaplessError, match=r"Unknown key …\. Check the API key"):
        sync(sqlite_copy)


def test_a_response_is_limited_after_decompression(vendor, sqlite_copy, sync):
    bomb = gzip.compress(b" " * 2**20) * 257
    vendor.script.append(Answer(bomb, headers={"Content-Encoding": "gzip"}))

    with pytest.raises(GaplessError, match="more than 256 MiB"):
        sync(sqlite_copy)


@pytest.mark.parametrize("depth", [10_001, 100_000])
def test_deep_values_are_copied_up_to_a_limit_past_which_the_row_is_named(vendor, copy, sync, depth):
    trees = ["[" * levels + '"[\\"[["' + "]" * levels for levels in (10_000, *range(850, 1000, 50))]
    for number, tree in enumerate(trees):
        vendor.put({"id": number, "tree": exactly(tree)})
        sync(copy)
    assert copy.query("SELECT CAST(tree AS text) FROM items ORDER BY id") == [(tree,) for tree in trees]
    vendor.put({"id": 99, "tree": exactly("[" * depth + "]" * depth)})

    with pytest.raises(GaplessError, match=r"'tree' .* nested more than 10,000 deep\. The row is id=99"):
        sync(copy)


def test_empty_pages_without_end_are_an_error(vendor, sqlite_copy, sync):
    vendor.script += [page(cursor=f"c{n}") for n in range(1010)]

    with pytest.raises(GaplessError, match="more than 1,000 empty pages in a row"):
        sync(sqlite_copy)


def test_bytes_that_are_not_utf8_are_refused_without_a_traceback(vendor, sqlite_copy, sync):
    vendor.script += [Answer(b'{"data": [{"id": 7, "note": "\xff"}], "has_more": false, "watermark": 1}')] * 4

    with pytest.raises(GaplessError, match=r"'note' cannot be stored.*id=7|broken JSON"):
        sync(sqlite_copy)


def test_half_an_emoji_is_copied_as_the_replacement_character(vendor, copy, sync):
    sent = r'"\ud83d, \uDE00, \ud83d\ud83d\ude00, \\ud83d, \\\ud83d"'
    kept = "\ufffd, \ufffd, \ufffd\U0001f600, \\ud83d, \\\ufffd"
    vendor.put({"id": 1, "note": exactly(sent), "doc": exactly(f"{{{sent}: [{sent}]}}")})

    sync(copy)

    [(note, doc)] = copy.query("SELECT note, CAST(doc AS text) FROM items")
    assert (note, json.loads(doc)) == (kept, {kept: [kept]})


@pytest.fixture
def far_from_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "WEST+8")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "date", ["Sun Nov  6 08:49:37 2033", "Sunday, 06-Nov-33 08:49:37 GMT", "Sun, 06 Nov 2033 08:49:37 -0000"]
)
def test_every_form_of_date_is_utc_wherever_the_mirror_runs(vendor, sqlite_copy, sync, far_from_utc, date):
    vendor.headers = {"Date": date}

    sync(sqlite_copy, "position")

    assert vendor.asked[-1].params["since"] == "2033-11-06T08:44:37Z"


@pytest.mark.parametrize(("header", "seconds"), [("120.128", "121"), ("Sun Nov  6 09:49:37 2033", "3[56]..")])
def test_retry_after_may_have_a_fraction_or_be_a_date(vendor, sqlite_copy, sync, far_from_utc, header, seconds):
    vendor.script.append(Answer(b"", 429, {"Retry-After": header, "Date": "Sun, 06 Nov 2033 08:49:37 GMT"}))

    with pytest.raises(TryAgainError, match=f"Try again in {seconds} seconds"):
        sync(sqlite_copy)
