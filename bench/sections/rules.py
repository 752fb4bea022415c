"""What rules of access cost: one owner, three rules, and many public owners."""

from contextlib import ExitStack, closing, contextmanager
from functools import partial

from bench import flights
from bench.client import Client, watermark_feed
from bench.measuring import in_turns, seconds
from bench.sections import chains
from bench.sections.capture import captured

_TEAMS, _AUTHORS = 1000, 5003
_FEW_PUBLIC = 100  # owners, against one for each flight
_PAGES = 100

_BY_TEAM, _BY_AUTHOR = '{ owner_column = "team" }', '{ owner_column = "author", owner = "user_id" }'
_IF_PUBLIC = '{ everyone = true, when = "team.is_public = 1" }'
_ONE_OWNER = 'owner_column = "team"'
_WITH_PUBLIC = f"visible_to = [{_BY_TEAM}, {_BY_AUTHOR}, {_IF_PUBLIC}]"
_THREE_OWNERS = f'visible_to = [{_BY_TEAM}, {_BY_AUTHOR}, {{ owner_column = "reviewer", owner = "user_id" }}]'


def _settings(rules):
    return (
        f'[tables.flights]\n{rules}\nhidden = ["team", "author", "reviewer"]\ncategory = "travel"\nwatermark = {{}}\n'
    )


@contextmanager
def _source(lab, teams=_TEAMS, is_public="id % 10 = 9"):
    """The flights, each with a team, an author and a reviewer."""
    with lab.sqlite() as source:
        with flights.connect(source) as db, db:
            db.execute(
                f"""
                CREATE TABLE teams (id integer PRIMARY KEY, is_public integer);
                WITH RECURSIVE numbers (id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM numbers LIMIT {teams})
                INSERT INTO teams SELECT id, {is_public} FROM numbers;
                ALTER TABLE flights ADD team integer REFERENCES teams;
                ALTER TABLE flights ADD author integer;
                ALTER TABLE flights ADD reviewer integer;
                UPDATE flights SET team = id % {teams}, author = id % {_AUTHORS}, reviewer = (id + 1) % {_AUTHORS};
                CREATE INDEX flights_by_team ON flights (team)
                """
            )
        yield source


def _headers(server, *owners):
    flags = (word for owner in owners for word in ("--owner", owner))
    return {"X-API-Key": server.key(*flags, "--scope", "flights:read", "--category", "travel")}


def _one_owner(lab, report):
    """Against the last release alone. Each of two owners has half the rows."""
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                lab.gapless(stack.enter_context(_source(lab, teams=2)), _settings(_ONE_OWNER), command=program)
            )
            for name, program in lab.versions.items()
        }
        feeds = {name: watermark_feed(server.port, _headers(server, "team=0")) for name, server in servers.items()}
        report.compare_versions("One owner's whole feed", in_turns(11, lambda feed: feed.seconds(), feeds))
        report.compare_versions("Changes captured, with owners", in_turns(5, captured, servers), unit="rows/s")


def _read_in(lab, rules):
    with _source(lab) as source, lab.site(source, _settings(rules)) as server:
        return seconds(server.start)


def _three_rules(lab, report):
    one, with_public, owners = ([_read_in(lab, rules)] for rules in (_ONE_OWNER, _WITH_PUBLIC, _THREE_OWNERS))
    report.compare("Reading in, with two owners for each row and a tenth public", "one owner", with_public, one)
    report.compare("Reading in, with three owners for each row", "one owner", owners, one)


def _first_page(lab, reader):
    """In the tables style, which also counts the caller's rows."""
    port, headers = reader
    with closing(Client(port, headers)) as client:
        if client.json("/v1/travel/flights", limit=100)["total"] != lab.rows:
            raise flights.WrongRowsError("A caller was not offered every flight once.")
        return seconds(lambda: [client.get("/v1/travel/flights?limit=100") for _ in range(_PAGES)]) / _PAGES


def _public_owners(lab, report):
    """Each team is public but the caller's own."""
    least, most = _FEW_PUBLIC, lab.rows
    with ExitStack() as stack:
        readers = {}
        for owners in (most, least):
            source = stack.enter_context(_source(lab, owners + 1, "id > 0"))
            server = stack.enter_context(lab.gapless(source, _settings(_WITH_PUBLIC)))
            readers[owners] = server.port, _headers(server, "team=0", "user_id=0")
        times = in_turns(5, partial(_first_page, lab), readers)
    report.compare(f"A first page and its total, with {most:,} public owners", f"{least} owners", *times.values())


def run(lab, report):
    lab = lab.first(100_000)
    _one_owner(lab, report)
    _three_rules(lab, report)
    _public_owners(lab, report)
    chains.run(lab, report)
