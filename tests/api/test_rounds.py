"""One scheduler serves all tables: its cuts show one instant, and a table in trouble holds up no other."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from msgspec.structs import replace

from gapless.config import read_config
from gapless.sequencer import Sequencer
from gapless.sequencer.cuts import CutHistory
from gapless.sequencer.passes import rescans
from gapless.sequencer.passes.table import Passes
from gapless.sequencer.scheduling import decide
from gapless.sequencer.scheduling.requests import Request
from gapless.site import Site
from gapless.status.collecting import collect
from gapless.store.model import EVERYONE, Frame, Selection
from support.post_office import join, post_office
from support.site import eventually

STALE = "Gapless-Stale-Since"
SHOP = '[tables.orders]\ncolumns = ["id", "note"]\n[tables.orders.watermark]\n[tables.lines.watermark]\n'
LARGE = f"""
    WITH RECURSIVE n (i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < {rescans.SMALL + 10})
    INSERT INTO orders SELECT i, 'many' FROM n
"""

on_postgres = pytest.mark.parametrize("api", ["postgres"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


@pytest.fixture
def shop(api):
    api.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, note text)",
        "CREATE TABLE lines (id int PRIMARY KEY)",
        "CREATE TABLE elsewhere (id int)",
        "INSERT INTO orders VALUES (1, 'first')",
        "INSERT INTO lines VALUES (1)",
    )
    api.serve(SHOP)
    api.raw = api.key(raw=True)
    return api


def fresh_ids(shop, table, after=0):
    """A busy machine may make an answer stale, which it then says."""

    def read():
        response = shop.get(f"/{table}", shop.raw, updated_after=after)
        assert response.status_code == 200
        assert STALE not in response.headers
        return [row["id"] for row in response.json()["data"]]

    return eventually(read)


def slow_down(monkeypatch, owner, name, *, seconds):
    def slowly(*arguments, **options):
        time.sleep(seconds)
        return method(*arguments, **options)

    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, slowly)


def rows_at(sequencer, table, horizon):
    with sequencer.site.store.read(table) as view:
        return view.by_stamp(Selection(), Frame(), after=0, at=horizon, limit=10**6, tombstones=False).count


def test_each_cut_shows_both_tables_at_one_commit_whichever_worker_made_it(shop):
    other = Sequencer(Site(shop.config, clock=shop.now))
    with closing(other), closing(shop.source.connect()) as db:
        other.start()
        for sequencer in (shop.sequencer, other):
            sequencer.scheduler.listen(1)  # so that both look for commits all the time
        seen, number = set(), 1
        while len(seen) < 12:
            number += 1
            db.execute(f"BEGIN; INSERT INTO orders VALUES ({number}, ''); INSERT INTO lines VALUES ({number}); COMMIT")
            for sequencer in (shop.sequencer, other):
                # Unlike a request, this waits for no round, so there may be no cut of both tables yet.
                if horizons := sequencer.scheduler.freshness.instant(["orders", "lines"], None).horizons:
                    orders, lines = (rows_at(sequencer, table, horizons[table]) for table in ("orders", "lines"))
                    assert orders == lines
                    seen.add(orders)


def test_a_server_is_healthy_only_once_it_has_recorded_the_tables_that_it_read_in(sqlite_api, monkeypatch):
    slow_down(monkeypatch, CutHistory, "add", seconds=0.1)
    sqlite_api.source.execute("CREATE TABLE notes (id int PRIMARY KEY)")

    assert sqlite_api.serve("[tables.notes]").sequencer.scheduler.freshness.instant(["notes"], None).horizons


def test_a_write_to_a_table_that_is_not_served_makes_no_pass(shop):
    def stored():
        states = [shop.site.state(table) for table in ("orders", "lines")]
        return [(state.bookmark, state.rescanned) for state in states]

    assert fresh_ids(shop, "orders") == fresh_ids(shop, "lines") == [1]
    before = stored()
    shop.source.execute("INSERT INTO elsewhere VALUES (1)")

    assert fresh_ids(shop, "orders") == fresh_ids(shop, "lines") == [1]
    assert stored() == before


def test_threads_do_not_grow_with_the_tables(sqlite_api):
    names, before = [f"table_{n}" for n in range(40)], threading.active_count()
    sqlite_api.source.execute(*(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in names))
    sqlite_api.serve("".join(f"[tables.{name}.watermark]\n" for name in names))

    assert threading.active_count() - before < 20


def test_a_table_at_fault_says_how_far_it_is_complete_and_holds_back_only_those_who_ask_for_it(shop):
    shop.source.execute("INSERT INTO orders VALUES (2, 'second')")
    committed = shop.ago()
    assert fresh_ids(shop, "orders") == [1, 2]
    shop.source.execute("ALTER TABLE orders RENAME COLUMN note TO remark", "INSERT INTO orders VALUES (3, 'third')")
    broken = shop.ago()
    shop.source.execute("INSERT INTO lines VALUES (3)")

    answers = [shop.get("/orders", shop.raw, updated_after=0), shop.get("/orders/1", shop.raw)]
    assert [row["id"] for row in answers[0].json()["data"]] == [1, 2]
    assert all(committed <= answer.headers[STALE] <= broken for answer in answers)
    assert fresh_ids(shop, "lines") == [1, 3]
    assert shop.read("/_gapless/health", None) == {"status": "stale"}
    feeds = {table["table_name"]: table["stale_since"] for table in shop.read("/_gapless/feeds", shop.raw)["tables"]}
    assert feeds == {"orders": answers[0].headers[STALE], "lines": None}
    together = shop.sequencer.scheduler.freshness.instant(["orders", "lines"], None)
    assert together.stale == ["orders"]
    assert rows_at(shop.sequencer, "lines", together.horizons["lines"]) == 1

    shop.source.execute("ALTER TABLE orders RENAME COLUMN remark TO note")
    assert fresh_ids(shop, "orders") == [1, 2, 3]


@contextmanager
def behind_by_turns(api, first, second, writes):
    """Gives a round after the first's write. Each table has been in a cut since then, but never with the other."""
    store, scheduler = api.site.store, api.sequencer.scheduler

    def await_behind(*tables):
        scheduler.ask(request := Request(frozenset(), move_horizons=False))
        request.done.result()
        assert set(scheduler.freshness.stale([first, second], request.needed)) == set(tables)
        return request.needed

    with ExitStack() as first_lock, ExitStack() as second_lock:
        first_lock.enter_context(store.write(first, wait=30))
        api.source.execute(writes[0])
        asked = eventually(lambda: await_behind(first))
        second_lock.enter_context(store.write(second, wait=30))
        api.source.execute(writes[1])
        eventually(lambda: await_behind(first, second))
        first_lock.close()
        eventually(lambda: await_behind(second))
        yield asked


def test_an_instant_is_stale_if_its_tables_were_in_rounds_only_by_turns(shop):
    assert fresh_ids(shop, "orders") == fresh_ids(shop, "lines") == [1]
    writes = "INSERT INTO lines VALUES (2)", "INSERT INTO orders VALUES (2, '')"

    with behind_by_turns(shop, "lines", "orders", writes) as asked:
        together = shop.sequencer.scheduler.freshness.instant(["orders", "lines"], asked)
        assert rows_at(shop.sequencer, "lines", together.horizons["lines"]) == 1
        assert together.stale == ["orders"]
        assert [shop.sequencer.scheduler.freshness.instant([table], asked).stale for table in ("orders", "lines")] == [
            [],
            [],
        ]


def test_a_member_is_behind_if_its_table_and_the_memberships_were_in_rounds_only_by_turns(sqlite_api):
    api = sqlite_api
    api.read("/mail", post_office(api))
    [members], ledger = api.config.tables["mail"].members, api.config.tables["mail"].ledger
    writes = "INSERT INTO mail (id, box) VALUES (11, 1)", join(3, user=6)

    with behind_by_turns(api, "mail", members.name, writes) as asked:
        site = api.site
        assert site.state(ledger).horizon < site.state("mail").changed  # so no member reads the new mail yet
        assert list(api.sequencer.scheduler.freshness.stale(["mail"], asked, beside=[ledger])) == ["mail"]


@on_postgres
def test_every_answer_is_stale_while_the_source_is_out_of_reach(shop, cluster):
    name = shop.source.url.rpartition("/")[2]
    cluster.admin(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    cluster.admin(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'")
    lost = shop.ago()

    for table in ("orders", "lines"):
        assert shop.get(f"/{table}", shop.raw, updated_after=0).headers[STALE] <= lost
    assert shop.read("/_gapless/health", None) == {"status": "stale"}

    cluster.admin(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert fresh_ids(shop, "orders") == [1]


@on_postgres
def test_slow_views_hold_up_neither_a_write_nor_the_rescan_of_a_large_table(shop):
    views = [f"view_{n}" for n in range(5)]
    shop.source.execute(LARGE, "CREATE TABLE naps (seconds int)", "INSERT INTO naps VALUES (0)")
    shop.source.execute(*(f"CREATE VIEW {view} AS SELECT pg_sleep(seconds)::text FROM naps" for view in views))
    shop.serve(SHOP + "".join(f'[tables.{view}]\npoll = "1s"\n' for view in views))
    shop.source.execute("UPDATE naps SET seconds = 120")
    sleepers = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"

    def several_asleep():
        assert shop.source.query(f"SELECT count(*) >= 2 {sleepers}") == [(True,)]

    eventually(several_asleep)
    shop.source.execute("INSERT INTO lines VALUES (2)", "TRUNCATE orders")

    assert fresh_ids(shop, "lines") == [1, 2]
    eventually(lambda: _assert_rows(shop, "orders", 0))
    several_asleep()
    shop.source.execute("UPDATE naps SET seconds = 0", f"SELECT pg_cancel_backend(pid) {sleepers}")


def serve_with_slow_tables(shop, names, top=""):
    """A pass takes as many `seconds` as the one row of its table says."""
    shop.source.execute(
        "CREATE FUNCTION nap(seconds float) RETURNS boolean IMMUTABLE LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM pg_sleep(seconds); RETURN false; END'",
        *(f"CREATE TABLE {name} AS SELECT 1 AS id, 0::float AS seconds, 0 AS writes" for name in names),
    )
    settings = '[tables.{0}]\npk = ["id"]\ndeleted_when = "nap(seconds)"\n[tables.{0}.watermark]\n'
    shop.serve(top + SHOP + "".join(map(settings.format, names)))


@on_postgres
def test_tables_whose_every_pass_is_slow_take_turns_and_starve_no_other(shop, impatient):
    serve_with_slow_tables(shop, slow := ["heavy_1", "heavy_2"])
    shop.sequencer.scheduler.listen(1)  # as a long poll does

    def changes(table):
        return shop.site.state(table).changes

    def write_until_published(table, count):
        shop.source.execute(*(f"UPDATE {name} SET seconds = 0.3, writes = writes + 1" for name in slow))
        assert changes(table) >= count

    eventually(lambda: write_until_published("heavy_1", 2))
    shop.source.execute("INSERT INTO lines VALUES (2)")
    eventually(lambda: write_until_published("lines", 2))
    so_far = changes("heavy_2")
    eventually(lambda: write_until_published("heavy_2", so_far + 1))


@on_postgres
def test_workers_share_their_passes_over_a_slow_table_and_the_others_go_on_meanwhile(shop, impatient):
    def write():
        with closing(shop.source.connect()) as db:
            while not done.wait(0.01):
                db.execute("UPDATE heavy SET seconds = 0.15, writes = writes + 1")

    def note_cuts():
        cuts.update((cut.number, cut) for cut in shop.site.store.cuts.after(0))

    serve_with_slow_tables(shop, ["heavy"])
    done, cuts, fresh = threading.Event(), {}, 0
    with closing(Sequencer(Site(shop.config, clock=shop.now))) as other, ThreadPoolExecutor(1) as thread:
        other.start()
        other.scheduler.listen(1)
        thread.submit(write)
        try:
            while fresh < 8:
                [(committed,)] = shop.source.query("SELECT writes FROM heavy")
                answer = shop.get("/heavy/1", shop.raw)
                assert STALE in answer.headers or answer.json()["writes"] >= committed
                fresh += STALE not in answer.headers
                note_cuts()

            def went_on_without_it():
                note_cuts()
                assert any(cut.late and cut.horizons.keys() == {"orders", "lines"} for cut in cuts.values())

            eventually(went_on_without_it)
        finally:
            done.set()


@contextmanager
def writing_all_the_time(shop, statement):
    def write():
        with closing(shop.source.connect()) as db:
            while not done.wait(0.01):
                db.execute(statement)

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write)
        try:
            yield
        finally:
            done.set()


@on_postgres
def test_a_slow_table_gets_new_instants_with_the_fewest_connections(shop, impatient):
    def has_moved_on():
        horizons = shop.sequencer.scheduler.freshness.instant(["heavy", "orders"], None).horizons
        assert horizons["heavy"] > first

    serve_with_slow_tables(shop, ["heavy"], top="max_connections = 9\n")
    assert shop.site.shares.passes == 2
    first = shop.site.state("heavy").horizon
    with writing_all_the_time(shop, "UPDATE heavy SET seconds = 0.6, writes = writes + 1"):
        eventually(has_moved_on)


@on_postgres
def test_a_table_whose_every_pass_is_slow_gets_its_daily_rescan(shop):
    def has_changed():
        assert shop.site.state("heavy").changes > 3

    def is_rescanned():
        assert shop.site.state("heavy").rescan_reason == rescans.DAILY

    serve_with_slow_tables(shop, ["heavy"])
    with writing_all_the_time(shop, "UPDATE heavy SET seconds = 0.15, writes = writes + 1"):
        shop.sequencer.scheduler.listen(1)
        eventually(has_changed)
        shop.travel(days=1, seconds=1)
        eventually(is_rescanned)


@pytest.mark.parametrize("api", ["sqlite"], indirect=True)
def test_missing_triggers_are_repaired_though_every_pass_outlasts_its_round(shop, monkeypatch, caplog):
    slow_down(monkeypatch, Passes, "run_in_round", seconds=0.3)
    monkeypatch.setattr(decide, "QUICK", 0.05)
    triggers = shop.source.query("SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = 'lines'")
    drops = [f'DROP TRIGGER "{name}"' for (name,) in triggers]
    shop.source.execute("BEGIN IMMEDIATE", *drops, "INSERT INTO lines VALUES (2)", "COMMIT")

    eventually(lambda: _assert_rows(shop, "lines", 2))
    assert "gapless install" not in caplog.text


def test_a_poll_that_another_worker_made_does_not_count_against_the_next_requests_patience(sqlite_api):
    sqlite_api.source.execute("CREATE TABLE notes (id int PRIMARY KEY)")
    site = sqlite_api.serve('[tables.notes]\npoll = "1h"').site
    tables = sqlite_api.sequencer.scheduler.tables

    def is_waiting(expected):
        assert not tables.attempts and bool(tables.all["notes"].busy_since) == expected

    with site.store.write("notes", wait=30) as other_worker:
        sqlite_api.travel(seconds=3600)
        eventually(lambda: is_waiting(True))
        other_worker.save(replace(other_worker.state, rescanned=sqlite_api.now()))
    site.store.syncs.record("notes", [EVERYONE])
    eventually(lambda: is_waiting(False))


def _assert_rows(shop, table, count):
    assert shop.site.state(table).rows == count


def test_the_log_and_status_say_why_a_table_was_rescanned(shop, caplog):
    caplog.set_level(logging.INFO, "gapless")
    shop.source.execute(LARGE)
    eventually(lambda: _assert_rows(shop, "orders", rescans.SMALL + 2))
    shop.travel(days=1, seconds=1)

    def rescanned():
        assert [table.last_rescan.reason for table in collect(shop.site).tables] == [rescans.DAILY] * 2

    eventually(rescanned)
    assert f"Rescanning table 'orders', because {rescans.DAILY}." in caplog.messages


def test_a_routine_rescan_of_a_large_table_goes_in_slices_and_leaves_every_answer_fresh(shop, monkeypatch):
    monkeypatch.setattr("gapless.sequencer.passes.table.SLICE", 0)
    shop.source.execute(LARGE)
    eventually(lambda: _assert_rows(shop, "orders", rescans.SMALL + 2))
    shop.travel(days=1, seconds=1)

    slices = set()
    while len(slices) < 5:
        shop.source.execute(f"UPDATE orders SET note = '{len(slices)}' WHERE id = 1")
        answer = shop.get("/orders/1", shop.raw)
        assert (answer.json()["note"], answer.headers.get(STALE)) == (str(len(slices)), None)
        state = shop.site.state("orders")
        assert state.rescan_reason != rescans.DAILY
        slices |= {state.sweep.in_store} if state.sweep else set()


def test_a_command_keeps_the_settings_that_the_server_runs_with(shop):
    shop.file.write_text(shop.file.read_text().replace('["id", "note"]', '["id"]'))

    with closing(Sequencer(Site(read_config(shop.file)), serving=False)) as command:
        assert command.rescan("orders") == (1, 0)

    assert shop.read("/orders/1", shop.raw)["note"] == "first"


@pytest.mark.parametrize("api", ["sqlite"], indirect=True)
def test_a_watermark_is_of_the_present_though_a_routine_rescan_is_late(shop, monkeypatch):
    slow_down(monkeypatch, Passes, "run_in_round", seconds=0.2)
    monkeypatch.setattr(decide, "QUICK", 0.01)
    shop.travel(days=1, seconds=1)
    asked = shop.now() // 10**6

    assert shop.read("/orders", shop.raw, updated_after=0)["watermark"] >= asked
