"""`gapless load` as a process."""

import os
import pty
import subprocess
from contextlib import contextmanager, suppress

import pytest

from support.gate import Gate
from support.site import eventually, kill


def export(site, ids, rent=10):
    (site.folder / "units.csv").write_text("id,rent\n" + "".join(f"{n},{rent}\n" for n in ids))


def test_it_reports_the_difference_and_says_when_the_table_will_not_be_served(sqlite_site):
    site = sqlite_site.configure("")
    export(site, [1, 2])
    site.run("load", "units.csv", "units", "--pk", "id")
    export(site, [2, 3, 4], rent=11)

    done = site.run("load", "units.csv", "units")

    assert done.stdout == "units: 2 added, 1 changed, 1 removed; 3 in all\n"
    assert "will not be served" in done.stderr


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["absent.csv", "t"], "no file"),
        (["units.csv", "_gapless_t"], "cannot be the name"),
        (["units.csv", "units"], "--pk"),
        (["units.csv", "t", "--type", "rent"], "COL=TYPE"),
        (["units.csv", "t", "--type", "rent=intger"], "Did you mean 'integer'"),
        (["units.csv", "t", "--encoding", "base64"], "--encoding"),
        (["units.csv", "t", "--delimiter", "::"], "--delimiter"),
        (["units.csv", "t", "--decimal", "x"], "--decimal"),
        (["units.csv", "t", "--date-format", "DD/MM/YYYY"], "%d/%m/%Y"),
        (["units.csv", "t", "--skip", "-1"], "--skip"),
        (["units.csv", "t", "--sheet", "July"], "does not apply"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_bad_usage_exits_2_with_the_way_out(sqlite_site, args, named):
    export(sqlite_site.configure("[tables.units.watermark]"), [1])

    assert named in sqlite_site.run("load", *args, code=2).stderr


def test_a_file_cannot_drive_the_terminal(sqlite_site):
    (sqlite_site.folder / "\x1b[2J.csv").write_text("id,\x1b[31m\n1,\x1b[0m\n1,x\n")

    message = sqlite_site.configure("").run("load", "\x1b[2J.csv", "t", "--pk", "id", code=3).stderr

    assert "line 3" in message and "\x1b" not in message


def test_a_terminal_sees_progress(sqlite_site):
    export(sqlite_site.configure(""), range(100))
    sqlite_site.env["TERM"] = "xterm"
    screen, terminal = pty.openpty()
    process = sqlite_site.spawn("load", "units.csv", "units", stdout=subprocess.DEVNULL, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as output:  # Linux ends a terminal with an error
        while piece := output.read(4096):
            shown += piece

    assert process.wait() == 0 and b"100 rows" in shown


@contextmanager
def stalling_inserts(source):
    """The load's last step, which follows its deletes and updates, hangs. Yields a function that waits for that."""
    if source.engine == "postgres":
        gate = Gate(source)
        source.execute(
            "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM gate(); RETURN NULL; END$$",
            "CREATE TRIGGER stall AFTER INSERT ON units EXECUTE FUNCTION stall()",
        )
        yield gate.wait_for_a_statement
        gate.open()
        source.execute("DROP TRIGGER stall ON units")
        return

    def has_spilled():
        assert os.path.exists(log := f"{source.url}-wal") and os.path.getsize(log) > 1_000_000

    source.execute(
        "CREATE TABLE ballast (bytes)",  # more than the page cache holds, so that uncommitted pages reach the log
        """CREATE TRIGGER stall AFTER INSERT ON units BEGIN
            INSERT INTO ballast VALUES (zeroblob(80000000));
            SELECT count(*) FROM units a, units b, units c, units d, units e;
        END""",
    )
    yield lambda: eventually(has_spilled)
    source.execute("DROP TRIGGER stall")


def test_kill_9_in_the_middle_of_writing_leaves_the_old_rows(site):
    export(site.configure(""), range(200))
    site.run("load", "units.csv", "units", "--pk", "id")
    export(site, range(1, 201), rent=11)

    with stalling_inserts(site.source) as wait_for_the_insert:
        process = site.spawn("load", "units.csv", "units")
        try:
            wait_for_the_insert()
        finally:
            kill(process)

    assert site.source.query("SELECT * FROM units ORDER BY id") == [(n, 10) for n in range(200)]
    assert "1 added, 199 changed, 1 removed" in site.run("load", "units.csv", "units").stdout


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('pk =\xa0"id"', "U+00A0 (no-break space)"),
        ('\u200bpk = "id"', "U+200B (zero width space)"),
        ("pk = \u201cid\u201d", "U+201C (left double quotation mark)"),
        ('pk = "id\u201d', "U+201D (right double quotation mark)"),
        ("pk = 'id\u2019", "U+2019 (right single quotation mark)"),
    ],
)
def test_a_character_that_only_looks_like_tomls_is_named(sqlite_load, line, named):
    sqlite_load.configure(f"[tables.units.load]\n{line}\n")

    assert f"Line 3 has the character {named}" in sqlite_load.refusal("id\n1\n")
