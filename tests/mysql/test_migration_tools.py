"""`install --sql` from Django and Alembic. Each runs in a process of its own, as it does for a user."""

import subprocess
import sys

import pytest

from gapless.config.spec import Spec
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
def test_the_script_runs_from_a_migration_as_the_manual_says(source, rig, tool):
    source.execute('CREATE TABLE birds (id timestamp DEFAULT \'2000-01-01\', "100%" integer, PRIMARY KEY (id, "100%"))')
    rig.start('[tables.birds]\npoll = "1h"')
    gapless, spec = rig.sequencer.site.source, Spec(table="birds")
    statements = gapless.install_script([spec], None).split("//\n")[1:-1]

    given = f"from urllib.parse import urlsplit\nurl, STATEMENTS = urlsplit({source.url!r}), {statements!r}"
    subprocess.run([sys.executable, "-c", given + tool], check=True, timeout=100)
    assert gapless.is_installed(spec)
