import pytest

from support.fleet import Fleet


@pytest.fixture
def make_fleet(make_database, tmp_path):
    """By default, source and store share one new database."""
    made = []

    def make(source=None, store=None):
        source = source or make_database("postgres").url
        made.append(Fleet(tmp_path, source, store or source))
        return made[-1]

    yield make
    for fleet in made:
        fleet.close()
