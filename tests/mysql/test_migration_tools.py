"""Django, Alembic and pt-online-schema-change. Each runs in a process of its own, as it does for a user."""

import shutil
import subprocess
import sys

import pytest

from support.rig import only

DJANGO = """
import django, pymysql
from django.conf import settings
pymysql.install_as_MySQLdb()
database = {"ENGINE": "django.db.backends.mysql", "NAME": url.path[1:], "USER": url.username}
settings.configure(DATABASES={"default": database | {"HOST": url.hostname, "PORT": url.port}})
django.setup()
from django.db import connection, migrations
with connection.schema_editor() as editor:
    migrations.RunSQL(STATEMENTS).database_forwards("zoo", editor, None, None)
"""
ALEMBIC = r"""
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations
with sqlalchemy.create_engine(url._replace(scheme="mysql+pymysql").geturl()).begin() as db:
    for statement in STATEMENTS:
        Operations(MigrationContext.configure(db)).execute(statement.replace(":", r"\:"))
"""


@only("mysql")
@pytest.mark.parametrize("tool", [DJANGO, ALEMBIC], ids=["django", "alembic"])
def test_the_script_runs_from_a_migration_as_the_manual_says(source, site, tool):
    source.execute('CREATE TABLE birds (id timestamp DEFAULT \'2000-01-01\', "100%" integer, PRIMARY KEY (id, "100%"))')
    script = site.configure("[tables.birds]").run("install", "--sql", "--current-user").stdout
    statements = script.split("//\n")[1:-1]

    given = f"from urllib.parse import urlsplit\nurl, STATEMENTS = urlsplit({source.url!r}), {statements!r}"
    subprocess.run([sys.executable, "-c", given + tool], check=True, timeout=100)
    assert site.run("check").stdout == "The configuration fits the source.\n"


def test_pt_online_schema_change_can_preserve_the_triggers(source, rig, require):
    tool = require(shutil.which("pt-online-schema-change"), "It needs Debian's percona-toolkit")
    source.execute(
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        "CREATE TABLE birds (id varchar(9) PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE)",
        "INSERT INTO cages VALUES (1), (2); INSERT INTO birds VALUES ('wren', 1), ('rook', 2)",
    )
    rig.follow()
    address = f"h=127.0.0.1,P={source.server.port},u=root,D={source.url.rpartition('/')[2]}"
    quietly = ["--no-version-check", "--recursion-method=none", "--alter-foreign-keys-method=rebuild_constraints"]
    for table in ("birds", "cages"):
        change = [tool, "--alter=ADD legs integer", "--preserve-triggers", "--execute", f"{address},t={table}"]
        subprocess.run([*change, *quietly], check=True, timeout=100)
    source.execute("INSERT INTO birds VALUES ('kite', 1, 2)")
    rig.sync()
    source.execute("DELETE FROM cages WHERE id = 2", "UPDATE birds SET legs = 1 WHERE id = 'wren'")

    assert not rig.sync().rescanned
    assert rig.rows() == [("kite", 1, 2), ("wren", 1, 1)]
