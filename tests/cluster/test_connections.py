"""`max_connections`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import pytest

from gapless.db.shares import UNCAPPED, share_out
from gapless.errors import ConfigError
from support.site import Site, eventually

CAP = 18  # the least for two workers
SETTINGS = f"""
max_connections = {CAP}
[tables.birds.watermark]
writable = ["name"]
""" + "".join(f'[tables.{view}]\npoll = "1s"\n' for view in ("slow_a", "slow_b", "slow_c"))
OURS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'gapless' AND datname = current_database()"


def test_shares_never_pass_the_cap_and_leave_little_of_it_unused():
    for most, workers, source, store in product(range(1, 140), (1, 3), (False, True), (False, True)):
        try:
            shares = share_out(most, workers, to_source=source, to_store=store)
        except ConfigError:
            assert most < workers * (3 * source + 6 * store)
            continue
        each = source * (shares.source_queries + shares.passes)
        each += store * (shares.pages + shares.lookups + shares.passes + 2)
        assert each <= most // workers
        assert shares == UNCAPPED or each >= most // workers - 1


@pytest.fixture
def capped(make_database, tmp_path):
    source = make_database("postgres")
    with closing(Site(tmp_path, source, store=source.url)) as site:
        site.source.execute(
            "CREATE TABLE birds (id int PRIMARY KEY, name text)",
            "INSERT INTO birds SELECT n, 'wren' FROM generate_series(1, 16) n",
            "CREATE TABLE delay AS SELECT 0 AS seconds",
            *(f"CREATE VIEW slow_{x} AS SELECT pg_sleep(seconds)::text AS slept FROM delay" for x in "abc"),
        )
        yield site.configure(SETTINGS)


def test_a_busy_server_keeps_to_its_cap_and_slow_views_make_no_other_table_stale(capped):
    site, seen = capped, []
    key = site.key("--type", "raw", "--scope", "birds:write")
    site.start("--workers", 2)
    site.source.execute("UPDATE delay SET seconds = 60")

    def views_are_being_read():
        assert site.source.query(f"{OURS} AND wait_event = 'PgSleep'") != [(0,)]

    def client(n):
        headers = {"X-API-Key": key, "Connection": "close"}
        for turn in range(5):
            site.http.patch(f"/birds/{n}", json={"name": f"rook {turn}"}, headers=headers).raise_for_status()
            page = site.http.get("/birds", headers=headers).raise_for_status()
            assert page.json()["data"][n - 1]["name"] == f"rook {turn}"
            seen.append(site.source.query(OURS)[0][0])

    eventually(views_are_being_read)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(client, range(1, 17)))
    assert CAP // 2 <= max(seen) <= CAP


def test_a_cap_that_the_workers_cannot_live_with_is_refused_with_the_remedy(capped):
    refusal = capped.run("serve", "--port", capped.port, "--workers", 3, code=2).stderr
    assert "each worker needs 9. Raise it to 27, or run fewer --workers." in refusal
