import json

import pytest
from click.testing import CliRunner

from gapless import ConfigError, GaplessError
from gapless.cli.main import app
from gapless.commands import explain as command
from support.hosted import Api

FORGE = """
[[members]]
table = "seats"
owner_column = "team_id"
member_column = "user_id"

[[members]]
table = "nesting"
owner_column = "parent"
owner = "team_id"
member_column = "team_id"
inherit = true

[[members]]
table = "grants"
owner_column = "repo_id"
member_column = "team_id"
inherit = true

[tables.issues]
deleted_when = "level < 0"
prefixes = { id = "i" }
visible_to = [
  { owner_column = "repo_id", when = "level < 2" },
  { owner_column = "author_id", owner = "user_id" },
  { everyone = true, when = "level = 0" },
]
watermark = {}

[tables.seats]
owner_column = "team_id"
watermark = {}

[tables.grants]
watermark = {}
"""


@pytest.fixture
def forge(request, make_database, tmp_path):
    engine = getattr(request, "param", "sqlite")
    api = Api(tmp_path, make_database(engine), make_database(engine).url if engine == "postgres" else "store")
    api.source.execute(
        "CREATE TABLE seats (team_id integer, user_id integer, PRIMARY KEY (team_id, user_id))",
        "CREATE TABLE nesting (parent integer, team_id integer, PRIMARY KEY (parent, team_id))",
        "CREATE TABLE grants (repo_id integer, team_id integer, PRIMARY KEY (repo_id, team_id))",
        "CREATE TABLE issues (id integer PRIMARY KEY, repo_id integer, author_id integer, level integer)",
        "INSERT INTO seats VALUES (1, 5), (3, 6)",
        "INSERT INTO nesting VALUES (2, 1), (1, 2)",
        "INSERT INTO grants VALUES (7, 2), (8, 3)",
        "INSERT INTO issues VALUES (1, 7, 6, 1), (2, 7, NULL, 2), (3, 8, 6, 0), (4, 8, 5, 1)",
        "INSERT INTO issues VALUES (5, 7, 5, -1), (6, 8, 6, 1)",
    )
    yield api.serve(FORGE)
    api.close()


def explain(api, *words):
    result = CliRunner().invoke(app, ["explain", *words, "--config", api.file], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("forge", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_it_agrees_with_the_server_and_with_its_own_list_of_readers(forge):
    forge.source.execute("INSERT INTO seats VALUES (2, 7)")  # which no request has waited for
    callers = "user_id=7", "user_id=5", "team_id=1", "repo_id=8"
    rows = "i1", "i2", "i3", "i4", "i5", "i9", "x"
    said = {
        (row, caller): json.loads(explain(forge, "issues", row, "--owner", caller, "--json"))
        for row in rows
        for caller in callers
    }
    keys = {caller: forge.key(owners=dict([caller.split("=")]), scopes=["issues:read"]) for caller in callers}
    for row in rows:
        rules = json.loads(explain(forge, "issues", row, "--json"))["rules"]
        readers = {who for rule in rules for who in (rule["lets_in"], *(step["member"] for step in rule["members"]))}
        for caller in callers:
            sees = forge.get(f"/issues/{row}", keys[caller]).status_code == 200
            assert (said[row, caller]["sees"], said[row, caller]["warnings"]) == (sees, []), (row, caller)
            assert bool(readers & {caller, "everyone"}) == sees


def test_it_names_the_rule_and_the_chain_or_says_why_not(forge):
    assert explain(forge, "issues", "i1", "--owner", "user_id=5").splitlines() == [
        "Yes: user_id=5 sees row i1 of issues.",
        "Rule 1: repo_id, when level < 2",
        "  It lets in repo_id=7, and so the caller:",
        "    user_id=5 is in team_id=1, by seats",
        "    team_id=1 is in team_id=2, by nesting",
        "    team_id=2 is in repo_id=7, by grants",
        "Rule 2: author_id as user_id",
        "  It lets in user_id=6, but not the caller.",
        "Rule 3: everyone, when level = 0",
        "  It does not hold, since its condition is not true.",
    ]
    for words, part in {
        ("issues", "i6", "--owner", "user_id=5"): "The caller is in repo_id=7, team_id=1, team_id=2.",
        ("issues", "i2"): "author_id is null",
        ("issues", "i6"): "    team_id=3 is in repo_id=8, by grants\n    user_id=6 is in team_id=3, by seats\n",
        ("issues", "i5", "--owner", "user_id=5"): "No: user_id=5 does not see row i5 of issues. The row counts as del",
        ("issues", "i9"): "The source has no row with that id.",
        ("seats", "[3,6]", "--owner", "user_id=6"): "Yes: ",
        ("seats", "[3,6]", "--owner", "repo_id=8"): "It gets 403. The key has no team_id or user_id.",
        ("grants", "[7,2]", "--owner", "user_id=5"): "It gets 403. It is not shared.",
        ("grants", "[7,2]"): "The table has no rules.",
    }.items():
        assert part in explain(forge, *words)


def test_it_refuses_mistakes_and_says_when_the_store_is_behind(forge, monkeypatch):
    for words, complaint in {
        ("isues", "i1"): "Did you mean 'issues'",
        ("issues", "i1", "--owner", "usr_id=5"): "Did you mean 'user_id'",
        ("issues", "i1", "--owner", "user_id"): "has no value",
        ("seats", "3"): "JSON array of team_id, user_id",
    }.items():
        with pytest.raises(ConfigError, match=complaint):
            explain(forge, *words)

    forge.close()
    monkeypatch.setattr(command, "PATIENCE", 0)
    forge.source.execute("DELETE FROM seats")
    assert "Warning: The store is behind the source in 'seats'" in explain(
        forge, "issues", "i1", "--owner", "user_id=5"
    )
    forge.file.write_text(forge.file.read_text().replace("level < 2", "level < 3"))
    with pytest.raises(GaplessError, match="under these settings"):
        explain(forge, "issues", "i1")
