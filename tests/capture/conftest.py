import uuid
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest

from support.database import Database


class SameLibrary(Database):
    """Two copies of SQLite in one process cannot see each other's locks, so here the application uses ours."""

    def connect(self):
        db = apsw.Connection(self.url)
        db.set_busy_timeout(20_000)
        return db


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def source(request, make_database):
    made = make_database(request.param)
    return SameLibrary(made.url) if made.engine == "sqlite" else made


@pytest.fixture
def threads(rig):
    with ThreadPoolExecutor() as made:
        yield made


@pytest.fixture
def as_superuser(source, cluster):
    return lambda statement: cluster.admin(statement, source.url.rpartition("/")[2])


@pytest.fixture
def role(source, as_superuser):
    """Makes a role, and returns the source as that role sees it."""

    def make(*grants, name=None):
        name = name or f"r{uuid.uuid4().hex[:12]}"
        as_superuser(f"DROP ROLE IF EXISTS {name}; CREATE ROLE {name} LOGIN")
        for grant in grants:
            as_superuser(f"GRANT {grant.format(database=source.url.rpartition('/')[2])} TO {name}")
        return Database(source.url.replace("//app@", f"//{name}@"))

    return make
