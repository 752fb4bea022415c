"""`gapless mirror` and `gapless verify` as processes, against another vendor's server."""

import json
import os
import pty
import subprocess
import threading
import time
from contextlib import suppress

import duckdb
import pytest

from gapless import ConfigError, mirror
from support.site import eventually, kill
from support.vendor import Answer


@pytest.fixture
def command(vendor):
    vendor.put({"id": 1, "name": "wren"}, {"id": 2, "name": "rook"})
    return "mirror", f"{vendor.url}/items", "copy.db", "--style", "watermark"


def test_a_run_is_summed_up_in_words_or_json(sqlite_site, vendor, command):
    assert sqlite_site.run(*command).stdout == "items: 2 added, 0 changed, 0 removed (created)\n"
    vendor.delete(1)

    summary = json.loads(sqlite_site.run(*command, "--json").stdout)

    counts = {"added": 0, "changed": 0, "removed": 1}
    assert summary == {
        **counts,
        "tables": [{"name": "items", "status": "current", **counts, "error": None, "columns": []}],
    }


def test_verify_prints_the_keys_and_exits_1_until_repaired(sqlite_site, sqlite_copy, command):
    sqlite_site.run(*command)
    sqlite_copy.execute("UPDATE items SET name = 'owl' WHERE id = 2")

    assert sqlite_site.run("verify", *command[1:3], code=1).stdout == "items: different id=2\nitems: 1 row wrong\n"
    assert sqlite_site.run("verify", *command[1:3], "--repair").stdout.endswith("items: 1 row repaired\n")


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Answer({"detail": "Slow \x1b[2J down"}, 429, {"Retry-After": 3600}), 75),
        (Answer({"detail": "\x1b[2J"}, 403), 3),
    ],
)
def test_the_exit_code_says_whether_to_try_again(sqlite_site, vendor, command, answer, code):
    vendor.script.append(answer)

    complaint = sqlite_site.run(*command, code=code).stderr

    assert complaint.startswith("Error: Table 'items': ") and complaint.count("\n") == 1 and "\x1b" not in complaint


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"url": "example.com"}, "URL is malformed"),
        ({"url": "http://me:hunter2@127.0.0.1/"}, "user name or password"),
        ({"style": "watermarks"}, "Did you mean 'watermark'"),
        ({"style": "position"}, "--list-url"),
        ({"style": "tables", "pk": "id"}, "--pk is only for"),
        ({"style": "tables", "tables": "item"}, "Did you mean 'items'"),
        ({"style": "watermark", "tables": ["a", "b"]}, "copies one table"),
        ({"style": "watermark", "tables": "_gapless_mirror"}, "cannot have that name"),
        ({"dest": "mysql://me:hunter2@127.0.0.1/shop"}, "cannot be a destination"),
        *(
            ({"dest": name}, r"cannot be a destination.*\.sqlite3")
            for name in ("out.parquet", "md:db", "md:a.db", "x.ddb")
        ),
        ({"dest": "no/such/folder/copy.db"}, "folder .* does not exist"),
        ({"api_key": "hunter2\nagain"}, "characters that HTTP cannot carry"),
        ({}, "404.*name a --style"),
    ],
)
def test_a_bad_argument_is_explained_without_its_secret(vendor, sqlite_copy, arguments, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        mirror(**{"url": vendor.url, "dest": sqlite_copy.url, **arguments})

    assert "hunter2" not in str(refusal.value)


def test_a_copy_goes_on_whatever_its_file_is_called(sqlite_site, command):
    sqlite_site.run(*command)
    (sqlite_site.folder / "copy.db").rename(sqlite_site.folder / "copy.data")

    assert sqlite_site.run(*command[:2], "copy.data", *command[3:]).stdout == "items: 0 added, 0 changed, 0 removed\n"


def test_a_mirror_killed_in_mid_run_leaves_the_last_run_and_no_lock(sqlite_site, vendor, copy, command, sync):
    sync(copy)
    vendor.page_size = 1
    vendor.put(*({"id": number, "name": "new"} for number in range(1, 5)))
    stalled = threading.Event()
    vendor.script += [None, None, None, lambda asked: (stalled.set(), vendor.closing.wait(30))]

    process = sqlite_site.spawn(*command[:2], copy.url, *command[3:], key="first-secret")
    reached = stalled.wait(60)
    kill(process)

    def sessions_are_gone():  # PostgreSQL notices a moment later
        assert not copy.query(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )

    assert reached
    if copy.engine == "postgres":
        eventually(sessions_are_gone)
    assert copy.query("SELECT name FROM items ORDER BY id") == [("wren",), ("rook",)]
    assert sync(copy) == (2, 2, 0)


def test_follow_spreads_what_is_left_of_the_rate_limit(sqlite_site, vendor, command, request):
    vendor.headers = {"X-RateLimit-Remaining": 2, "X-RateLimit-Reset": vendor.now + 3000}
    process = sqlite_site.spawn(*command, "--follow", stdout=subprocess.PIPE)
    request.addfinalizer(lambda: kill(process))

    assert process.stdout.readline().startswith("items: 2 added")
    time.sleep(6)  # longer than the usual pause between rounds
    process.terminate()

    assert (len(vendor.asked), process.wait(30)) == (1, 0)


def test_follow_outlives_an_outage_and_frees_a_duckdb_file(sqlite_site, vendor, make_database, command, request):
    copy = make_database("duckdb")
    vendor.script += [Answer(b"", 503)] * 4
    process = sqlite_site.spawn(*command[:2], copy.url, *command[3:], "--follow", stdout=subprocess.PIPE)
    request.addfinalizer(lambda: kill(process))

    assert "(failed)" in process.stdout.readline()
    assert "2 added" in process.stdout.readline()

    def is_free():  # the mirror takes the file again for each of its rounds
        try:
            assert copy.query("SELECT count(*) FROM items") == [(2,)]
        except duckdb.IOException as error:
            raise AssertionError from error

    eventually(is_free)


def test_a_long_run_shows_progress_on_a_terminal(sqlite_site, vendor, command):
    vendor.page_size = 1500
    vendor.put(*({"id": number} for number in range(1, 3001)))
    sqlite_site.env["TERM"] = "xterm"
    screen, terminal = pty.openpty()
    process = sqlite_site.spawn(*command, "--table", "[/odd]", stderr=terminal, stdout=subprocess.DEVNULL)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, suppress(OSError):
        while chunk := output.read(4096):
            shown += chunk

    assert process.wait() == 0
    assert b"[/odd]" in shown and b"3,000 rows" in shown
