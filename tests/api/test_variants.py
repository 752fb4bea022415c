"""`from` serves one table of the source under several names, each with its own settings."""

import pytest

import gapless
from gapless.commands.check import check
from gapless.commands.erase import erase_from
from gapless.errors import ConfigError, GaplessError

VARIANTS = """
[tables.issues]
from = "issue"
owner_column = "org"
columns = ["id", "title", "repo"]
deleted_when = "is_pull = 1"
watermark = { writable = ["title", "repo"] }

[tables.pulls]
from = "issue"
owner_column = "org"
columns = ["id", "title"]
deleted_when = "is_pull = 0"
watermark = {}
"""
REPOS = '[tables.repos]\nfrom = "repo"\nowner_column = "org"\ncolumns = ["id"]\nwatermark = {}\n'
LIST = 'fields.issues = { children = "issue.repo", value = "id" }\n'
ISSUES = VARIANTS.partition("[tables.pulls]")[0]


def forge(api):
    api.source.execute(
        "CREATE TABLE repo (id integer PRIMARY KEY, org integer, gone integer)",
        "CREATE TABLE issue (id integer PRIMARY KEY, org integer, is_pull integer, title text, repo integer,"
        " FOREIGN KEY (repo) REFERENCES repo (id))",
        "INSERT INTO repo VALUES (1, 7, 0), (2, 8, 0), (3, 7, 1)",
        "INSERT INTO issue VALUES (1, 7, 0, 'a', 1), (2, 7, 1, 'b', 1), (3, 8, 0, 'c', 1), (4, 7, 0, 'd', 3)",
    )
    return api


def reader(api):
    return api.key(owners={"org": "7"}, scopes=["*:read", "issues:write"])


def listed(api, key, table, field="id"):
    return sorted(row[field] for row in api.read(f"/{table}", key)["data"])


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "mariadb"])
def test_each_variant_has_its_own_rows_triggers_and_writes(make_api, engine):
    api = forge(make_api(engine))
    key = reader(api.serve(VARIANTS + REPOS))
    assert (listed(api, key, "issues"), listed(api, key, "pulls")) == ([1, 4], [2])
    assert not check(api.config, api.site.source).misfits

    def patch(row, **body):
        return api.http.patch(f"/issues/{row}", json=body, headers={"X-API-Key": key}).status_code

    assert [patch(1, title="new"), patch(2, title="x"), patch(1, repo=2), patch(1, repo=3)] == [200, 404, 400, 200]
    api.source.execute("UPDATE issue SET is_pull = 1 WHERE id = 1")
    assert (listed(api, key, "issues"), listed(api, key, "pulls", "title")) == ([4], ["b", "new"])

    api.serve(ISSUES).source.execute("UPDATE issue SET is_pull = 0")
    assert listed(api, key, "issues") == [1, 2, 4]


def test_a_table_that_is_renamed_in_the_source_keeps_its_checkpoints(api):
    key = reader(forge(api).serve(ISSUES))
    before = api.read("/issues", key, updated_after=0)["data"]
    api.close()
    api.source.execute("ALTER TABLE issue RENAME TO ticket")
    api.serve(ISSUES.replace('"issue"', '"ticket"'))
    assert api.read("/issues", key, updated_after=0)["data"] == before
    api.source.execute("DELETE FROM ticket WHERE id = 1")
    assert listed(api, key, "issues") == [4]


def test_fields_and_deleted_with_obey_a_table_under_its_other_name(sqlite_api):
    api = forge(sqlite_api)
    staff = '[tables.everything]\nfrom = "issue"\n'
    namesake = '[tables.issue]\nfrom = "repo"\ndeleted_when = "gone = 1"\n'  # its rules are not those of `issue`
    key = reader(api.serve(staff + namesake + REPOS + LIST + ISSUES))
    assert listed(api, key, "repos", "issues") == [[1], [4]]
    api.serve(REPOS + 'deleted_when = "gone = 1"\n' + ISSUES + 'deleted_with = "repo"')
    assert listed(api, key, "issues") == [1]


def test_variants_that_show_different_rows_leave_a_field_to_say_which_it_means(sqlite_api):
    api = forge(sqlite_api)
    with pytest.raises(ConfigError, match=r"'issues' and 'pulls', which show different rows.*all_rows"):
        api.serve(VARIANTS + REPOS + LIST)
    api.serve(VARIANTS + REPOS + LIST.replace(" }", ', all_rows = true, deleted_when = "is_pull = 0" }'))
    assert listed(api, reader(api), "repos", "issues") == [[], [2]]


def test_an_erasure_reaches_every_variant(sqlite_api):
    api = forge(sqlite_api)
    others = (
        '[tables.v2]\nfrom = "issue"\nprefixes = { id = "is_" }\n[tables.by_title]\nfrom = "ISSUE"\npk = ["title"]\n'
    )
    api.serve(ISSUES + others + REPOS).source.execute("UPDATE issue SET repo = 2")
    api.close()

    def erased(*table, **scope):
        result = erase_from(api.config, *table, scope.get("ids"), scope.get("owner"), guest=False)
        return {table.name: table.erased for table in result.tables}, " ".join(result.warnings)

    counts, warnings = erased("v2", ids=["is_1"])
    assert counts == {"v2": 1, "issues": 1, "by_title": 4} and "'by_title' serves the same rows" in warnings
    counts, warnings = erased(None, owner="org=8")
    assert counts == {"issues": 1, "repos": 0, "v2": 3, "by_title": 0} and "rules of table 'v2'" in warnings


def test_a_missing_source_table_is_named(sqlite_api):
    api = forge(sqlite_api).serve(ISSUES)
    api.config.tables["issues"].source_table = "isue"
    [misfit] = check(api.config, api.site.source).misfits
    assert "no table 'isue'" in misfit


def test_a_load_goes_to_the_source_table_and_never_takes_a_part_for_the_whole(sqlite_site):
    site = forge(sqlite_site).configure(VARIANTS + REPOS)
    (site.folder / "repos.csv").write_text("id,org,gone\n1,7,0\n2,7,0\n3,7,0\n")
    (site.folder / "pulls.csv").write_text("id,org,is_pull,title,repo\n2,7,1,new,1\n")
    assert not gapless.load(site.folder / "repos.csv", "repos", config=site.config).warnings
    assert site.source.query("SELECT DISTINCT org FROM repo") == [(7,)]

    with pytest.raises(GaplessError, match=r"only some rows of 'issue'.*--partition-by"):
        gapless.load(site.folder / "pulls.csv", "pulls", config=site.config)
    done = gapless.load(site.folder / "pulls.csv", "issue", config=site.config, partition_by="is_pull")
    assert (done.changed, done.removed, done.warnings) == (1, 0, ())
