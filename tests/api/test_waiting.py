import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gapless
from gapless.api.request import answering, long_poll
from gapless.api.styles import shape
from gapless.sequencer.maintenance.open_runs import OpenRuns
from gapless.sequencer.sync_times import NEW_CUT
from support.post_office import join, leave, post_office
from support.site import eventually
from support.sync_client import SyncClient

SETTINGS = """
[tables.tasks]
category = "work"
owner_column = "team"
[tables.tasks.watermark]
[tables.tasks.position]
"""
GRANTS = {"owners": {"team": "red"}, "categories": ["work"], "scopes": ["tasks:read"]}


def board(api):
    api.source.execute("CREATE TABLE tasks (id integer PRIMARY KEY, team text)", "INSERT INTO tasks VALUES (1, 'red')")
    return api.serve(SETTINGS).key("red", **GRANTS)


def idle_requests(api, key):
    """For each style, a request that would report nothing."""
    page = api.read("/tasks", key, updated_after=0)
    [table] = api.read("/v1/changes", key, since=api.ago(days=1))
    return [
        ("/tasks", {"updated_after": page["watermark"], "checkpoint": page["checkpoint"]}),
        ("/v1/me/tasks/changes", {"since": api.read("/v1/me/tasks/items", key)["next_since"]}),
        ("/v1/changes", {"since": table["last_sync_at"]}),
    ]


def until_waiting(api, count):
    def check():
        assert api.pipeline.long_polls._per_key.total() == count

    eventually(check)


@pytest.fixture
def hold():
    """Sends long polls, and returns their futures once the server holds them."""
    with ThreadPoolExecutor(3) as threads:

        def send(api, key):
            held = [threads.submit(api.get, path, key, wait=50, **params) for path, params in idle_requests(api, key)]
            until_waiting(api, 3)
            return held

        yield send


def test_each_style_wakes_for_its_own_owner_alone(api, hold):
    held = hold(api, board(api))
    api.source.execute("INSERT INTO tasks VALUES (2, 'blue')")
    api.read("/tasks/2", api.key(raw=True))
    assert not any(request.done() for request in held)

    api.source.execute("DELETE FROM tasks WHERE id = 1")
    watermark, position, tables = (request.result(30).json() for request in held)
    assert [(row["id"], row["deleted"]) for row in watermark["data"]] == [(1, True)]
    assert (position["data"]["deleted"], [table["table_name"] for table in tables]) == ([1], ["tasks"])


def test_a_wait_that_runs_out_reports_nothing(api):
    key = board(api)
    watermark, position, tables = (api.read(path, key, wait=0.2, **params) for path, params in idle_requests(api, key))
    assert (watermark["data"], position["data"]["updated"], tables) == ([], [], [])


@pytest.mark.parametrize(
    ("change", "statuses"), [({"disabled": True}, [401, 401, 403]), ({"scopes": []}, [403, 403, None])]
)
def test_a_wait_ends_when_its_key_loses_access(sqlite_api, hold, change, statuses):
    held = hold(sqlite_api, board(sqlite_api))
    sqlite_api.update_key("red", **change)
    assert [
        status and request.result(30).status_code for status, request in zip(statuses, held, strict=True)
    ] == statuses
    sqlite_api.app._release_waiting()


@pytest.mark.parametrize("end", ["delete", "rotate", "expire"])
def test_a_wait_ends_with_its_secret(sqlite_api, hold, monkeypatch, end):
    monkeypatch.setattr(long_poll, "PATROL", 0.05)
    held, keys = hold(sqlite_api, board(sqlite_api)), gapless.Keys(sqlite_api.file)
    keys.rotate("red", grace="1s") if end == "expire" else getattr(keys, end)("red")
    assert {request.result(30).status_code for request in held} <= {401, 403}


def test_a_wait_sleeps_through_all_that_does_not_concern_it(sqlite_api, hold, monkeypatch):
    monkeypatch.setattr(long_poll, "PATROL", 0.01)
    api, key, woken = sqlite_api, board(sqlite_api), []
    long_polls, syncs = api.pipeline.long_polls, api.sequencer.site.store.syncs
    path, params = idle_requests(api, key)[0]

    def all_is_heard():
        assert long_polls._heard == syncs.latest() and long_polls._authenticator._versions
        assert not any(listener.may_be_stale for listener in long_polls._everyone())

    eventually(lambda: api.read(path, key, wait=0.3, **params) and all_is_heard())  # the news of the start
    held = hold(api, key)
    eventually(all_is_heard)
    check_key = answering._Wait._check_key
    monkeypatch.setattr(answering._Wait, "_check_key", lambda wait: woken.append(wait) or check_key(wait))
    api.source.execute("INSERT INTO tasks VALUES (2, 'blue')")
    api.read("/tasks/2", api.key(raw=True))
    syncs.record("tasks", [NEW_CUT])
    eventually(all_is_heard)
    assert not woken

    api.source.execute("DELETE FROM tasks WHERE id = 1")
    assert [request.result(30).status_code for request in held] == [200] * 3


def test_a_member_is_woken_by_each_change_wherever_in_its_request_that_falls(api):
    client, pauses = SyncClient(api, post_office(api), mail={}), random.Random(1)
    client.sync()
    others = set(client.ids("mail"))
    with ThreadPoolExecutor(1) as thread:
        for id_ in range(100, 108):
            insert = f"INSERT INTO mail (id, box) VALUES ({id_}, {id_})"
            steps = [[join(id_), insert] if id_ % 2 else [insert, join(id_)], [leave(id_)]]
            for statements, expected in zip(steps, [others | {id_}, others], strict=True):
                waiting = thread.submit(client.sync, wait=60)
                for statement in statements:
                    threading.Event().wait(pauses.uniform(0, 0.015))
                    api.source.execute(statement)
                waiting.result(30)
                assert set(client.ids("mail")) == expected


def test_an_expiry_ends_the_wait(sqlite_api, hold):
    held = hold(sqlite_api, board(sqlite_api))
    sqlite_api.sequencer.passes["tasks"].expire(wait=10)
    assert [request.result(30).status_code for request in held] == [400, 400, 200]


def test_waits_hold_no_thread_are_limited_and_end_when_their_clients_leave(sqlite_api, monkeypatch):
    api, key = sqlite_api, board(sqlite_api)
    monkeypatch.setattr(long_poll, "MAX_WAITING_PER_KEY", 100)
    path, params = idle_requests(api, key)[1]
    threads = threading.active_count()
    clients = [socket.create_connection(("127.0.0.1", api.http.base_url.port)) for _ in range(100)]
    for client in clients:
        client.sendall(
            f"GET {path}?wait=60&since={params['since']} HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\n\r\n".encode()
        )
    until_waiting(api, 100)
    assert threading.active_count() < threads + 40  # the pools may fill up
    assert api.get(path, key, wait=1, **params).json()["error"]["code"] == "rate_limited"
    assert api.get(path, key, **params).status_code == 200

    for client in clients:
        client.close()
    until_waiting(api, 0)


@pytest.mark.parametrize(("limit", "more"), [(2, True), (3, False)])
def test_a_few_changes_open_no_run_on_the_event_loop(sqlite_api, monkeypatch, limit, more):
    """To note a run may wait for a lock."""
    key, threads, note = board(sqlite_api), [], OpenRuns.note
    [(path, params), *_] = idle_requests(sqlite_api, key)

    def watched_note(runs, horizons):
        threads.append(threading.current_thread().name)
        note(runs, horizons)

    monkeypatch.setattr(OpenRuns, "note", watched_note)
    sqlite_api.source.execute("INSERT INTO tasks VALUES (2, 'red'), (3, 'red'), (4, 'red')")
    page = sqlite_api.read(path, key, **params, limit=limit)
    assert (len(page["data"]), page["has_more"]) == (limit, more)
    assert [name.startswith("gapless pages") for name in threads] == [True] * more


def test_a_long_poll_of_sync_or_a_shape_that_times_out_is_not_counted(api, monkeypatch):
    monkeypatch.setattr(shape, "LIVE_SECONDS", 0.5)
    api.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)")
    key = api.serve("[tables.birds.watermark]").key(raw=True, rate_limit=5)
    client = SyncClient(api, key, birds={})
    client.sync()
    first = api.get("/_gapless/shape", key, table="birds", offset="-1")
    place = {name: first.headers[f"electric-{name}"] for name in ("offset", "handle")}

    free = [client.post(wait=0.5), api.get("/_gapless/shape", key, table="birds", live="true", **place)]
    counted = [client.post(wait=0.001)]
    api.source.execute("INSERT INTO birds VALUES (1)")
    counted.append(client.post(wait=30))

    assert [response.headers["X-RateLimit-Remaining"] for response in free + counted] == ["3", "3", "2", "1"]


def test_a_member_that_has_left_is_told_no_later_time_as_if_it_were_fresh(sqlite_api, impatient, monkeypatch):
    monkeypatch.setattr(long_poll.LongPolls, "_tell", lambda *_: None)  # as when another worker makes the pass
    api, key = sqlite_api, post_office(sqlite_api)
    [table] = api.read("/v1/changes", key, since=api.ago(days=1))
    api.read("/v1/changes", key, since=table["last_sync_at"], wait=0.3)  # the news of the start
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(api.get, "/v1/changes", key, since=table["last_sync_at"], wait=50)
        until_waiting(api, 1)
        with api.site.store.write(api.config.tables["mail"].ledger, wait=30):
            api.source.execute("BEGIN", leave(1), "UPDATE mail SET body = 'later' WHERE id = 10", "COMMIT")
            assert "Gapless-Stale-Since" in waiting.result(30).headers


def test_the_patrol_leaves_a_closed_service_alone(make_api):
    api = make_api("postgres")
    path, params = idle_requests(api, key := board(api))[0]
    api.read(path, key, wait=0.1, **params)
    patroller = api.pipeline.long_polls._patroller
    api.app._keeper._close_service()  # as new settings do

    def has_ended():
        assert patroller.done()

    eventually(has_ended)
    assert patroller.exception() is None
