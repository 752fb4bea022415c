"""Servers with different settings share a store for a while."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from itertools import count

import httpx2
import jwt
import pytest

from support.database import Database
from support.fleet import BIRDS, Copy, thaw
from support.ports import free_port
from support.site import eventually

PATHS = ["/birds", "/birds?updated_after=0", "/birds/1", "/v1/property/birds", "/v1/raw/birds", "/v1/me/birds/items"]
DAY = 86400


def state(fleet):
    [(stored,)] = Database(fleet.store).query("SELECT state FROM gapless_store.tables WHERE number = 1")
    return json.loads(stored)


def shows_nests(fleet, site):
    return ["hidden in oak" in json.dumps(fleet.get(site, path)) for path in PATHS]


def health(site):
    return site.get("/_gapless/health", None).status_code


def has_triggers(fleet, table):
    return bool(fleet.source.query(f"SELECT FROM pg_trigger WHERE tgrelid = '{table}'::regclass"))


@contextmanager
def steady_traffic(fleet, balanced):
    """Writes a row and reads it back, again and again, at each server in a list that the caller may change.

    Yields a lock to hold for that. Every answer must be fresh, and every server healthy.
    """
    done, changing = threading.Event(), threading.Lock()

    def work():
        copy = Copy(fleet)
        for turn in count():
            with changing:
                for site in balanced:
                    fleet.source.execute(f"UPDATE birds SET name = 'rook {turn} {site.port}' WHERE id = 1")
                    copy.catch_up(site)
                    assert health(site) == 200
            if done.wait(0.1):
                return

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            yield changing
        finally:
            done.set()
            working.result()


def test_a_deploy_and_its_rollback_fail_no_request(make_fleet):
    """The new settings hide one column, publish another, and serve another table. The clocks are days apart."""
    fleet = make_fleet()
    fleet.source.execute(
        "ALTER TABLE birds ADD song text", "CREATE TABLE owls (id int PRIMARY KEY)", "INSERT INTO owls VALUES (7)"
    )
    old = fleet.add('hidden = ["song"]', clock_error=DAY).start()
    new = fleet.add('hidden = ["nest"]\n[tables.owls.watermark]', clock_error=-DAY)
    fleet.source.execute("DELETE FROM birds WHERE id = 5")
    run = fleet.get(old, "/v1/property/birds", limit=1)
    assert all(shows_nests(fleet, old))

    with steady_traffic(fleet, balanced := [old]) as changing:
        new.start("--workers", 2)
        assert not any(shows_nests(fleet, old) + shows_nests(fleet, new))
        assert fleet.get(old, "/owls/7") == fleet.get(new, "/owls/7")
        assert fleet.get(old, "/birds/2") == fleet.get(new, "/birds/2")
        rest = fleet.get(old, "/v1/property/birds", cursor=run["next_cursor"])["data"]
        assert [(row["id"], "nest" in row) for row in rest] == [(2, False), (3, False), (4, False)]
        rescanned = state(fleet)["rescanned"]

        with changing:
            balanced[:] = [new]
        old.kill()
        old.start()  # as its supervisor would, in the middle of the deploy
        assert not any(shows_nests(fleet, old))
        old.run("rescan")
        assert not any(shows_nests(fleet, old))
        assert state(fleet)["rescan_reason"] == "a rescan was asked for" and state(fleet)["rescanned"] > rescanned
        assert (
            old.log.read_text().count("its settings changed") + new.log.read_text().count("its settings changed") == 1
        )

        with changing:
            balanced[:] = [old]
        new.kill()

        def rolled_back():
            assert all(shows_nests(fleet, old)) and not has_triggers(fleet, "owls")

        eventually(rolled_back)
        assert "song" not in fleet.get(old, "/birds/2")
        assert old.get("/owls/7", fleet.key).status_code == 404


@pytest.mark.parametrize("store", ["postgres", "sqlite"])
def test_narrower_access_holds_at_an_old_server_even_if_it_was_frozen(make_fleet, tmp_path, store):
    fleet = make_fleet(store=store == "sqlite" and str(tmp_path / "store"))
    fleet.source.execute(
        "CREATE TABLE owls (id int PRIMARY KEY); INSERT INTO owls VALUES (1)",
        "CREATE TABLE eggs (id int PRIMARY KEY, flock int); INSERT INTO eggs VALUES (1, 1), (2, 2)",
        "CREATE TABLE keepers (flock int, keeper int, retired boolean, PRIMARY KEY (flock, keeper))",
        "INSERT INTO keepers VALUES (1, 9, false), (2, 9, true)",
    )
    both = """
        [tables.eggs]
        owner_column = "flock"
        watermark = {}
        [[members]]
        table = "keepers"
        owner_column = "flock"
        member_column = "keeper"
    """
    old = fleet.add(f"shared = true\n[tables.owls]\nshared = true\nwatermark = {{}}\n{both}").start()
    new = fleet.add(f'{both}deleted_when = "retired"')
    key = old.key("--scope", "*:read", "--owner", "keeper=9")

    def seen_at(site):
        return [site.get(path, key).status_code for path in ("/birds/1", "/owls/1", "/eggs/1", "/eggs/2")]

    assert seen_at(old) == [200, 200, 200, 200]
    checkpoint = old.get("/birds", key, updated_after=0).json()
    with ThreadPoolExecutor(1) as thread:
        position = {"updated_after": checkpoint["watermark"], "checkpoint": checkpoint["checkpoint"]}
        waiting = thread.submit(old.get, "/birds", key, wait=60, **position)
        fleet.get(old, "/birds")
        fleet.freeze_outside_locks(old)
        new.start()
        fleet.source.execute("UPDATE birds SET name = 'not for keepers'")
        fleet.get(new, "/birds")
        assert has_triggers(fleet, "owls")  # the old server may yet be the one that stays
        thaw(old)
        assert waiting.result().status_code == 403

    assert seen_at(old) == seen_at(new) == [403, 404, 200, 404]
    assert health(old) == 200


def test_while_a_long_rescan_lasts_the_old_server_answers_and_the_new_one_is_not_healthy(make_fleet):
    """Nor is the source locked, while the store makes room for the new settings."""
    fleet = make_fleet()
    old, new = fleet.add(), fleet.add('hidden = ["nest"]\nfilters = ["name"]')
    old.env["PYTHONPATH"] = ""  # so that it gives up on a busy table at the usual time
    old.start()

    with fleet.holding_up_passes() as wait_for_one:  # as indexing a large table would
        new.start(until=503)
        wait_for_one()
        fleet.source.execute("SET lock_timeout = '5s'", "ALTER TABLE birds ADD COLUMN song text")
        assert health(old) == 200 and "nest" in fleet.get(old, "/birds/1")
        assert "newer settings" in old.log.read_text()
        assert health(new) == 503
        with ThreadPoolExecutor(len(PATHS)) as threads:  # each waits for the rescan for a while
            assert {*threads.map(lambda path: new.get(path, fleet.key).status_code, PATHS)} == {503}

    def read_in():
        assert health(new) == 200
        assert [sorted(row) for row in fleet.get(old, "/v1/raw/birds")["data"]] == [["id", "name", "song"]] * 5

    eventually(read_in)
    assert len(fleet.get(old, "/birds", name="wren")["data"]) == 5


def test_an_old_server_stays_in_the_balancer_while_one_table_is_read_in_under_new_rules(make_fleet):
    fleet = make_fleet()
    fleet.source.execute("CREATE TABLE owls (id int PRIMARY KEY)", "INSERT INTO owls VALUES (7)")
    old, new = fleet.add(), fleet.add('owner_column = "name"\n[tables.owls.watermark]')
    old.env["PYTHONPATH"] = ""  # so that it gives up on a busy table at the usual time
    old.start()

    def serves_the_rest():
        assert old.get("/owls/7", fleet.key).status_code == 200
        assert old.get("/_gapless/health", None).json() == {"status": "partial"}

    with fleet.holding_up_passes() as wait_for_one:
        new.start(until=503)
        wait_for_one()
        eventually(serves_the_rest)
        assert (old.get("/birds/1", fleet.key).status_code, health(new)) == (503, 503)


def test_settings_that_cannot_be_checked_replace_no_others(make_fleet):
    fleet = make_fleet()
    old, misfit = fleet.add().start(), fleet.add('hidden = ["nest", "perch"]')
    twin = fleet.add()
    for site in (misfit, twin):  # they cannot reach the source
        down = f"postgresql://127.0.0.1:{free_port()}/birds"
        site.config.write_text(site.config.read_text().replace(fleet.source.url, down, 1))

    assert "cannot be checked" in misfit.run("serve", "--port", misfit.port, code=75, timeout=30).stderr
    assert all(shows_nests(fleet, old)) and "newer settings" not in old.log.read_text()
    assert "nest" in fleet.get(twin.start(), "/birds/1")


def test_a_table_that_cannot_be_rescanned_shows_no_hidden_column_and_takes_no_server_down(make_fleet):
    fleet = make_fleet()
    old, new = fleet.add().start(), fleet.add('hidden = ["nest"]')
    fleet.source.execute("ALTER TABLE birds RENAME TO away")
    new.start()

    for site in (old, new):
        assert (health(site), site.get("/birds/1", fleet.key).status_code) == (200, 503)


def test_a_server_that_cannot_follow_says_so_in_its_health(make_fleet):
    fleet, secrets = make_fleet(), ["a" * 32, "b" * 32]
    tokens = 'shared = true\n[auth.jwt]\naudience = "us"\nscopes = ["birds:read"]\nsecret = "{}"'
    old, new = (fleet.add(tokens.format(secret)).start() for secret in secrets)
    bearers = [jwt.encode({"aud": "us", "sub": "1", "exp": 2**32}, secret) for secret in secrets]

    assert [new.get("/birds", token).status_code for token in bearers] == [401, 200]
    assert [old.get("/birds", token).status_code for token in (*bearers, fleet.key)] == [503, 503, 200]
    old.key("--type", "raw", "--sha256", sha256(b"an.imported.key-with-two-dots").hexdigest())
    assert old.get("/birds", "an.imported.key-with-two-dots").status_code == 200
    assert (health(old), health(new)) == (503, 200)
    notes = Database(fleet.store).query("SELECT note FROM gapless_store.notes")
    assert not any(secret.encode() in note for secret in secrets for (note,) in notes)

    # A later release, with a setting that this one does not know.
    old.kill()
    Database(fleet.store).execute(
        "UPDATE gapless_store.notes SET note = convert_to("
        """replace(convert_from(note, 'utf8'), '"shared":', '"curfew":'), 'utf8') WHERE kind = 'settings'"""
    )
    old.start(until=503)
    assert old.get("/birds", fleet.key).status_code == 503
    assert "cannot follow. Unknown setting 'curfew'" in old.log.read_text()


def test_a_worker_that_is_replaced_brings_no_older_settings_back(make_fleet):
    fleet = make_fleet()
    old = fleet.add().start()
    new = fleet.add('hidden = ["nest"]').start()

    for site in (new, old):
        [worker] = subprocess.check_output(["pgrep", "-P", str(site.server.pid)]).split()
        os.kill(int(worker), signal.SIGKILL)

    def answers(site):
        try:
            return shows_nests(fleet, site)
        except httpx2.TransportError as error:
            raise AssertionError from error

    assert not any(eventually(lambda: answers(old)) + eventually(lambda: answers(new)))


def test_a_lone_server_starts_with_its_own_settings_and_a_misfit_disturbs_no_other(make_fleet):
    fleet = make_fleet()
    site = fleet.add()
    for settings, is_shown in (("", True), ('hidden = ["nest"]', False), ("", True)):
        site.kill()
        site.configure(BIRDS.format(settings=settings)).start()
        assert shows_nests(fleet, site) == [is_shown] * len(PATHS)

    misfit = fleet.add('hidden = ["nest", "perch"]\nfilters = ["wings"]')
    misfit.run("serve", "--port", misfit.port, code=2)
    assert all(shows_nests(fleet, site))
    assert "newer settings" not in site.log.read_text()


def test_the_last_release_stops_answering_and_says_so_once_the_store_is_upgraded(make_fleet, second_release):
    fleet = make_fleet()
    old = fleet.add(command=second_release).start()
    copy = Copy(fleet, old)
    copy.catch_up()

    new = fleet.add('hidden = ["nest"]').start()

    assert [old.get(path, fleet.key).status_code for path in PATHS] == [503] * len(PATHS)
    assert health(old) == 503
    fleet.source.execute("UPDATE birds SET name = 'rook'")
    copy.catch_up(new)
