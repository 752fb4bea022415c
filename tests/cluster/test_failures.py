"""Servers die and freeze, and PostgreSQL restarts and fails over."""

import pytest

from support.database import Database
from support.fleet import Copy, freeze, thaw
from support.site import eventually, kill


def stop_within_a_pass(fleet, site, stop):
    """Stop a server once its pass has read the source, and before it has published the name 'stale'."""
    with fleet.holding_up_passes() as wait_for_one:
        fleet.source.execute("UPDATE birds SET name = 'stale' WHERE id = 1")
        wait_for_one()
        stop(site)


@pytest.fixture
def duo(make_fleet):
    """A running server, one yet to start, and an up-to-date copy."""
    fleet = make_fleet()
    first, second = fleet.add().start(), fleet.add()
    copy = Copy(fleet, first)
    copy.catch_up()
    return fleet, first, second, copy


def test_passes_of_a_killed_server_are_taken_over(duo):
    fleet, first, second, copy = duo

    stop_within_a_pass(fleet, first, lambda site: kill(site.server))
    second.start()

    eventually(lambda: copy.catch_up(second))
    assert copy.rows[1] == "stale"


def test_frozen_server_is_taken_over_and_publishes_nothing_stale_when_it_wakes(duo):
    fleet, first, second, copy = duo

    stop_within_a_pass(fleet, first, freeze)
    fleet.source.execute("UPDATE birds SET name = 'fresh' WHERE id = 1")
    second.start()
    eventually(lambda: copy.catch_up(second))

    thaw(first)

    def noticed():
        assert "Cannot use the store just now" in first.log.read_text()

    eventually(noticed)
    assert copy.sync(first) == copy.sync(second) == []
    assert copy.rows[1] == "fresh"
    fleet.source.execute("DELETE FROM birds WHERE id = 2")
    eventually(lambda: copy.catch_up(first))


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
def test_requests_get_503_while_postgresql_restarts_and_then_all_goes_on(pair, make_fleet, request, pooled):
    url = pair.primary.url(pair.name)
    recommended = {"query_wait_timeout": 2}  # by docs/deployment.md
    fleet = make_fleet(request.getfixturevalue("pooler")(pair.primary, **recommended).url(url) if pooled else url)
    site = fleet.add().start()
    copy = Copy(fleet, site)
    copy.catch_up()

    pair.primary.stop("fast")

    for path, params in [("/birds", copy.position), ("/v1/property/birds", {}), ("/v1/me/birds/items", {})]:
        response = site.get(path, fleet.key, **params)
        assert (response.status_code, "Retry-After" in response.headers) == (503, True), response.text

    pair.primary.start()
    Database(url).execute("UPDATE birds SET name = 'rook' WHERE id = 1")

    def goes_on():
        copy.sync()  # from its checkpoint, which has not expired
        assert copy.rows[1] == "rook"

    eventually(goes_on)
    assert "Traceback" not in site.log.read_text()


@pytest.mark.parametrize("source_too", [False, True], ids=["store", "source and store"])
def test_failover_to_a_lagging_standby_expires_the_checkpoints(pair, make_fleet, source_too):
    fleet = make_fleet(pair.url if source_too else None, pair.url)
    site = fleet.add().start()
    copy = Copy(fleet, site)
    copy.catch_up()
    since = fleet.get(site, "/v1/raw/tables")[0]["last_sync_at"]

    pair.fall_behind()
    lost_key = site.key("--type", "raw")
    fleet.source.execute("INSERT INTO birds VALUES (6, 'owl')")
    copy.catch_up()
    handle = fleet.get(site, "/v1/me/birds/items")["next_since"]
    [table] = fleet.get(site, "/v1/changes", since=f"{since}Z")
    if not source_too:  # the standby knows nothing of this row, so only an expiry can remove it from the copy
        fleet.source.execute("DELETE FROM birds WHERE id = 6")
        assert site.get("/birds/6", fleet.key).status_code == 404
    pair.fail_over()

    def expired():
        for path, params in [
            ("/birds", {"updated_after": copy.position["updated_after"]}),
            ("/birds", copy.position),
            ("/v1/me/birds/changes", {"since": handle}),
        ]:
            assert site.get(path, fleet.key, **params).json().get("error", {}).get("code") == "sync_window_expired"
        assert fleet.get(site, "/v1/changes", since=f"{table['last_sync_at']}Z")

    eventually(expired)
    assert site.get("/birds", lost_key).status_code == 401
    fresh = Copy(fleet, site)
    fresh.catch_up()
    assert sorted(fresh.rows) == [1, 2, 3, 4, 5]
    assert fresh.sync() == []
