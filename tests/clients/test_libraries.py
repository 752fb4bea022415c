"""Electric's client, TanStack DB, and the recipes for RxDB and WatermelonDB: the real packages, in Node.js."""

import json
import random
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from support.site import eventually

HERE = Path(__file__).parent
SECRET = "a secret that is long enough for HS256"
SETTINGS = f"""
[auth.jwt]
secret = "{SECRET}"
audience = "mail"
owners = {{ user_id = "sub" }}
scopes = ["*:read"]

[[members]]
table = "shares"
owner_column = "box"
member_column = "user_id"

[tables.boxes]
owner_column = "id"
owner = "box"
position = {{}}

[tables.mail]
owner_column = "box"
filters = ["folder"]
fields.label = {{ parent = "box", columns = ["name"] }}
position = {{}}
"""
FIRST_ID = 2**53 - 10  # from 2^53 on, JavaScript's numbers cannot tell neighbours apart


@pytest.fixture
def folder(require, tmp_path):
    """An app's, with the recipes copied in."""
    require(shutil.which("node") and (HERE / "node_modules").exists(), "These need Node.js, and `make clients`")
    folder = tmp_path / "app"
    shutil.copytree(HERE.parents[1] / "examples/clients", folder)
    for name in ("clients.js", "watermelon_values.js", "package.json"):
        shutil.copy(HERE / name, folder)
    (folder / "node_modules").symlink_to(HERE / "node_modules")
    return folder


@pytest.fixture
def node(site, folder):
    """Sends a command to clients.js, and returns its answer."""
    command, pipe = ["node", "clients.js", site.url, SECRET], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True) as process:
        (watchdog := threading.Timer(400, process.kill)).start()

        def ask(command):
            print(command, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
        watchdog.cancel()
        process.kill()


def write_at_random(source, chance, transactions):
    for _ in range(transactions):
        row, box, folder = FIRST_ID + chance.randrange(40), chance.randint(1, 3), chance.choice(["in", "in", "out"])
        body, delete = f'é "{chance.getrandbits(70)}"', f"DELETE FROM mail WHERE id = {row}"
        unshare = f"DELETE FROM shares WHERE box = {box} AND box > 1"
        choices = [
            *[[delete, f"INSERT INTO mail VALUES ({row}, {box}, '{folder}', '{body}')"]] * 6,
            [delete],
            [f"UPDATE mail SET folder = '{folder}', box = {box} WHERE id = {row}"],
            [f"UPDATE boxes SET name = '{body}' WHERE id = {box}"],
            [unshare, f"INSERT INTO shares SELECT {box}, 5 WHERE {box} > 1"],
            [unshare],
        ]
        source.execute(*chance.choice(choices))


def test_every_client_stays_equal_to_the_source(site, node):
    source, chance = site.source, random.Random(17)
    source.execute(
        "CREATE TABLE boxes (id integer PRIMARY KEY, name text)",
        "CREATE TABLE shares (box integer, user_id integer, PRIMARY KEY (box, user_id))",
        "CREATE TABLE mail (id bigint PRIMARY KEY, box integer REFERENCES boxes (id), folder text, body text)",
        "INSERT INTO boxes VALUES (1, 'own'), (2, 'sales'), (3, 'support')",
        "INSERT INTO shares VALUES (1, 5), (2, 5)",
        "INSERT INTO mail VALUES " + ", ".join(f"({n}, 1, 'in', 'old')" for n in range(1, 21)),
    )
    site.configure(SETTINGS).start()

    def all_are_exact():
        visible = "folder = 'in' AND box IN (SELECT box FROM shares)"
        rows = source.query(f"SELECT m.id, body, name FROM mail m, boxes b WHERE b.id = box AND {visible}")
        for client, copy in node("mail").items():
            assert copy == {str(row): [body, name] for row, body, name in rows}, client
        for client, copy in node("boxes").items():
            assert copy == [str(box) for (box,) in source.query("SELECT box FROM shares ORDER BY box")], client

    node("start")
    for _ in range(3):
        write_at_random(source, chance, 40)
        eventually(all_are_exact)
    assert node("counts")["refused"] >= 4  # each had to get a new token

    # The app is closed and opened again, and then the server is killed. Nobody has to start over.
    node("stop")
    write_at_random(source, chance, 20)
    node("start")
    eventually(all_are_exact)
    site.kill()
    write_at_random(source, chance, 20)
    site.start()
    eventually(all_are_exact)
    assert (node("counts")["reset"], node("counts")["refetched"]) == (2, 0)

    # After an expiry, only a fresh start can show that these rows are gone.
    node("stop")  # or the recipes' pauses between tries would double for as long as these commands take
    site.kill()
    source.execute("DELETE FROM mail WHERE id <= 10")
    site.run("rescan", "mail")
    site.run("expire", "mail")
    site.start()
    node("start")
    write_at_random(source, chance, 20)
    eventually(all_are_exact)
    assert node("counts")["reset"] >= 4 and node("counts")["refetched"] >= 2


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_value_reaches_watermelondb_exactly_or_its_column_is_named(site, folder):
    long = "1234567890.12345678901"
    site.source.execute(
        "CREATE TABLE things (id int PRIMARY KEY, created_at timestamptz, day date, big bigint, long numeric,"
        " price numeric, state int, note text)",
        f"INSERT INTO things VALUES (1, '2026-01-02 03:04:05.678901Z', '1970-01-02', {2**53 + 1}, {long}, 1.10, 2)",
    )
    key = site.configure("[tables.things.position]").start().key("--type", "raw")
    refused = "things.{} cannot hold the value of row 1. Make it {}.".format
    expected = {
        ("created_at", "number"): 1767323045678.901,
        ("day", "number"): 86_400_000,
        ("big", "string"): str(2**53 + 1),
        ("long", "string"): long,
        ("price", "number"): 1.1,
        ("big", "number"): refused("big", "a string column"),
        ("long", "number"): refused("long", "a string column"),
        ("state", "boolean"): refused("state", "a string column"),
        ("note", "string"): refused("note", "optional"),
    }
    columns = json.dumps([{"name": name, "type": kind} for name, kind in expected])

    command = ["node", "watermelon_values.js", site.url, key, columns]
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=120).stdout

    assert dict(zip(expected, json.loads(printed), strict=True)) == expected
