"""What is particular to MySQL, on both of its servers. The shared tests run on MariaDB alone."""

import uuid

import pytest

from support.database import Database


@pytest.fixture(params=["mariadb", "mysql"])
def source(request, make_database):
    return make_database(request.param)


@pytest.fixture
def user(source):
    """Makes a user with these grants, and returns the source as that user sees it."""

    def make(*grants, login=""):
        name, database = f"u{uuid.uuid4().hex[:12]}", source.url.rpartition("/")[2]
        source.server.admin(f"CREATE USER {name}@'127.0.0.1' {login}")
        for grant in grants:
            source.server.admin(f"GRANT {grant} TO {name}@'127.0.0.1'", database)
        made = Database(source.server.url(database, name))
        made.name = name
        return made

    return make
