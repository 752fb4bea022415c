"""`inherit`: users are in teams, teams are within teams, and teams have mailboxes."""

import random
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest

from gapless import ConfigError
from gapless.access.rules import chains
from gapless.commands.check import check
from gapless.config import read_config
from support.post_office import ALL_STYLES, GRANTS, MAIL, SyncFollower, following, listed
from support.site import eventually

STALE = "Gapless-Stale-Since"
SEATS = '[[members]]\ntable = "seats"\nowner_column = "team"\nmember_column = "user_id"\n'
NESTING = """[[members]]
table = "nesting"
owner_column = "parent"
owner = "team"
member_column = "team"
inherit = true
"""
SHARES = '[[members]]\ntable = "shares"\nowner_column = "box"\nmember_column = "team"\ninherit = true\n'
DAILY = 'poll = "1d"\n'


def company(api, settings=SEATS + NESTING + SHARES + MAIL, team="integer"):
    """User 5 is in team 1, which has box 1. Team 2 has box 2. Box N has mail N0. Returns her key."""
    api.source.execute(
        f"CREATE TABLE seats (team {team}, user_id integer, PRIMARY KEY (team, user_id))",
        f"CREATE TABLE nesting (parent {team}, team {team}, PRIMARY KEY (parent, team))",
        f"CREATE TABLE shares (box integer, team {team}, PRIMARY KEY (box, team))",
        "CREATE TABLE mail (id integer PRIMARY KEY, box integer, folder text DEFAULT 'in', body text)",
        "INSERT INTO seats VALUES (1, 5)",
        "INSERT INTO shares VALUES (1, 1), (2, 2)",
        "INSERT INTO mail (id, box, body) VALUES (10, 1, 'a'), (20, 2, 'b'), (30, 3, 'c'), (40, 4, 'd'), (50, 5, 'e')",
    )
    return api.serve(settings).key(owners={"user_id": "5"}, **GRANTS)


def test_a_membership_lasts_as_long_as_any_route(api):
    news_after = following(api, company(api), at_first=[10])
    assert news_after("INSERT INTO nesting VALUES (2, 1), (3, 2), (2, 3)", "INSERT INTO shares VALUES (3, 3)") == [
        20,
        30,
    ]
    assert news_after("INSERT INTO seats VALUES (3, 5)") == []
    assert news_after("DELETE FROM nesting WHERE team = 1") == []
    assert news_after("DELETE FROM seats WHERE team = 3", "INSERT INTO nesting VALUES (2, 1)") == []
    assert news_after("DELETE FROM nesting WHERE team = 1") == [-30, -20]  # teams 2 and 3 still have each other
    assert news_after("DELETE FROM shares WHERE box = 2", "INSERT INTO seats VALUES (2, 5)") == [30]
    assert news_after("DELETE FROM seats WHERE team = 2", "INSERT INTO shares VALUES (4, 2)") == [-30]


def test_a_key_may_name_an_owner_on_the_way_and_names_keep_equal_values_apart(sqlite_api):
    api = sqlite_api
    user = company(api)
    api.source.execute("INSERT INTO nesting VALUES (2, 5)", "INSERT INTO shares VALUES (5, 5)")
    assert listed(api, user) == [10]
    assert listed(api, api.key(owners={"team": "5"}, **GRANTS)) == [20, 50]
    assert listed(api, api.key(owners={"team": "2", "user_id": "5", "box": "4"}, **GRANTS)) == [10, 20, 40]


def test_links_meet_in_any_spelling_of_a_uuid(sqlite_api):
    api, team = sqlite_api, "0a1b2c3d-0000-4000-8000-00000000abcd"
    key = company(api, team="text")
    api.source.execute(f"INSERT INTO seats VALUES ('{team}', 5)", f"INSERT INTO shares VALUES (3, '{UUID(team).hex}')")
    assert listed(api, key) == [10, 30]


def test_check_refuses_links_that_only_the_database_can_join(sqlite_api):
    api = sqlite_api
    company(api, team="text COLLATE NOCASE")
    api.source.execute("INSERT INTO seats VALUES ('North', 5)", "INSERT INTO shares VALUES (3, 'north')")
    [misfit] = check(api.config, api.site.source).misfits
    assert all(word in misfit for word in ("'north'", "'seats'", "'shares'"))


def test_a_link_costs_one_entry_however_many_inherit_it(sqlite_api):
    api = sqlite_api
    key = company(api)
    api.source.execute(f"INSERT INTO seats VALUES {', '.join(f'(1, {user})' for user in range(100, 400))}")
    listed(api, key)
    before = api.site.state(ledger := api.config.tables["mail"].ledger).changes
    api.source.execute("INSERT INTO shares VALUES (3, 1)")
    assert (listed(api, key), api.site.state(ledger).changes) == ([10, 30], before + 1)


def test_turning_inherit_on_and_off_is_a_joining_and_a_leaving(sqlite_api):
    api, served = sqlite_api, '[tables.seats]\nowner_column = "team"\n' + MAIL
    direct = SEATS + SHARES.replace("inherit = true", "") + served
    team = company(api, direct) and api.key(owners={"team": "1"}, **GRANTS)
    of_team = following(api, team, at_first=[10])
    user = api.key(owners={"user_id": "5"}, **GRANTS)
    assert api.get("/mail", user).status_code == 403

    api.serve(SEATS + SHARES + served)
    of_user = following(api, user, at_first=[10])
    assert of_team() == []
    api.source.execute("CREATE TABLE guests (box integer, user_id integer)")
    api.serve(direct + '[[members]]\ntable = "guests"\nowner_column = "box"\nmember_column = "user_id"\n')
    assert (of_team(), of_user()) == ([], [-10])


def test_a_team_that_the_caller_has_left_changes_nothing_that_it_reads(sqlite_api):
    api = sqlite_api
    key, since = company(api), api.ago(days=1)
    for statement in ("INSERT INTO seats VALUES (2, 5)", "DELETE FROM seats WHERE team = 2"):
        api.source.execute(statement)
        listed(api, key)

    def everything():
        return api.read("/v1/changes", key, since=since), api.read("/mail", key, updated_after=0)["data"]

    before = everything()
    api.source.execute("UPDATE shares SET box = 3 WHERE team = 2", "INSERT INTO nesting VALUES (4, 2)")
    api.travel(seconds=5)
    assert everything() == before


def test_a_long_poll_hears_of_a_link_further_up(sqlite_api):
    api = sqlite_api
    (client := SyncFollower(api, key := company(api))).sync()
    body = {"tables": {"mail": {"checkpoint": client.checkpoint}}, "wait": 30}

    def is_waiting():
        assert api.sequencer.scheduler.listeners

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(api.http.post, "/_gapless/sync", json=body, headers={"X-API-Key": key})
        eventually(is_waiting)
        api.source.execute("INSERT INTO nesting VALUES (7, 1)")
        listed(api, key)
        api.source.execute("INSERT INTO shares VALUES (3, 7)")
        assert [row["id"] for row in answer.result(20).json()["changes"]["mail"]["rows"]] == [30]


@pytest.mark.parametrize(("seats", "shares"), [(DAILY, ""), ("", DAILY), (DAILY, DAILY)], ids=["first", "last", "both"])
def test_a_polled_link_that_has_ended_lets_nobody_through_a_new_one(sqlite_api, seats, shares):
    api = sqlite_api
    key = company(api, SEATS + seats + SHARES + shares + MAIL)
    clients = [style(api, key) for style in ALL_STYLES]

    def commit(*statements, then_poll):
        api.source.execute("BEGIN", *statements, "COMMIT")
        for members in api.config.members:
            if members.table == then_poll:
                api.sequencer.rescan(members.name)
        for client in clients:
            client.sync()
        return [dict(client.heard) for client in clients]

    only_her_own = [{10: "a"}] * len(clients)
    assert commit(then_poll="seats") == only_her_own
    assert (
        commit("DELETE FROM shares WHERE box = 2", "INSERT INTO seats VALUES (2, 5)", then_poll="seats") == only_her_own
    )
    assert (
        commit("DELETE FROM seats WHERE team = 2", "INSERT INTO shares VALUES (3, 2)", then_poll="shares")
        == only_her_own
    )
    assert commit("INSERT INTO shares VALUES (4, 1)", then_poll="shares") == [{10: "a", 40: "d"}] * len(clients)


def test_no_link_counts_while_another_of_its_chain_is_at_fault(sqlite_api):
    api = sqlite_api
    key = company(api)
    news_after = following(api, key, at_first=[10])
    api.source.execute("ALTER TABLE shares RENAME COLUMN box TO crate", "DELETE FROM shares WHERE team = 2")
    assert news_after("INSERT INTO seats VALUES (2, 5)") == []
    assert STALE in api.get("/mail", key).headers
    api.source.execute("ALTER TABLE shares RENAME COLUMN crate TO box")

    def is_fresh():
        assert STALE not in api.get("/mail", key).headers

    eventually(is_fresh)
    assert news_after("INSERT INTO shares VALUES (3, 2)") == [30]


def test_random_links_give_what_a_recursive_query_does(api):
    key, dice = company(api, team="text"), random.Random(api.source.engine)
    client, held = SyncFollower(api, key), set()
    query = """WITH RECURSIVE teams (team) AS (SELECT team FROM seats WHERE user_id = 5
                 UNION SELECT parent FROM nesting JOIN teams USING (team))
               SELECT id FROM mail WHERE box IN (SELECT box FROM shares JOIN teams USING (team))"""

    def write():
        table, one, other = dice.choice(["seats", "nesting", "nesting", "shares"]), *dice.choices(range(1, 6), k=2)
        insert = f"INSERT INTO {table} VALUES ({one}, {5 if table == 'seats' else other}) ON CONFLICT DO NOTHING"
        return dice.choice([insert, f"DELETE FROM {table} WHERE team = '{one}'"])

    for _ in range(25):
        api.source.execute("BEGIN", *(write() for _ in range(3)), "COMMIT")
        before, held = held, {id_ for (id_,) in api.source.query(query)}
        assert sorted(client.sync()) == sorted([*(held - before), *(-id_ for id_ in before - held)])


def test_a_deep_chain_is_followed_and_the_limit_counts_each_owner_once(sqlite_api, monkeypatch):
    api = sqlite_api
    monkeypatch.setattr(chains, "MAX_OWNERS", 1500)
    key = company(api)
    teams = range(1, 1500)
    api.source.execute(f"INSERT INTO nesting VALUES {', '.join(f'({team + 1}, {team})' for team in teams)}")
    api.source.execute("INSERT INTO shares SELECT 3, parent FROM nesting", "INSERT INTO shares VALUES (4, 1500)")
    assert listed(api, key) == [10, 20, 30, 40]
    api.source.execute("INSERT INTO nesting VALUES (1501, 1)")
    assert api.get("/mail", key).status_code == 403
    api.source.execute("DELETE FROM nesting WHERE team = 1499")
    assert listed(api, key) == [10, 20, 30]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (SEATS + SHARES + 'member = "teem"\n', r"'shares' inherit the members of 'teem'.*Did you mean 'team'"),
        (SEATS + SHARES + 'owner = "boxx"\n', r"'shares' are members of 'boxx'.*Did you mean 'box'"),
        (SEATS + 'owner = "teams"\n' + NESTING + SHARES, r"'seats' are members of 'teams'.*Did you mean 'team'"),
        (SEATS + SHARES.replace("inherit = true", ""), r"'seats' are members of 'team'.*inherit = true.*'shares'"),
        (NESTING.replace("inherit = true", "") + SHARES, r"'nesting' call both.*inherit = true"),
    ],
)
def test_a_mistake_in_a_chain_is_refused(tmp_path, settings, complaint):
    (file := tmp_path / "gapless.toml").write_text(f'source = "app.db"\n{settings}{MAIL}')
    with pytest.raises(ConfigError, match=f"(?s){complaint}"):
        read_config(file)
