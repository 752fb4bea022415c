import json
import re
from contextlib import closing

from gapless.clock import HOUR, system_clock
from gapless.config import read_config
from gapless.site import Site
from gapless.status.collecting import collect
from support.ports import free_port

BIRDS = """
[tables.birds]
columns = ["id", "name"]
[tables.birds.watermark]
"""


def with_birds(site, more=""):
    site.source.execute("CREATE TABLE birds (id int PRIMARY KEY, name text)", "INSERT INTO birds VALUES (1, 'wren')")
    return site.configure(BIRDS + more)


def status(site, code=0):
    return json.loads(site.run("status", "--json", code=code).stdout)


def an_hour_later(site):
    with closing(Site(read_config(site.config), clock=lambda: system_clock() + HOUR)) as later:
        return collect(later)


def test_status_shows_rows_keys_and_a_backlog_that_grows_while_no_server_runs(site):
    key = with_birds(site).key("--scope", "birds:read", name="acme", limit="50")
    site.start()
    site.get("/birds", key, updated_after=0)
    site.server.terminate()
    site.server.wait(20)
    site.source.execute("INSERT INTO birds VALUES (2, 'rook')", "INSERT INTO birds VALUES (3, 'jay')")

    report = status(site)
    [table], [acme] = report["tables"], report["keys"]
    assert (table["state"], table["rows"], table["backlog"]) == ("ok", 1, 2)
    assert (acme["rate_used"], acme["lag_seconds"], acme["expires_in_seconds"]) == (1, 0, None)
    assert report["store_bytes"] > 0

    [problem] = an_hour_later(site).problems
    assert re.search(r"none has ended for 6\dm\. Start `gapless serve`", problem)


def test_stopped_server_with_nothing_queued_is_a_warning(sqlite_site):
    with_birds(sqlite_site).run("rescan")

    report = an_hour_later(sqlite_site)

    assert report.ok
    assert [warning.split(":")[0] for warning in report.warnings] == ["No server seems to be running"]


def test_table_that_cannot_be_read_is_a_problem_and_one_still_to_come_is_not(site):
    with_birds(site, "[tables.nests]").run("rescan", "birds")
    printed = site.run("status").stdout
    assert "Warning: The source has no table 'nests'." in printed
    assert printed.endswith("No problems.\n")

    site.source.execute("ALTER TABLE birds RENAME COLUMN name TO names")

    printed = site.run("status", code=1).stdout
    assert "Problem: Table 'birds' has no column 'name'. Did you mean 'names'?" in printed
    assert f"correct {site.config} and restart the server" in printed
    assert printed.splitlines()[1].split()[:3] == ["birds", "fault", "1"]


def test_fault_that_only_a_pass_can_find_is_shown(sqlite_site):
    sqlite_site.source.execute("CREATE TABLE twins (id int)", "INSERT INTO twins VALUES (1), (1)")
    failure = sqlite_site.configure('[tables.twins]\npk = ["id"]').run("rescan", code=3)

    assert status(sqlite_site, code=1)["tables"][0]["fault"] in failure.stderr


def test_unreachable_source_is_one_problem_and_shows_no_password(sqlite_site):
    sqlite_site.source.url = f"postgresql://app:hunter2@127.0.0.1:{free_port()}/shop"
    sqlite_site.configure("[tables.birds]\n[tables.nests]")

    report = status(sqlite_site, code=1)

    assert (report["source_reachable"], len(report["problems"])) == (False, 1)
    assert [table["state"] for table in report["tables"]] == ["fault", "fault"]
    assert "hunter2" not in str(report)


def test_names_cannot_drive_the_terminal(sqlite_site):
    name = "\x1b[2J\x9b[red]a\nb"
    with_birds(sqlite_site).key("--owner", "nest=\x1b]0;x\x07", name=name)

    printed, as_json = sqlite_site.run("status").stdout, sqlite_site.run("status", "--json").stdout

    assert r"\x1b[2J\x9b[red]a\nb" in printed
    assert (printed + as_json).replace("\n", "").isprintable()
    assert json.loads(as_json)["keys"][0]["name"] == name
