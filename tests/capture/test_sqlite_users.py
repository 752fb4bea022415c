"""Gapless under a Unix user of its own never locks the application out of its SQLite file."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.database import Database

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")

APP, GAPLESS, SHARED = 61001, 61002, 61003

# It imports first, since the other users may not be able to read this Python.
AS_USER = """
import os, sqlite3, sys, pwd
from gapless.errors import ConfigError
from gapless.source import open_source, sqlite
user, path = int(sys.argv[1]), sys.argv[2]
os.setgroups([{shared}]); os.setgid(user); os.setuid(user)
{then}
"""
HOLD_OPEN = """
try:
    (source := open_source(path)).relations()
    print("opened", flush=True)
    sys.stdin.read()
except ConfigError as error:
    print(error)
"""
WRITE = "sqlite3.connect(path, isolation_level=None).execute('INSERT INTO birds VALUES (1)')"


def as_user(user, path, then):
    return [sys.executable, "-c", AS_USER.format(shared=SHARED, then=then), str(user), path]


@pytest.mark.parametrize(
    ("user", "folder_mode", "file_mode", "opens"),
    [
        pytest.param(APP, 0o700, 0o600, True, id="the same user"),
        pytest.param(0, 0o700, 0o600, True, id="root"),
        pytest.param(GAPLESS, 0o2770, 0o660, True, id="a group that new files inherit"),
        pytest.param(GAPLESS, 0o770, 0o660, False, id="a group that they do not"),
        pytest.param(GAPLESS, 0o2770, 0o640, False, id="a group that only reads"),
    ],
)
def test_the_application_can_write_although_gapless_came_first(user, folder_mode, file_mode, opens):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "app.db")
        Database(path).execute("PRAGMA journal_mode = WAL", "CREATE TABLE birds (id integer PRIMARY KEY)")
        for made, mode in ((path, file_mode), (path.parent, folder_mode)):
            os.chown(made, APP, SHARED)
            made.chmod(mode)

        command = as_user(user, path, HOLD_OPEN)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as gapless:
            said = gapless.stdout.readline()
            subprocess.run(as_user(APP, path, WRITE), check=True, timeout=30)

    assert ("opened\n" if opens else "Run Gapless as that user") in said
