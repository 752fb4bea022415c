"""What a member of a thousand owners costs: an idle poll, and a whole feed."""

from contextlib import closing
from functools import partial

from bench import flights
from bench.client import Client, present, watermark_feed
from bench.measuring import in_turns, seconds

OWNERS = 1000
_POLLS = 300

_SETTINGS = """
[[members]]
table = "shares"
owner_column = "team"
member_column = "user_id"

[tables.flights]
owner_column = "team"
hidden = ["team"]
category = "travel"
[tables.flights.watermark]
"""


def _add_teams(source, team, shares):
    with flights.connect(source) as db:
        db.execute(f"ALTER TABLE flights ADD team integer; UPDATE flights SET team = {team}")
        db.execute("CREATE TABLE shares (team integer, user_id integer, PRIMARY KEY (team, user_id))")
        db.executemany("INSERT INTO shares VALUES (?, ?)", shares)


def _headers(server, owner):
    return {"X-API-Key": server.key("--owner", owner, "--scope", "flights:read", "--category", "travel")}


def _polls_a_second(server, headers):
    """One at a time, so that no two share their work. A stranger's row has changed since the checkpoint."""
    with closing(Client(server.port, headers)) as client, flights.connect(server.source.url) as db:
        since = present(client)
        db.execute("UPDATE flights SET minute = minute + 1 WHERE id = 1")
        if client.json("/flights", **since)["data"]:
            raise flights.WrongRowsError("A member heard of a stranger's row.")
        return _POLLS / seconds(lambda: [client.get("/flights", **since) for _ in range(_POLLS)])


def _compare_feeds(lab, report, when, feeds):
    for feed in feeds.values():
        if sum(page.count(b'"deleted":false') for page in feed.pages()) != lab.rows - 1:
            raise flights.WrongRowsError("A feed did not have every flight once.")
    times = in_turns(5, lambda feed: feed.seconds(), feeds)
    report.compare(f"Its feed, of rows that {when}", "one owner's", *times.values())


def run(lab, report):
    """All flights but the first belong to one owner on one server, and to a thousand on the other."""
    lab = lab.first(100_000)
    with lab.sqlite() as single, lab.sqlite() as many:
        _add_teams(single, "iif(id = 1, -1, 0)", [(0, 1)])
        _add_teams(many, f"iif(id = 1, -1, id % {OWNERS})", [(0, 1), *((team, 2) for team in range(OWNERS))])
        with lab.gapless(single, _SETTINGS) as one_owner, lab.gapless(many, _SETTINGS) as server:
            members = {"many": _headers(server, "user_id=2"), "one": _headers(server, "user_id=1")}
            rates = in_turns(3, partial(_polls_a_second, server), members)
            report.compare(
                f"Idle polls by a member of {OWNERS:,} owners", "a member of one", *rates.values(), unit="/s"
            )

            feeds = {
                "member": watermark_feed(server.port, members["many"]),
                "owner": watermark_feed(one_owner.port, _headers(one_owner, "team=0")),
            }
            _compare_feeds(lab, report, "came before it joined", feeds)
            for each in (server, one_owner):
                with flights.connect(each.source.url) as db:
                    db.execute("UPDATE flights SET hour = hour + 1")
                each.run("rescan", "flights")
            _compare_feeds(lab, report, "have changed since", feeds)
