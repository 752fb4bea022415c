"""Owners are equal where the database's own join says so."""

import pytest

from gapless.commands.check import check
from gapless.errors import ConfigError

UUID = "6f1c2a3e-0b4d-4c5e-8f6a-7b8c9d0e1f2a"
BYTES = UUID.replace("-", "")
SETTINGS = """
[[members]]
table = "seats"
owner_column = "team"
member_column = "person"

[tables.tasks]
owner_column = "team"
columns = ["id"]
watermark = {}
"""
ANY_CASE = "CREATE COLLATION anycase (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
IGNORING_CASE = {"sqlite": "text COLLATE NOCASE", "postgres": "text COLLATE anycase"}


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "mysql"])
def api(request, make_api):
    api = make_api(request.param)
    if request.param == "postgres":
        api.source.execute(ANY_CASE)
    api.caseless = IGNORING_CASE.get(request.param, "varchar(36)")
    return api


def office(api, type_, seat, tasks, *, more=""):
    api.source.execute(
        f"CREATE TABLE seats (team {type_}, person integer, PRIMARY KEY (team, person){more})",
        f"CREATE TABLE tasks (id integer PRIMARY KEY, team {type_}{more})",
        f"INSERT INTO seats VALUES ({seat}, 5)",
        *(f"INSERT INTO tasks VALUES ({n}, {team})" for n, team in enumerate(tasks, 1)),
    )
    return api.serve(SETTINGS).key(owners={"person": "5"}, scopes=["tasks:read"])


def feed(api, key):
    rows = api.read("/tasks", key, updated_after=0)["data"]
    return sorted(-row["id"] if row["deleted"] else row["id"] for row in rows)


@pytest.mark.parametrize("kind", ["padded", "capitals", "bytes"])
def test_a_member_gets_its_owners_rows_and_loses_them(api, kind):
    blob, written = {"sqlite": ("BINARY(16)", "x'{}'"), "postgres": ("bytea", "'\\x{}'")}.get(
        api.source.engine, ("binary(16)", "x'{}'")
    )
    type_, seat, ours, theirs = {
        "padded": ("char(8)", "'north'", "'north'", "'south'"),
        "capitals": (api.caseless, f"'{UUID.upper()}'", f"'{UUID}'", f"'{UUID[:-1]}b'"),
        "bytes": (blob, *(written.format(digits) for digits in (BYTES, BYTES, BYTES[:-1] + "b"))),
    }[kind]
    key = office(api, type_, seat, [ours, theirs])
    assert feed(api, key) == [1]
    assert not check(api.config, api.site.source).misfits
    api.source.execute(f"UPDATE seats SET team = {theirs}")
    assert feed(api, key) == [-1, 2]


def test_a_key_gets_its_uuid_in_every_spelling_that_the_table_has(sqlite_api):
    api = sqlite_api
    office(api, "text", "'nobody'", [f"'{UUID}'", f"'{UUID.upper()}'", f"'{BYTES}'", "'other'"])
    key = api.key(owners={"team": UUID}, scopes=["tasks:read"])
    assert feed(api, key) == [1, 2, 3]
    api.source.execute("UPDATE tasks SET team = upper(team)")
    assert feed(api, key) == [1, 2, 3]


def test_under_a_foreign_key_an_owner_is_as_its_own_row_spells_it(api):
    api.source.execute(
        f"CREATE TABLE teams (name {api.caseless} PRIMARY KEY)", "INSERT INTO teams VALUES ('north'), ('south')"
    )
    foreign_key = ", FOREIGN KEY (team) REFERENCES teams (name) ON UPDATE CASCADE"
    member = office(api, api.caseless, "'NORTH'", ["'north'", "'North'", "'south'"], more=foreign_key)
    owner = api.key(owners={"team": "north"}, scopes=["tasks:read"])
    assert feed(api, member) == feed(api, owner) == [1, 2]
    assert not check(api.config, api.site.source).misfits

    api.source.execute("UPDATE teams SET name = 'nOrth' WHERE name = 'north'", "INSERT INTO tasks VALUES (4, 'norTH')")
    assert [row["id"] for row in api.read("/tasks", member)["data"]] == [1, 2, 4]


def test_with_no_foreign_key_check_names_two_spellings_and_a_reference_mends_it(api):
    key = office(api, api.caseless, "'North'", ["'north'", "'south'"])
    [misfit] = check(api.config, api.site.source).misfits
    assert "'North'" in misfit and "[references]" in misfit

    api.source.execute(f"CREATE TABLE teams (name {api.caseless} PRIMARY KEY)", "INSERT INTO teams VALUES ('north')")
    api.serve(SETTINGS + '[references]\n"seats.team" = "teams.name"\n"tasks.team" = "teams.name"')
    assert feed(api, key) == [1] and not check(api.config, api.site.source).misfits


def test_check_names_two_spellings_within_a_table_and_between_types(api):
    decimal = "real" if api.source.engine == "sqlite" else "decimal(9, 1)"
    api.source.execute(
        f"CREATE TABLE tasks (id integer PRIMARY KEY, team {api.caseless}, org integer)",
        f"CREATE TABLE bills (id integer PRIMARY KEY, org {decimal})",
        "INSERT INTO tasks VALUES (1, 'north', 7), (2, 'North', 7)",
        "INSERT INTO bills VALUES (1, 7)",
    )
    by_org = '[tables.by_org]\nfrom = "tasks"\nowner_column = "org"\n[tables.bills]\nowner_column = "org"'
    api.serve('[tables.tasks]\nowner_column = "team"\n' + by_org)
    within, between = check(api.config, api.site.source).misfits
    assert "orth' of table 'tasks' is spelled in another way in table 'tasks'" in within
    assert "The org '7.0' of table 'bills'" in between


def test_an_array_is_no_owner(make_api):
    api = make_api("postgres")
    api.source.execute("CREATE TABLE tasks (id integer PRIMARY KEY, teams integer[])")
    with pytest.raises(ConfigError, match=r"is an array.*\[\[members\]\]"):
        api.serve('[tables.tasks]\nowner_column = "teams"')


@pytest.mark.parametrize(
    ("engine", "parent", "child"),
    [
        ("postgres", '"C"', '"POSIX"'),
        ("postgres", "anycase", '"default"'),
        ("mariadb", "utf8mb4_general_ci", "utf8mb4_unicode_ci"),
        ("mysql", "utf8mb4_general_ci", "latin1_bin"),
    ],
)
def test_a_join_across_collations_is_named(make_api, engine, parent, child):
    api = make_api(engine)
    if parent == "anycase":
        api.source.execute(ANY_CASE)
    api.source.execute(
        f"CREATE TABLE teams (name varchar(9) COLLATE {parent} PRIMARY KEY, org integer)",
        f"CREATE TABLE tasks (id integer PRIMARY KEY, team varchar(9) COLLATE {child})",
    )
    with pytest.raises(ConfigError, match=r"'team' cannot be joined to table 'teams'.*same type and collation"):
        api.serve('[references]\n"tasks.team" = "teams.name"\n[tables.tasks]\nowner_column = "team.org"')
