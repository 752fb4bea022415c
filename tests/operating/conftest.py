import pytest

from support.hosted import Api

SHOP = """
[tables.orders]
category = "operations"
owner_column = "customer"
retention = "40d"
[tables.orders.watermark]
writable = ["note"]
[tables.orders.position]
"""


def _shop(folder, source, store):
    api = Api(folder, source, store)
    api.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, customer text, note text)",
        "INSERT INTO orders VALUES (1, 'acme', 'a'), (2, 'acme', 'b'), (3, 'globex', 'c')",
    )
    api.serve(SHOP)
    api.raw = api.key("operator", raw=True)
    api.acme = api.key(
        "acme", owners={"customer": "acme"}, scopes=["orders:read", "orders:write"], tables=["orders"], rate_limit=100
    )
    return api


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, make_database, tmp_path):
    """A server of two customers' orders in all three styles, with the keys `raw` and `acme`, and a clock to move."""
    store = "store" if request.param == "sqlite" else make_database("postgres").url
    made = _shop(tmp_path, make_database(request.param), store)
    yield made
    made.close()


@pytest.fixture
def sqlite_shop(make_database, tmp_path):
    made = _shop(tmp_path, make_database("sqlite"), "store")
    yield made
    made.close()
