import datetime as dt
import json
from decimal import Decimal

import pytest

import gapless


class Loader:
    """Loads files into the table `units` of one source, through the Python API."""

    def __init__(self, folder, source):
        self.folder, self.source = folder, source
        self.config = folder / "gapless.toml"
        self.configure("")

    def configure(self, text):
        self.config.write_text(f"source = {json.dumps(self.source.url)}\n{text}")

    def __call__(self, content=None, name="units.csv", table="units", **options):
        """Load this text or these bytes, or with None the file that is already there."""
        if content is not None:
            (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return gapless.load(self.folder / name, table, config=self.config, **options)

    def warnings(self, *args, **options):
        return " ".join(each for each in self(*args, **options).warnings if "will not be served" not in each)

    def refusal(self, *args, **options):
        with pytest.raises(gapless.GaplessError) as refused:
            self(*args, **options)
        return str(refused.value)

    def rows(self, columns="*", table="units"):
        """In the same Python types from either engine."""
        return [tuple(map(_plain, row)) for row in self.source.query(f"SELECT {columns} FROM {table} ORDER BY 1")]

    def column(self, name):
        return [value for _, value in self.rows(f"id, {name}")]


def _plain(value):
    if isinstance(value, dt.datetime) and value.tzinfo:
        return value.astimezone(dt.UTC).isoformat().replace("+00:00", "Z")
    if isinstance(value, dt.date):
        return value.isoformat()
    if isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"))
    return float(value) if isinstance(value, Decimal) else value


@pytest.fixture
def load(source, tmp_path):
    return Loader(tmp_path, source)


@pytest.fixture
def sqlite_load(make_database, tmp_path):
    return Loader(tmp_path, make_database("sqlite"))


@pytest.fixture
def postgres_load(make_database, tmp_path):
    return Loader(tmp_path, make_database("postgres"))
