"""Each test begins with a site that the first release has set up and is serving."""

from contextlib import ExitStack, closing

import pytest

from support.site import Site

SETTINGS = """
[tables.accounts]
owner_column = "company_id"
hidden = ["iban"]
filters = ["label"]
[tables.accounts.watermark]

[tables.entries]
owner_column = "account_id.company_id"
[tables.entries.position]

[tables.rates]
shared = true
"""


@pytest.fixture
def old_site(release, make_database, tmp_path):
    def start(source, store):
        database = make_database(source)
        database.execute(
            "CREATE TABLE accounts (id integer PRIMARY KEY, company_id integer, label text, iban text)",
            "INSERT INTO accounts VALUES " + ", ".join(f"({n}, {7 + n % 2}, '{n}% é', 'secret')" for n in range(1, 41)),
            "CREATE TABLE entries (id integer PRIMARY KEY, account_id integer REFERENCES accounts, cents integer)",
            "INSERT INTO entries VALUES (1, 2, 100), (2, 2, 200), (3, 4, 300), (4, 1, 400)",
            "CREATE TABLE rates (code text PRIMARY KEY, rate numeric)",
            "INSERT INTO rates VALUES ('EUR', 1.5), ('GBP', 2.5)",
        )
        location = make_database("postgres").url if store == "postgres" else "gapless-store"
        site = stack.enter_context(closing(Site(tmp_path, database, location)))
        site.command = release
        return site.configure(SETTINGS).start()

    with ExitStack() as stack:
        yield start
