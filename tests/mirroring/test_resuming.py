"""A first copy that is interrupted goes on from where it was."""

import pytest

from gapless import GaplessError, TryAgainError
from gapless.mirroring import transfer
from support.vendor import Answer

RATE_LIMITED = Answer({"detail": "Rate limit exceeded"}, 429, {"Retry-After": 3600})
PAGES_BEFORE_THE_ROWS = {"watermark": 0, "position": 0, "tables": 3}


@pytest.fixture(autouse=True)
def ten_pages(vendor, monkeypatch):
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    vendor.page_size = 1
    vendor.put(*({"id": number, "n": number} for number in range(10)), at=vendor.now - 1000)


@pytest.fixture
def interrupt(vendor, sync):
    def run(copy, style="watermark"):
        vendor.script += [*[None] * (PAGES_BEFORE_THE_ROWS[style] + 8), RATE_LIMITED]
        with pytest.raises(TryAgainError):
            sync(copy, style)
        vendor.asked.clear()

    return run


def cursors(vendor):
    return [
        value for asked in vendor.asked for name, value in asked.params.items() if name in ("cursor", "starting_after")
    ]


def tables(copy):
    if copy.engine == "sqlite":
        return sorted(name for (name,) in copy.query("SELECT name FROM sqlite_schema WHERE type = 'table'"))
    listed = copy.query("SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema()")
    return sorted(name for (name,) in listed)


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_it_goes_on_and_shows_nothing_until_it_is_whole(vendor, copy, sync, interrupt, style):
    interrupt(copy, style)
    assert "items" not in tables(copy)

    assert sync(copy, style) == (10, 0, 0)

    assert cursors(vendor)[:2] == ["8", "9"]
    assert copy.query("SELECT * FROM items ORDER BY id") == [(number, number) for number in range(10)]
    assert tables(copy) == ["_gapless_mirror", "_gapless_status", "items"]


def test_what_changed_meanwhile_is_in_the_same_commit(vendor, copy, sync, interrupt):
    interrupt(copy)
    vendor.script += [{"data": [{"id": 8, "n": 8}, {"id": 9, "n": 9}], "has_more": False, "watermark": vendor.now}]
    vendor.put({"id": 1, "n": 0.5, "late": True})
    vendor.delete(2)

    assert sync(copy) == (9, 0, 0)
    assert copy.query("SELECT * FROM items WHERE id < 4 ORDER BY id") == [(0, 0, None), (1, 0.5, True), (3, 3, None)]


@pytest.mark.parametrize("reason", ["cursor refused", "new secret", "new filter", "stage dropped"])
def test_it_starts_afresh_if_what_was_saved_is_no_good(vendor, copy, sync, interrupt, reason):
    interrupt(copy)
    del vendor.changes[0]
    options = {"new secret": {"api_key": "second"}, "new filter": {"filters": {"n": 5}}}.get(reason, {})
    if reason == "cursor refused":
        vendor.script.append(Answer({"message": "That is too old"}, 410))
    if reason == "stage dropped":
        copy.execute(*(f"DROP TABLE {name}" for name in tables(copy) if name.startswith("_gapless_new_")))

    sync(copy, **options)

    assert copy.query("SELECT id FROM items ORDER BY id") == (
        [(5,)] if "filters" in options else [(n,) for n in range(1, 10)]
    )
    assert tables(copy) == ["_gapless_mirror", "_gapless_status", "items"]


def test_a_row_that_cannot_be_stored_leaves_nothing_to_go_on_from(vendor, copy, sync):
    vendor.script += [*[None] * 8, {"data": [{"id": None}], "has_more": False, "watermark": 1}]

    with pytest.raises(GaplessError, match="no value for its key"):
        sync(copy)

    assert tables(copy) == ["_gapless_status"]
