"""G6 with Alembic and Django. Each runs in a process of its own, as it does for a user."""

import subprocess
import sys

import pytest

from support.site import eventually

ALEMBIC = """
import re
import sys
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

url = sys.argv[1]
with_driver = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
engine = sa.create_engine(with_driver if "://" in url else f"sqlite:///{url}")
steps = [
    lambda batch: batch.add_column(sa.Column("legs", sa.Integer, server_default="2")),
    lambda batch: batch.alter_column("name", new_column_name="species", existing_type=sa.Text),
    lambda batch: batch.alter_column("legs", type_=sa.Text, server_default=None),
    lambda batch: batch.alter_column("id", type_=sa.BigInteger, existing_nullable=False),
    lambda batch: batch.drop_column("note"),
]
for n, step in enumerate(steps):
    with engine.begin() as db:
        with Operations(MigrationContext.configure(db)).batch_alter_table("birds") as batch:
            step(batch)
        db.execute(sa.text(f"INSERT INTO birds (id) VALUES ({10 + n})"))

models = sa.MetaData()
key = sa.Column("id", sa.BigInteger, primary_key=True)
sa.Table("birds", models, key, sa.Column("species", sa.Text), sa.Column("legs", sa.Text))
with engine.connect() as db:
    # The setting that docs/migrations.md gives. PostgreSQL needs it only with include_schemas.
    ours = {"include_name": lambda name, type_, parents: not re.match(r"_gapless_|gapless$", name or "")}
    for options in [{}, {"include_schemas": True, **ours}] if db.dialect.name == "postgresql" else [ours]:
        print(compare_metadata(MigrationContext.configure(db, opts=options), models) or "", end="")
"""

DJANGO = """
import sys
from urllib.parse import urlsplit
import django
from django.conf import settings
from django.core.management import call_command

url = urlsplit(sys.argv[1])
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
if url.scheme == "mysql":
    import pymysql
    pymysql.install_as_MySQLdb()
if url.scheme:
    database = {"ENGINE": f"django.db.backends.{url.scheme}", "NAME": url.path[1:]}
    database |= {"USER": url.username, "HOST": url.hostname, "PORT": url.port}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["zoo"])
django.setup()
call_command("migrate", fake_initial=True, verbosity=0)
call_command("makemigrations", check=True, verbosity=0)
"""

DJANGO_APP = {
    "models.py": """
from django.db import models

class Bird(models.Model):
    id = models.BigIntegerField(primary_key=True)
    species = models.TextField(null=True)
    legs = models.TextField(null=True)

    class Meta:
        db_table = "birds"
""",
    "migrations/__init__.py": "",
    "migrations/0001_initial.py": """
from django.db import migrations, models

class Migration(migrations.Migration):
    initial = True
    fields = [("id", models.IntegerField(primary_key=True, serialize=False))]
    fields += [("name", models.TextField(null=True)), ("note", models.TextField(null=True))]
    operations = [migrations.CreateModel("Bird", fields, options={"db_table": "birds"})]
""",
}
DJANGO_STEPS = [
    'AddField("Bird", "legs", models.IntegerField(null=True, default=2))',
    'RenameField("Bird", "name", "species")',
    'AlterField("Bird", "legs", models.TextField(null=True))',
    'AlterField("Bird", "id", models.BigIntegerField(primary_key=True, serialize=False))',
    'RemoveField("Bird", "note")',
]


def write_django_app(folder):
    (folder / "migrations").mkdir(parents=True)
    for name, text in DJANGO_APP.items():
        (folder / name).write_text(text)
    previous = "0001_initial"
    for n, step in enumerate(DJANGO_STEPS):
        (folder / f"migrations/{n + 2:04}.py").write_text(
            "from django.db import migrations, models\n"
            "class Migration(migrations.Migration):\n"
            f"    dependencies = [('zoo', '{previous}')]\n"
            f"    operations = [migrations.{step}, migrations.RunSQL('INSERT INTO birds (id) VALUES ({10 + n})')]\n"
        )
        previous = f"{n + 2:04}"


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("tool", [ALEMBIC, DJANGO], ids=["alembic", "django"])
def test_columns_are_added_renamed_retyped_and_dropped_and_the_tool_finds_nothing_of_ours(
    source, rig, tmp_path, tool, running
):
    source.execute(
        "CREATE TABLE birds (id integer NOT NULL PRIMARY KEY, name text, note text)",
        "INSERT INTO birds VALUES (1, 'wren', 'small')",
    )
    write_django_app(tmp_path / "zoo")
    rig.follow()
    if running:
        rig.sequencer.start()
        rig.sequencer.scheduler.listen(1)  # as for a long poll: it looks at the source all the time
    else:
        rig.stop()

    result = subprocess.run(
        [sys.executable, "-c", tool, source.url], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    source.execute("DELETE FROM birds WHERE id = 10")
    if not running:
        rig.start().sequencer.start()

    def converged():
        assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")

    eventually(converged)
    changes = rig.fetch()
    assert not changes.expired
    assert len(changes.put) == 5
    assert {"id": 1, "species": "wren", "legs": "2"} in changes.put
