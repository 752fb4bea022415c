"""What members cost: a change of membership, an idle poll, and a whole feed."""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from bench import flights
from bench.client import Client, present, watermark_feed
from bench.measuring import seconds, take_turns

OWNERS = 1000
_POLLS = 300
_ALIKE = 0.9  # the same, but for what the server writes each second in any case
_LARGE_OWNER = 1_000_000  # rows, or three times the sample of a short run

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


def _watermark_poll(client):
    return "/flights", present(client), lambda answer: answer["data"]


def _tables_poll(client):
    [table] = client.json("/v1/changes", since=(datetime.now(UTC) - timedelta(days=1)).strftime("%FT%TZ"))
    return "/v1/changes", {"since": table["last_sync_at"] + "Z"}, lambda answer: answer


def _polls_a_second(server, headers, prepare):
    """One at a time, so that no two share their work. A stranger's row has changed since the checkpoint."""
    with closing(Client(server.port, headers)) as client, flights.connect(server.source.url) as db:
        path, since, news_in = prepare(client)
        db.execute("UPDATE flights SET minute = minute + 1 WHERE id = 1")
        if news_in(client.json(path, **since)):
            raise flights.WrongRowsError("A member heard of a stranger's row.")
        return _POLLS / seconds(lambda: [client.get(path, **since) for _ in range(_POLLS)])


def _compare_reads(lab, report):
    """All flights but the first belong to one owner on one server, and to a thousand on the other."""
    with lab.sqlite() as single, lab.sqlite() as many:
        _add_teams(single, "iif(id = 1, -1, 0)", [(0, 1)])
        _add_teams(many, f"iif(id = 1, -1, id % {OWNERS})", [(0, 1), *((team, 2) for team in range(OWNERS))])
        with lab.gapless(single, _SETTINGS) as one_owner, lab.gapless(many, _SETTINGS) as server:
            member, member_of_one = _headers(server, "user_id=2"), _headers(server, "user_id=1")
            for style, prepare in (("watermark", _watermark_poll), ("tables", _tables_poll)):
                polls = [partial(_polls_a_second, server, headers, prepare) for headers in (member, member_of_one)]
                rates = take_turns({n: (5, poll) for n, poll in enumerate(polls)})
                title = f"Idle polls in the {style} style by a member of {OWNERS:,} owners"
                report.compare(title, "A member of one", *rates.values(), 0.333, "/s")

            feeds = watermark_feed(server.port, member), watermark_feed(one_owner.port, _headers(one_owner, "team=0"))
            for when in ("came before it joined", "changed since it joined"):
                if [sum(page.count(b'"deleted":false') for page in feed.pages()) for feed in feeds] != [
                    lab.rows - 1
                ] * 2:
                    raise flights.WrongRowsError("A feed did not have every flight once.")
                times = take_turns({n: (5, partial(seconds, feed.drain)) for n, feed in enumerate(feeds)})
                report.compare(
                    f"The feed of a member of {OWNERS:,} owners, whose rows {when}", "One owner", *times.values(), 0.5
                )
                for each in (server, one_owner):
                    with flights.connect(each.source.url) as db:
                        db.execute("UPDATE flights SET hour = hour + 1")
                    each.run("rescan", "flights")


def _bytes_written(server):
    """By the server and its workers, to files."""

    def of(pid):
        [written] = [line.split()[1] for line in Path(f"/proc/{pid}/io").read_text().splitlines() if "wchar" in line]
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return int(written) + sum(map(of, children))

    return of(server.server.pid)


def _join_and_leave(server, headers, team):
    """Kilobytes written for one change of membership, with the request that sees it."""
    before = _bytes_written(server)
    with closing(Client(server.port, headers)) as client, flights.connect(server.source.url) as db:
        for statement, rows in [(f"INSERT INTO shares VALUES ({team}, 1)", 1), ("DELETE FROM shares", 0)] * 10:
            db.execute(statement)
            if len(client.json("/flights", limit=1)["data"]) != rows:
                raise flights.WrongRowsError("A change of membership did not take effect.")
    return (_bytes_written(server) - before) / 20 / 1000


def _compare_writes(lab, report):
    times = min(3, -(-_LARGE_OWNER // lab.rows))
    with lab.sqlite(times) as source:
        _add_teams(source, "id > 10", [])
        with lab.gapless(source, _SETTINGS) as server:
            headers = _headers(server, "user_id=1")
            written = take_turns({team: (3, partial(_join_and_leave, server, headers, team)) for team in (0, 1)})
    work = f"Bytes written for a change of membership, in an owner of {times * lab.rows - 10:,} rows"
    report.compare(work, "An owner of 10 rows", written[1], written[0], _ALIKE, "kB")


def run(lab, report):
    _compare_reads(lab, report)
    _compare_writes(lab, report)
