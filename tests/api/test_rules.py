"""`visible_to`: rows that several may read, each on a condition."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gapless.access.keys import api_keys
from gapless.commands.erase import erase_from
from gapless.config import checks
from gapless.status.collecting import collect
from gapless.store.model import ApiKey
from support.open_mail import RULES, open_mail, settings
from support.post_office import EXACT_FEEDS, GRANTS, SyncFollower, following, join, leave, listed
from support.site import eventually

STALE = "Gapless-Stale-Since"


def patch(api, key, id_, path="/mail", **values):
    return api.http.patch(f"{path}/{id_}", json=values or {"body": "x"}, headers={"X-API-Key": key}).status_code


def test_a_row_arrives_once_and_goes_when_the_last_rule_lets_go(api):
    key = open_mail(api)
    after = following(api, key)
    assert listed(api, key) == [10, 11, 21, 30] and api.read("/v1/post/mail", key)["total"] == 4

    assert after("UPDATE mail SET body = 'new' WHERE id = 11") == [11]
    assert after("UPDATE mail SET recipient = 5 WHERE id IN (10, 30)") == []
    assert after(join(2)) == [20]  # she had 21 already
    assert after(leave(1), leave(2)) == [-20]
    assert after("UPDATE mail SET recipient = NULL WHERE id IN (10, 11)") == [-10]
    assert after(join(1)) == [10]
    assert after("UPDATE mail SET secret = NULL WHERE id = 10", "DELETE FROM mail WHERE id = 11") == [-11, -10]


def test_a_public_row_that_turns_private_stays_with_its_owners_alone(api):
    key, stranger = open_mail(api), api.key(**GRANTS)
    api.source.execute(join(3))
    after, client = following(api, key), SyncFollower(api, stranger)
    assert client.sync() == [30]
    assert after("UPDATE boxes SET is_public = 0", "UPDATE mail SET body = 'NEVER' WHERE id = 30") == [30]
    assert client.sync() == [-30] and api.get("/mail/30", stranger).status_code == 404
    assert "NEVER" not in api.get("/mail", stranger, updated_after=0).text


def test_the_shape_and_discovery_know_the_callers_rules(sqlite_api):
    api, key = sqlite_api, open_mail(sqlite_api)
    messages = api.read("/_gapless/shape", key, table="mail", offset=-1)
    assert sorted(int(message["value"]["id"]) for message in messages if "value" in message) == [10, 11, 21, 30]
    labels = [api.read("/_gapless/feeds", one)["tables"][0]["owner"] for one in (key, api.key(**GRANTS))]
    assert labels == ["user_id=5", "everyone"]
    assert list(api.read("/openapi.json", api.key(**GRANTS))["paths"]["/mail/{id}"]) == ["get"]


def test_names_keep_owners_apart_and_two_may_have_members(sqlite_api):
    api = sqlite_api
    api.source.execute(
        "CREATE TABLE deputies (boss integer, deputy integer, PRIMARY KEY (boss, deputy))",
        "INSERT INTO deputies VALUES (1, 9)",
    )
    deputies = '[[members]]\ntable = "deputies"\nowner_column = "boss"\nowner = "user_id"\nmember_column = "deputy"'
    open_mail(api, more=deputies + '\n[tables.plain]\nfrom = "mail"\nowner_column = "box"\nwatermark = {}')
    seen = {owner: listed(api, api.key(owners={owner: "1"}, **GRANTS)) for owner in ("box", "user_id", "other")}
    assert seen == {"box": [10, 11, 30], "user_id": [20, 30], "other": [30]}

    both = api.key(owners={"deputy": "9", "user_id": "5"}, **GRANTS)
    answer = api.http.post("/_gapless/sync", json={"tables": {"mail": {}, "plain": {}}}, headers={"X-API-Key": both})
    ids = {name: sorted(row["id"] for row in table["rows"]) for name, table in answer.json()["changes"].items()}
    assert ids == {"mail": [10, 11, 20, 21, 30], "plain": [10, 11, 12]}


def test_a_caller_that_no_rule_could_match_is_refused(sqlite_api):
    api = sqlite_api
    open_mail(api, rules=RULES.replace("{ everyone", "# "))
    assert api.get("/mail", api.key(owners={"other": "5"}, **GRANTS)).status_code == 403
    assert api.get("/mail", api.key(**GRANTS)).status_code == 403
    api.serve(settings())
    assert api.get("/mail", api.key(owners={"user_id": "5"}, scopes=["other:read"])).status_code == 403


def test_a_guest_who_may_read_all_feeds_does_not_get_the_shape_that_has_no_rules(sqlite_api):
    api, staff = sqlite_api, '[tables.staff]\nfrom = "mail"\nwatermark = {}'
    open_mail(api, rules='[{ everyone = true, when = "box = 3" }]', more=staff)
    guest = api.key(scopes=["*:read"])
    assert listed(api, guest) == [30] and api.get("/staff", guest).status_code == 403
    assert api.get("/staff", api.key(scopes=["staff:read"])).status_code == 200


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "mariadb"])
def test_only_an_owner_may_patch_though_everyone_may_read(make_api, engine):
    api = make_api(engine)
    key, sender = open_mail(api), api.key(owners={"user_id": "6"}, **GRANTS)
    assert [patch(api, key, id_) for id_ in (10, 21, 30, 12, 20)] == [200, 200, 403, 404, 404]
    assert patch(api, api.key(**GRANTS), 30) == 403
    assert api.source.query("SELECT id FROM mail WHERE body = 'x' ORDER BY id") == [(10,), (21,)]
    assert patch(api, sender, 30) == 200


def test_a_patch_points_only_at_a_row_that_the_caller_sees_and_that_shares_an_owner(sqlite_api):
    api = sqlite_api
    key = open_mail(api)
    api.source.execute(
        "ALTER TABLE mail ADD reply_to integer REFERENCES mail (id)",
        "INSERT INTO mail (id, box, sender) VALUES (31, 3, 8)",
    )
    api.serve(settings().replace('"body"]', '"body", "reply_to"]'))
    outcomes = {target: patch(api, key, 10, reply_to=target) for target in (11, 30, 12, 20, 31, 99)}
    assert outcomes == {11: 200, 30: 200, 12: 400, 20: 400, 31: 400, 99: 400}


def test_a_long_poll_sleeps_through_other_readers_and_wakes_for_a_public_row(sqlite_api):
    api, key = sqlite_api, open_mail(sqlite_api)
    since = api.read("/v1/me/mail/items", key)["next_since"]
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(api.read, "/v1/me/mail/changes", key, since=since, wait=50)
        api.source.execute("UPDATE mail SET recipient = 8 WHERE id = 10")
        assert listed(api, api.key(owners={"user_id": "8"}, **GRANTS)) == [10, 30] and not held.done()
        api.source.execute("UPDATE boxes SET is_public = 1 WHERE id = 5")
        assert [row["id"] for row in held.result(30)["data"]["updated"]] == [50]


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        (RULES.replace("{ everyone", "# "), [10, 11, 21]),
        (RULES.replace('"secret = 0"', '"secret = 1"'), [11, 12, 21, 30]),
        ('[{ owner_column = "sender", owner = "user_id" }]', [11]),
    ],
)
def test_other_rules_make_every_client_start_again(sqlite_api, rules, left):
    api, key = sqlite_api, open_mail(sqlite_api)
    watermark, position, sync = clients = [style(api, key) for style in EXACT_FEEDS]
    for client in clients:
        client.sync()
    api.serve(settings(rules))
    assert listed(api, key) == left
    assert "sync_window_expired" in api.get("/mail", key, **watermark.checkpoint).text
    assert "sync_window_expired" in api.get("/mail", key, updated_after=watermark.checkpoint["updated_after"]).text
    assert "sync_window_expired" in api.get("/v1/me/mail/changes", key, since=position.checkpoint).text
    body = {"tables": {"mail": {"checkpoint": sync.checkpoint}}}
    assert api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": key}).json()["reset"] == ["mail"]


def test_to_reorder_rules_or_to_write_an_owner_as_one_expires_nothing(sqlite_api):
    api, one, other = sqlite_api, '{ owner_column = "box" }', '{ everyone = true, when = "box = 3" }'
    client = SyncFollower(api, open_mail(api, rules=f"[{one}, {other}]"))
    assert sorted(client.sync()) == [10, 11, 12, 30]
    api.serve(settings(f"[{other}, {one}]"))
    assert client.sync() == []

    api.serve(settings(f"[{one}]").replace(f"visible_to = [{one}]", 'owner_column = "box"'))
    client = SyncFollower(api, client.key)
    assert sorted(client.sync()) == [10, 11, 12]
    api.serve(settings(f"[{one}]"))
    assert client.sync() == []


def test_erasing_an_owner_takes_its_content_from_under_every_reader(sqlite_api):
    api, key = sqlite_api, open_mail(sqlite_api, more='tombstones = "row"')
    for statement in ("UPDATE mail SET body = 'JANE' WHERE sender = 6", "DELETE FROM mail WHERE sender = 6"):
        api.source.execute(statement)
        assert "JANE" in api.get("/mail", key, updated_after=0).text
    result = erase_from(api.config, None, None, "user_id=6", guest=False)
    assert "cannot tell whose" in result.warnings[0]
    with api.site.store.write("mail", wait=30) as writer:
        assert not any(b"JANE" in version.body for version in writer.fetch(writer.stamps(0, 2**62, 1000)))


def failing_on_zero(column):
    return f"abs({column} - {2**63 - 1} - 1)"


def test_a_bad_row_is_stale_for_those_whom_its_rules_let_in(api):
    key = open_mail(api, more=f'fields.size = {{ sql = "{failing_on_zero("recipient")}" }}')
    sender, stranger = api.key(owners={"user_id": "8"}, **GRANTS), api.key(**GRANTS)
    api.source.execute("UPDATE mail SET sender = 8, recipient = 0 WHERE id = 12")  # which is secret
    assert [STALE in api.get("/mail", one).headers for one in (sender, key, stranger)] == [True, False, False]
    [table] = (table for table in collect(api.site).tables if table.name == "mail")
    assert table.bad_rows[0].owners == ["user_id=0", "user_id=6", "user_id=7", "user_id=8"]


def test_a_row_whose_condition_fails_is_given_to_nobody_new(api):
    key = open_mail(api, rules=RULES.replace('"secret = 0"', f'"{failing_on_zero("sender")} > 0"'))
    api.source.execute("UPDATE mail SET box = 1, sender = 0 WHERE id = 20", "UPDATE mail SET box = 1 WHERE id = 50")
    answer = api.get("/mail", key)
    assert [row["id"] for row in answer.json()["data"]] == [10, 11, 12, 21, 30, 50] and STALE in answer.headers


def test_a_condition_that_fails_lets_nobody_in_until_it_is_mended(api):
    member = open_mail(api, rules=RULES.replace('"secret = 0"', f'"{failing_on_zero("recipient")} > 0"'))
    keys = [api.key(**GRANTS), member, api.key(owners={"user_id": "6"}, **GRANTS), api.key(raw=True)]
    client = SyncFollower(api, keys[0])
    assert client.sync() == [30]

    api.source.execute("UPDATE mail SET recipient = 0, secret = 1, body = 'new' WHERE id IN (10, 30)")
    answers = [api.get("/mail/30", key) for key in keys]
    assert [answer.json().get("body") for answer in answers] == [None, None, "f", "f"]  # its sender needs no condition
    assert all(STALE in answer.headers for answer in answers) and client.sync() == [-30]

    api.source.execute("UPDATE mail SET recipient = 1, secret = 0 WHERE id IN (10, 30)")
    assert [api.read("/mail/30", key)["body"] for key in keys] == ["new"] * 4 and client.sync() == [30]


def test_a_field_is_withheld_until_it_obeys_its_childrens_new_rules(sqlite_api):
    api = sqlite_api
    api.source.execute(
        "CREATE TABLE topics (id integer PRIMARY KEY, team integer)",
        "CREATE TABLE notes (id integer PRIMARY KEY, topic integer REFERENCES topics, team integer, shy integer)",
        "INSERT INTO topics VALUES (1, 7); INSERT INTO notes VALUES (1, 1, 7, 0), (2, 1, 7, 1)",
    )
    both = """
        [tables.topics]
        owner_column = "team"
        fields.notes = { children = "notes.topic", value = "id" }
        watermark = {}
        [tables.notes]
        visible_to = [{ owner_column = "team" %s }]
    """
    key = api.serve(both % "").key(scopes=["topics:read"], owners={"team": "7"})
    assert api.read("/topics/1", key)["notes"] == [1, 2]

    api.source.execute("ALTER TABLE topics RENAME TO away")  # so that it cannot be read again
    assert api.serve(both % ', when = "shy = 0"').get("/topics/1", key).status_code == 503
    api.source.execute("ALTER TABLE away RENAME TO topics")
    assert eventually(lambda: api.read("/topics/1", key))["notes"] == [1]


def test_a_bad_row_is_still_taken_from_those_whom_its_rules_let_go(api):
    member = open_mail(api, more=f'fields.size = {{ sql = "{failing_on_zero("recipient")}" }}')
    api.source.execute(join(3))
    keys = [api.key(**GRANTS), member, api.key(owners={"user_id": "6"}, **GRANTS), api.key(raw=True)]
    clients = [SyncFollower(api, key) for key in keys]
    assert all(30 in client.sync() for client in clients)

    def bodies_after(statement):
        api.source.execute(statement)
        return [api.get("/mail/30", key).json().get("body") for key in keys]

    assert bodies_after("UPDATE mail SET recipient = 0, body = 'new' WHERE id = 30") == ["f"] * 4
    assert bodies_after("UPDATE boxes SET is_public = 0") == [None, "f", "f", "f"]
    assert bodies_after("UPDATE mail SET secret = 1 WHERE id = 30") == [None, None, "f", "f"]
    assert [-30 in client.sync() for client in clients] == [True, True, False, False]
    assert [api.read("/v1/post/mail", key)["total"] for key in keys] == [0, 3, 6, 7]
    assert bodies_after("UPDATE mail SET recipient = 5 WHERE id = 30") == [None, "new", "new", "new"]


def test_a_patch_takes_no_owner_for_another_while_reordered_rules_are_not_read_in(sqlite_api):
    api, box, sender = sqlite_api, '{ owner_column = "box" }', '{ owner_column = "sender", owner = "user_id" }'
    open_mail(api, rules=f"[{box}, {sender}, {{ everyone = true }}]")
    key = api.key(owners={"user_id": "3"}, **GRANTS)
    assert patch(api, key, 30) == 403  # it is in box 3
    api.source.execute(*(f"INSERT INTO mail (id, recipient) VALUES ({n}, 0)" for n in range(100, 201)))
    stopping = f'fields.size = {{ sql = "{failing_on_zero("recipient")}" }}'
    api.serve(settings(f"[{sender}, {box}, {{ everyone = true }}]", more=stopping))
    assert patch(api, key, 30) == 403


def test_an_owner_that_no_rule_names_is_warned_of_though_it_reads_the_public_rows(sqlite_api):
    jwt = f'[auth.jwt]\naudience = "a"\nsecret = "{"s" * 32}"\nowners = {{ userid = "sub" }}'
    open_mail(sqlite_api, more=jwt)
    config = sqlite_api.config

    def warned(owner):
        return " ".join(api_keys.warnings(ApiKey(id="", name="k", owners={owner: "5"}, **GRANTS), config, 0))

    assert "Did you mean 'user_id'" in warned("userid") and not warned("user_id")
    assert "Did you mean 'user_id'" in " ".join(checks.warnings(config))
