import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import apsw
import jwt
import pytest

import gapless
from gapless import ConfigError
from gapless.access.rules import chains, grants
from gapless.sequencer import ledger_writer
from gapless.status.collecting import collect
from support.post_office import (
    ALL_STYLES,
    EXACT_FEEDS,
    GRANTS,
    MAIL,
    MEMBERS,
    PlainWatermarkFollower,
    SyncFollower,
    WatermarkFollower,
    join,
    leave,
    post_office,
)
from support.site import eventually

STALE = "Gapless-Stale-Since"


def followers(api, key, styles=EXACT_FEEDS):
    clients = [style(api, key) for style in styles]
    for client in clients:
        client.sync()
    return clients


def all_hear(clients, *ids):
    """Deleted ids are negated."""
    assert [sorted(client.sync()) for client in clients] == [sorted(ids)] * len(clients)


def listed(api, key, **params):
    return [row["id"] for row in api.read("/mail", key, **params)["data"]]


def test_joining_brings_the_live_rows_and_leaving_takes_them_with_no_content(api):
    key = post_office(api)
    clients = followers(api, key)
    api.travel(seconds=100)
    joined = api.now() // 10**6
    api.source.execute("BEGIN", "DELETE FROM mail WHERE id = 22", join(2), "COMMIT")
    all_hear(clients, 20, 21)
    assert api.read("/mail/20", key)["updated_at"] >= joined > api.read("/mail/10", key)["updated_at"]

    made_after = "INSERT INTO mail (id, box) VALUES (23, 2)"
    api.source.execute("BEGIN", leave(2), made_after, "UPDATE mail SET body = 'later' WHERE id = 20", "COMMIT")
    all_hear(clients, -20, -21)
    tombstones = api.read("/mail", key, updated_after=0, folder="nowhere")["data"]
    assert [sorted(row) for row in tombstones] == [["deleted", "id", "updated_at"]] * 2
    assert [api.get(f"/mail/{id_}", key).status_code for id_ in (10, 20, 23)] == [200, 404, 404]
    all_hear(clients)


def test_a_row_that_moves_between_two_of_the_callers_owners_is_one_change(api):
    member = post_office(api)
    api.source.execute(join(2))
    clients = followers(api, member) + followers(api, api.key(owners={"box": ["1", "2"]}, **GRANTS))
    api.source.execute("UPDATE mail SET box = 1 WHERE id = 20")
    all_hear(clients, 20)
    api.source.execute("UPDATE mail SET box = 2 WHERE id = 20")
    listed(api, member)
    api.source.execute("DELETE FROM mail WHERE id = 20", "UPDATE mail SET box = 3 WHERE id = 21")
    all_hear(clients, -20, -21)


def test_leaving_and_joining_again_between_two_runs_tells_nothing_of_the_time_away(api):
    key = post_office(api)
    api.source.execute(join(2))
    clients = followers(api, key)
    for statement in (
        leave(2),
        "INSERT INTO mail (id, box) VALUES (23, 2), (24, 2)",
        "DELETE FROM mail WHERE id IN (21, 23)",
        join(2),
    ):
        api.source.execute(statement)
        listed(api, key)
    all_hear(clients, 20, -21, 22, 24)


@pytest.mark.parametrize("style", ALL_STYLES)
def test_after_leaving_in_the_middle_of_a_run_no_page_shows_that_owner_and_the_client_ends_exact(sqlite_api, style):
    key = post_office(sqlite_api)
    sqlite_api.source.execute(join(2))
    client = style(sqlite_api, key)
    assert client.step() and sorted(client.rows) == [10, 20]
    sqlite_api.source.execute(leave(2))
    client.sync()
    assert style is not SyncFollower or client.rows == {10: "a"}  # its runs end at one instant
    client.sync()
    assert client.rows == {10: "a"} and not {"c", "d"} & {body for _, body in client.heard}


def test_a_classic_list_goes_on_after_a_row_of_an_owner_that_was_left(sqlite_api):
    key = post_office(sqlite_api)
    sqlite_api.source.execute(join(2), join(3))
    assert listed(sqlite_api, key, limit=2) == [10, 20]
    sqlite_api.source.execute(leave(2), "INSERT INTO mail (id, box) VALUES (23, 2)")
    assert listed(sqlite_api, key, starting_after=20) == [30]
    assert sqlite_api.get("/mail", key, starting_after=23).status_code == 404


def test_memberships_add_up_and_one_lasts_while_any_row_says_so(api):
    api.source.execute(
        "CREATE TABLE boxes (id integer PRIMARY KEY, keeper integer)", "CREATE TABLE guests (b int, u int)"
    )
    more = """
        [[members]]
        table = "boxes"
        owner_column = "id"
        owner = "box"
        member_column = "keeper"
        member = "user_id"
        [[members]]
        table = "guests"
        owner_column = "b"
        owner = "box"
        member_column = "u"
        member = "user_id"
    """
    clients = followers(api, post_office(api, more + MEMBERS + MAIL))
    for statement, news in [
        ("INSERT INTO guests VALUES (3, 5), (3, 5), (NULL, 5), (2, NULL)", [30]),
        (join(3), []),
        (join(3), []),
        ("INSERT INTO boxes VALUES (3, 5)", []),
        ("DELETE FROM guests", []),
        ("DELETE FROM shares WHERE id = 3", []),
        ("UPDATE boxes SET keeper = 6", []),
        ("UPDATE shares SET box = 2 WHERE id = 4", [-30, 20, 21, 22]),
    ]:
        api.source.execute(statement)
        all_hear(clients, *news)


def test_a_member_may_be_found_through_a_foreign_key(api):
    api.source.execute("CREATE TABLE users (id integer PRIMARY KEY, login text)", "INSERT INTO users VALUES (5, 'ann')")
    settings = MEMBERS.replace('"user_id"', '"user_id.login"') + '[references]\n"shares.user_id" = "users.id"'
    post_office(api, settings + MAIL)
    clients = followers(api, api.key(owners={"login": "ann"}, **GRANTS))
    api.source.execute("UPDATE users SET login = 'bea'", "INSERT INTO users VALUES (6, 'ann')")
    all_hear(clients, -10, 20, 21, 22)


def test_a_key_may_have_owners_of_its_own_and_be_several_members(sqlite_api):
    post_office(sqlite_api)
    clients = followers(sqlite_api, sqlite_api.key(owners={"box": "3", "user_id": ["5", "6"]}, **GRANTS))
    assert sorted(clients[0].rows) == [10, 20, 21, 22, 30]
    sqlite_api.source.execute(join(3), join(2))
    all_hear(clients)
    sqlite_api.source.execute(leave(3), leave(2, user=6), leave(1))
    all_hear(clients, -10)


def test_a_member_patches_only_the_rows_of_its_present_owners(api):
    key = post_office(api)

    def patch():
        return api.http.patch("/mail/20", json={"body": "new"}, headers={"X-API-Key": key}).status_code

    assert patch() == 404
    api.source.execute(join(2))
    assert patch() == 200
    api.source.execute(leave(2))
    assert patch() == 404


def test_a_long_poll_hears_of_a_joining_and_of_an_owner_that_was_joined_while_it_waited(api):
    key = post_office(api)
    [client] = followers(api, key, [WatermarkFollower])

    def wait_while(*statements):
        with ThreadPoolExecutor(1) as thread:
            began, waiting = time.monotonic(), thread.submit(listed, api, key, **client.checkpoint, wait=50)
            eventually(lambda: _equal(api.sequencer.scheduler.listeners, 1))
            for statement in statements:
                assert not waiting.done()
                api.source.execute(statement)
                listed(api, key)
            news = waiting.result()
        assert time.monotonic() - began < 40
        client.sync()
        return news

    assert wait_while(join(3, user=6), "UPDATE mail SET body = '' WHERE box = 3", join(3)) == [30]
    assert wait_while(join(4), "INSERT INTO mail (id, box) VALUES (40, 4)") == [40]
    assert wait_while(leave(4)) == [40]


def test_a_joining_is_not_lost_while_the_table_is_in_a_long_pass(api, impatient):
    key = post_office(api)
    clients = followers(api, key, [WatermarkFollower, PlainWatermarkFollower])
    api.source.execute(join(3))
    for client in clients:
        client.sync()
    with api.site.store.write("mail", wait=30):
        api.source.execute(join(2), leave(3))
        api.travel(seconds=5)
        assert api.get("/mail/30", key).status_code == 404
        assert [client.sync() for client in clients[:1]] == [[]]
        clients[1].sync()
    api.travel(seconds=5)
    for client in clients:
        client.sync()
        assert sorted(client.rows) == [10, 20, 21, 22]


@pytest.mark.parametrize(
    ("damage", "repair"),
    [
        ("ALTER TABLE shares RENAME TO away", "ALTER TABLE away RENAME TO shares"),
        ("ALTER TABLE shares RENAME revoked TO ended", "ALTER TABLE shares RENAME ended TO revoked"),
    ],
)
def test_while_memberships_cannot_be_read_members_see_nothing_new_and_then_nothing(api, damage, repair):
    key = post_office(
        api, MEMBERS.replace('"revoked = 1"', """'"revoked" = 1'""") + MAIL
    )  # SQLite can take it for text
    owner = api.key(owners={"box": "1"}, **GRANTS)
    [client] = followers(api, key, [WatermarkFollower])
    api.source.execute("BEGIN", leave(1), damage, "INSERT INTO mail (id, box) VALUES (11, 1)", "COMMIT")

    eventually(lambda: _equal(listed(api, owner), [10, 11]))
    page = api.get("/mail", key, **client.checkpoint)
    assert page.json()["data"] == [] and "Gapless-Stale-Since" in page.headers
    assert api.get("/mail/11", key).status_code == api.get("/mail", key).status_code == 503
    assert api.http.patch("/mail/10", json={"body": "late"}, headers={"X-API-Key": key}).status_code == 503
    assert api.http.post("/_gapless/sync", json={"tables": {"mail": {}}}, headers={"X-API-Key": key}).status_code == 503
    assert "shares" in " ".join(collect(api.site).problems)

    api.travel(seconds=61)
    for path, params in [("/mail/10", {}), ("/mail", client.checkpoint), ("/v1/post/mail", {})]:
        assert api.get(path, key, **params).status_code == 503
    assert "Gapless-Stale-Since" not in api.get("/mail", owner).headers

    api.source.execute(repair)
    eventually(lambda: _equal(api.get("/mail", key).status_code, 200))
    assert client.sync() == [-10]


def _equal(found, expected):
    assert found == expected


def test_until_the_membership_table_exists_members_get_nothing(sqlite_api):
    key = post_office(sqlite_api, MEMBERS.replace("shares", "later") + MAIL)
    assert sqlite_api.get("/mail", key).status_code == 503
    sqlite_api.source.execute("ALTER TABLE shares RENAME TO later")
    eventually(lambda: _equal(sqlite_api.get("/mail/10", key).status_code, 200))


def test_members_can_be_added_narrowed_and_removed_over_restarts(api):
    key = post_office(api, MAIL)
    [owner] = followers(api, api.key(owners={"box": "1"}, **GRANTS), [WatermarkFollower])
    assert api.get("/mail", key).status_code == 403
    api.serve(MEMBERS + MAIL)
    clients = followers(api, key)
    assert clients[0].rows == {10: "a"} and owner.sync() == []
    api.serve(MEMBERS.replace("revoked = 1", "revoked = 1 OR box = 1") + MAIL)
    all_hear(clients, -10)
    api.serve(MAIL)
    assert api.get("/mail", key).status_code == 403


def test_a_table_that_gets_members_again_tells_nobody_of_rows_made_after_leaving(api):
    key = post_office(api)
    api.source.execute(join(2))
    [before] = followers(api, key, [WatermarkFollower])
    api.serve(MAIL)
    api.source.execute(leave(2), "INSERT INTO mail (id, box) VALUES (23, 2)")
    listed(api, api.key(owners={"box": "2"}, **GRANTS))
    api.serve(MEMBERS + MAIL)

    assert listed(api, key, updated_after=0) == [10]
    assert api.get("/mail", key, starting_after=23).status_code == 404
    assert api.get("/mail", key, **before.checkpoint).json()["error"]["code"] == "sync_window_expired"
    clients = followers(api, key)
    api.source.execute(leave(1))
    all_hear(clients, -10)


def test_a_deletion_that_leaving_kept_out_of_a_run_comes_for_as_long_as_the_checkpoint_is_good(sqlite_api):
    api = sqlite_api
    key = post_office(api, MEMBERS + MAIL.replace("filters", 'retention = "10d"\nfilters'))
    api.source.execute(join(2))
    [client] = followers(api, key, [WatermarkFollower])
    api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1), (12, 1)")
    listed(api, key)
    api.source.execute("DELETE FROM mail WHERE id = 20")
    listed(api, key)
    api.travel(days=6)
    assert client.step()
    api.source.execute(leave(2))
    client.sync()
    api.travel(days=6)
    listed(api, key)
    api.prune("mail")
    assert client.sync() == [-20, -21, -22]


def test_memberships_may_come_from_a_polled_view(api):
    api.source.execute(
        "CREATE TABLE staff (u integer)", "CREATE VIEW shared AS SELECT 2 AS box, u AS user_id FROM staff"
    )
    settings = '[[members]]\ntable = "shared"\nowner_column = "box"\nmember_column = "user_id"\npoll = "10s"\n'
    clients = followers(api, key := post_office(api, settings + MAIL))
    api.source.execute("INSERT INTO staff VALUES (5)")
    api.travel(seconds=11)
    eventually(lambda: _equal(listed(api, key), [20, 21, 22]))
    all_hear(clients, 20, 21, 22)


def test_memberships_that_ended_before_the_retention_are_forgotten_at_the_members_next_change(sqlite_api):
    api = sqlite_api
    key = post_office(api)
    clients = followers(api, key)
    for days, statement, news in [
        (0, join(2), [20, 21, 22]),
        (0, leave(2), [-20, -21, -22]),
        (30, leave(1), [-10]),
        (30, join(3), [30]),
    ]:
        api.travel(days=days)
        api.source.execute(statement)
        all_hear(clients, *news)
    assert listed(api, key, updated_after=0) == [10, 30]


def test_a_member_of_many_owners_hears_in_the_tables_style_of_its_own_changes_alone(api):
    key = post_office(api)
    api.source.execute(*map(join, range(4, 30)))
    since = api.ago(days=1)
    for statement, is_news in [
        ("SELECT 1", True),
        ("UPDATE mail SET body = '' WHERE box = 2", False),
        ("INSERT INTO mail (id, box) VALUES (40, 17)", True),
        (join(17, user=6), False),
        (join(2), True),
        ("UPDATE mail SET body = 'x' WHERE box = 2", True),
        (leave(2), True),
        ("UPDATE mail SET body = 'y' WHERE box = 2", False),
    ]:
        api.source.execute(statement)
        changed = api.read("/v1/changes", key, since=since)
        assert bool(changed) == is_news, statement
        since = changed[0]["last_sync_at"] + "Z" if changed else since


def test_a_member_can_point_a_row_only_at_rows_of_its_present_owners(sqlite_api):
    api = sqlite_api
    api.source.execute("CREATE TABLE notes (id integer PRIMARY KEY, user_id integer, about integer REFERENCES mail)")
    api.source.execute("INSERT INTO notes VALUES (1, 5, NULL)")
    notes = '[tables.notes]\nowner_column = "user_id"\n[tables.notes.watermark]\nwritable = ["about"]'
    post_office(api, MEMBERS + MAIL + notes)
    key = api.key(owners={"user_id": "5"}, scopes=["notes:write"])

    def point_at(id_):
        return api.http.patch("/notes/1", json={"about": id_}, headers={"X-API-Key": key}).status_code

    assert (point_at(10), point_at(20)) == (200, 400)
    api.source.execute(join(2))
    assert point_at(20) == 200
    api.source.execute(leave(2))
    assert point_at(21) == 400


def test_a_members_mirror_follows_its_joining_and_leaving(sqlite_api, tmp_path):
    api, copy = sqlite_api, tmp_path / "copy.db"
    key = post_office(api)
    for statement, ids in [("SELECT 1", [10]), (join(2), [10, 20, 21, 22]), (leave(1), [20, 21, 22])]:
        api.source.execute(statement)
        gapless.mirror(api.url, copy, api_key=key)
        with closing(apsw.Connection(str(copy))) as db:
            assert [id_ for (id_,) in db.execute("SELECT id FROM mail ORDER BY id")] == ids


def test_memberships_that_take_long_to_record_arrive_whole_and_hold_up_no_other_caller(api, impatient, monkeypatch):
    key = post_office(api)
    clients, owner = followers(api, key), api.key(owners={"box": "1"}, **GRANTS)
    monkeypatch.setattr(ledger_writer, "_BATCH", 1)
    with api.site.store.write(api.config.tables["mail"].ledger, wait=30):  # as another worker would
        api.source.execute("BEGIN", join(2), leave(1), *(join(1, user=user) for user in range(10, 30)), "COMMIT")
        api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1)")
        eventually(lambda: _equal(STALE in api.get("/mail/11", owner).headers, False))
        page = api.get("/mail", key, updated_after=0)
        assert STALE in page.headers and [row["id"] for row in page.json()["data"]] == [10]

    api.source.execute(join(3))
    eventually(lambda: _equal(api.get("/mail/30", key).status_code, 200))
    all_hear(clients, -10, 20, 21, 22, 30)
    assert listed(api, api.key(owners={"user_id": "29"}, **GRANTS)) == [10, 11]


def test_memberships_that_were_recorded_under_other_settings_give_nobody_access(sqlite_api):
    api, key = sqlite_api, post_office(sqlite_api)
    api.source.execute("CREATE TABLE guests (box integer, user_id integer)", "INSERT INTO guests VALUES (3, 5)")
    api.serve('[[members]]\ntable = "guests"\nowner_column = "box"\nmember_column = "user_id"\n' + MEMBERS + MAIL)
    assert listed(api, key) == [10, 30]
    api.serve(MEMBERS + MAIL)
    assert listed(api, key) == [10]


def test_a_member_of_too_many_owners_is_refused_until_it_has_fewer(sqlite_api, monkeypatch):
    monkeypatch.setattr(grants, "MAX_OWNERS", 2)
    monkeypatch.setattr(chains, "MAX_OWNERS", 2)
    key = post_office(sqlite_api)
    sqlite_api.source.execute(join(2), join(3))
    refusal = sqlite_api.get("/mail", key)
    assert refusal.status_code == 403 and "owners" in refusal.json()["error"]["message"]
    sqlite_api.source.execute(leave(2))
    assert listed(sqlite_api, key) == [10, 30]


def test_members_who_ask_at_once_each_get_their_own_rows_or_refusal(api, monkeypatch):
    monkeypatch.setattr(chains, "MAX_OWNERS", 2)
    keys = [post_office(api), *(api.key(f"user {n}", owners={"user_id": str(n)}, **GRANTS) for n in (6, 7))]
    api.source.execute(join(1, user=7), join(2, user=7), join(3, user=7))
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda key: api.get("/mail", key), keys * 4))
    got = [[row["id"] for row in one.json()["data"]] if one.status_code == 200 else one.status_code for one in answers]
    assert got == [[10], [20, 21, 22], 403] * 4


def test_a_tokens_checkpoints_expire_when_its_list_of_owners_changes(sqlite_api):
    api, secret = sqlite_api, "a secret that is long enough for HS256"
    auth = f'[auth.jwt]\nsecret = "{secret}"\naudience = "a"\nowners = {{ box = "boxes" }}\nscopes = ["*:read"]\n'
    post_office(api, auth + MAIL)

    def token(*boxes):
        return jwt.encode({"sub": "u", "aud": "a", "exp": time.time() + 600, "boxes": boxes}, secret)

    watermark, position, _ = clients = followers(api, token(1, "3"))
    for client in clients:
        client.key = token("1", 3, 3)
    all_hear(clients)
    for boxes in [(1,), (1, 2, 3)]:
        for path, params in [("/mail", watermark.checkpoint), ("/v1/me/mail/changes", {"since": position.checkpoint})]:
            assert api.get(path, token(*boxes), **params).json()["error"]["code"] == "sync_window_expired"
    error = api.get("/mail", token(1), updated_after=watermark.checkpoint["updated_after"]).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_request", "checkpoint")
    assert api.get("/mail", token(*range(10_001))).status_code in (403, 431)


def test_a_members_checkpoints_expire_when_its_tokens_list_of_owners_becomes_empty(sqlite_api):
    api, secret = sqlite_api, "a secret that is long enough for HS256"
    owners = 'owners = { box = "boxes", user_id = "sub" }'
    post_office(api, f'[auth.jwt]\nsecret = "{secret}"\naudience = "a"\n{owners}\nscopes = ["*:read"]\n{MEMBERS}{MAIL}')
    before, after = (
        jwt.encode({"sub": "5", "aud": "a", "exp": time.time() + 600, "boxes": boxes}, secret) for boxes in ([3], [])
    )
    since = api.read("/v1/me/mail/changes", before, since=api.ago(days=1))["data"]["next_since"]

    assert api.get("/v1/me/mail/changes", after, since=since).json()["error"]["code"] == "sync_window_expired"
    assert api.get("/mail", after, updated_after=1).json()["error"]["param"] == "checkpoint"
    assert listed(api, after) == listed(api, api.key(owners={"user_id": "5"}, **GRANTS))


def test_a_uuid_is_the_same_owner_however_it_is_written(api):
    box, user = uuid4(), uuid4()
    kind, stored = ("uuid", str) if api.source.engine == "postgres" else ("text", lambda id_: id_.hex)
    api.source.execute(
        f"CREATE TABLE shares (box {kind}, user_id {kind}, revoked integer, PRIMARY KEY (box, user_id))",
        f"INSERT INTO shares VALUES ('{stored(box)}', '{stored(user)}', 0)",
        f"CREATE TABLE mail (id integer PRIMARY KEY, box {kind}, folder text, body text)",
        f"INSERT INTO mail (id, box) VALUES (1, '{stored(box)}'), (2, '{stored(uuid4())}')",
    )
    api.serve(MEMBERS + MAIL)
    for spell in (str, lambda id_: str(id_).upper(), lambda id_: id_.hex):
        for owners in ({"box": spell(box)}, {"user_id": spell(user)}):
            assert listed(api, api.key(owners=owners, **GRANTS)) == [1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[members]]", "[members]", r"Head each one \[\[members\]\]"),
        ("deleted_when", "delete_when", r"Unknown setting 'delete_when' in \[\[members\]\]"),
        ('member_column = "user_id"', 'member_column = "usr_id"', "no column 'usr_id'"),
        ('member_column = "user_id"', 'member_column = "id"', "could be any table's"),
        ('member_column = "user_id"', 'member_column = "box"', "both their owner and their member"),
        ('owner_column = "box"', 'owner_column = "revoked"', "no table has that owner"),
        ("revoked = 1", "ended = 1", "deleted_when"),
        ("revoked = 1", "revoked < unixepoch()", "reads the clock"),
        ("revoked = 1", "user_id IN (SELECT id FROM mail)", "reads another table"),
        ("[[members]]", MEMBERS + "[[members]]", "name the same columns"),
    ],
)
def test_members_that_do_not_fit_are_refused_at_start(sqlite_api, old, new, message):
    with pytest.raises(ConfigError, match=message):
        post_office(sqlite_api, MEMBERS.replace(old, new) + MAIL)
