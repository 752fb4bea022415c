"""What rules of access cost: one owner, three rules, and many public owners."""

from contextlib import ExitStack, closing, contextmanager
from functools import partial

from bench import flights
from bench.client import Client
from bench.measuring import seconds, take_turns
from bench.sections import chains
from support.site import GAPLESS

_TEAMS, _AUTHORS = 1000, 5003
_PUBLIC_OWNERS = 100, 100_000
_PAGES = 100
_ALIKE = 0.9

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


def _read_in(lab, rules, program=GAPLESS):
    with _source(lab) as source, lab.site(source, _settings(rules), command=program) as server:
        return seconds(server.start)


def _in_turns(measure, sides, repeats):
    return take_turns({n: (repeats, partial(measure, side)) for n, side in enumerate(sides)}).values()


def _three_rules(lab, report):
    one, with_public = _in_turns(partial(_read_in, lab), (_ONE_OWNER, _WITH_PUBLIC), 2)
    owners = [_read_in(lab, _THREE_OWNERS)]
    report.compare("Reading in with three rules: two owners, and a tenth public", "One rule", with_public, one, 0.5)
    report.compare("Reading in with three rules: three owners for every row", "One rule", owners, one, 0.5)


def _first_page(lab, reader):
    """In the tables style, which also counts the caller's rows."""
    port, headers = reader
    with closing(Client(port, headers)) as client:
        if client.json("/v1/travel/flights", limit=100)["total"] != lab.rows:
            raise flights.WrongRowsError("A caller was not offered every flight once.")
        return seconds(lambda: [client.get("/v1/travel/flights?limit=100") for _ in range(_PAGES)]) / _PAGES


def _public_owners(lab, report):
    """Each team is public but the caller's own."""
    with ExitStack() as stack:
        sources = [stack.enter_context(_source(lab, owners + 1, "id > 0")) for owners in _PUBLIC_OWNERS]
        servers = [stack.enter_context(lab.gapless(source, _settings(_WITH_PUBLIC))) for source in sources]
        readers = [(server.port, _headers(server, "team=0", "user_id=0")) for server in servers]
        few, many = _in_turns(partial(_first_page, lab), readers, 7)
    least, most = _PUBLIC_OWNERS
    report.compare(f"A caller's first page with {most:,} public owners", f"With {least}", many, few, _ALIKE)


def run(lab, report):
    _three_rules(lab, report)
    _public_owners(lab, report)
    chains.run(lab, report)
