"""The application's schema, and the writes that it makes.

Each writer keeps to a lane: the ids that leave its number as their remainder. So open transactions never wait for
each other, and one thread can choose the order of their commits. Lanes still meet: any entry may belong to a lasting
account, which another writer moves meanwhile, and any split to any entry. No write depends on what an earlier one
returned, or can fail.

The splits are not served. They are published as children of their entry.
"""

LANES = 4
LASTING_ACCOUNTS, ACCOUNTS, ENTRIES, SPLITS = 8, 20, 48, 40
SECRET = "hush!"  # which no checkpoint can spell by chance

SCHEMA = (
    "CREATE TABLE accounts (id integer PRIMARY KEY, company_id integer, balance integer, note text, secret text)",
    "CREATE TABLE entries (id integer PRIMARY KEY, account_id integer NOT NULL REFERENCES accounts ON DELETE CASCADE,"
    " amount integer, memo text, code integer UNIQUE, secret text, deleted_at text)",
    "CREATE TABLE splits (id integer PRIMARY KEY, entry_id integer, share integer, code integer UNIQUE, secret text)",
    *(f"INSERT INTO splits VALUES ({n}, {n // 2}, {n % 3}, NULL, '{SECRET}')" for n in range(SPLITS // 2)),
    "CREATE TABLE shares (id integer PRIMARY KEY, company_id integer, login text, revoked text)",
    "INSERT INTO shares VALUES (0, 1, 'ann', NULL), (1, 2, 'ann', NULL), (2, 3, 'bob', NULL)",
    *(
        f"INSERT INTO accounts VALUES ({n}, {n % 3 + 1}, 100, 'opened', '{SECRET}')"
        for n in range(LASTING_ACCOUNTS + LANES)
    ),
    *(
        f"INSERT INTO entries VALUES ({n}, {n % LASTING_ACCOUNTS}, {n}, 'opened', NULL, '{SECRET}', NULL)"
        for n in range(ENTRIES // 2)
    ),
)

# Those that leave the entries alone, and so can run while that table is locked.
OF_ACCOUNTS = (
    "INSERT INTO accounts (id, company_id, balance, note, secret) VALUES ({account}, {company}, 0, {text}, {secret})"
    " ON CONFLICT (id) DO UPDATE SET note = excluded.note",
    "UPDATE accounts SET company_id = {company}, note = {text} WHERE id = {account}",
    "UPDATE accounts SET balance = balance - {number} WHERE id = {account};"
    "UPDATE accounts SET balance = balance + {number} WHERE id = {own_lasting}",
    "UPDATE accounts SET secret = {secret}, note = note WHERE {lane}",
    "INSERT INTO shares VALUES ({share}, {company}, {login}, {revoked}) ON CONFLICT (id)"
    " DO UPDATE SET company_id = excluded.company_id, login = excluded.login, revoked = excluded.revoked",
)

_PUT_ENTRY = (
    "INTO entries (id, account_id, amount, memo, code, secret)"
    " SELECT {entry}, id, {number}, {text}, {code}, {secret} FROM accounts WHERE id = {parent}"
)
_UPSERT_ENTRY = f"INSERT {_PUT_ENTRY} ON CONFLICT (id) DO UPDATE SET memo = excluded.memo, deleted_at = NULL"
_PUT_SPLIT = "INTO splits VALUES ({split}, {any_entry}, {number}, {code}, {secret})"
_OF_SPLITS = (
    f"INSERT {_PUT_SPLIT} ON CONFLICT (id) DO UPDATE SET share = excluded.share",
    f"INSERT {_PUT_SPLIT} ON CONFLICT (id) DO UPDATE SET entry_id = excluded.entry_id",
    "DELETE FROM splits WHERE id = {split}",
    "UPDATE splits SET secret = {secret}, share = share WHERE {lane}",
)

_REFILL = (
    "CREATE TEMP TABLE kept AS SELECT * FROM entries WHERE {lane}; DELETE FROM entries WHERE {lane};"
    "INSERT INTO entries SELECT * FROM kept; DROP TABLE kept"
)
_REFILL_BY_ID = (  # MySQL's DELETE would wait for each row that it scans
    "CREATE TEMP TABLE kept AS SELECT * FROM entries WHERE {lane};"
    "DELETE entries FROM kept STRAIGHT_JOIN entries FORCE INDEX (PRIMARY) ON entries.id = kept.id;"
    "INSERT INTO entries SELECT * FROM kept; DROP TEMPORARY TABLE kept"
)

OF_ALL = (
    *OF_ACCOUNTS,
    *_OF_SPLITS,
    *[_UPSERT_ENTRY] * 4,
    "DELETE FROM accounts WHERE id = {passing}",
    "DELETE FROM entries WHERE id = {entry}",
    "DELETE FROM shares WHERE id = {share} AND {number} < 30",
    "UPDATE entries SET deleted_at = {text} WHERE id = {entry}",
    "UPDATE entries SET deleted_at = NULL WHERE id = {entry}",
    "UPDATE entries SET account_id = {lasting}, memo = {text} WHERE id = {entry}",
    "UPDATE entries SET id = {other} WHERE id = {entry} AND NOT EXISTS (SELECT 1 FROM entries WHERE id = {other})",
    "UPDATE entries SET amount = amount + 1 WHERE {lane}",
    "UPDATE entries SET secret = {secret}, amount = amount WHERE {lane}",
    _REFILL,
)

# REPLACE evicts whichever row has the code, and no trigger fires for that one.
_EVICTIONS = ["REPLACE " + put.replace("{code}", "{number} % 3") for put in (_PUT_ENTRY, _PUT_SPLIT)]
# In MySQL, no trigger fires for the entries that these reach.
_CASCADES = [
    "UPDATE accounts SET id = {other_passing} WHERE id = {passing}"
    " AND NOT EXISTS (SELECT 1 FROM accounts WHERE id = {other_passing})",
    "UPDATE entries SET account_id = {passing} WHERE id = {entry}"
    " AND EXISTS (SELECT 1 FROM accounts WHERE id = {passing})",
    "DELETE FROM accounts WHERE id = {passing}",
    "REPLACE INTO accounts (id, company_id, balance, note) VALUES ({passing}, {company}, 0, {text})",
]
BY_ENGINE = {
    "sqlite": (*OF_ALL, *_EVICTIONS),
    "postgres": OF_ALL,
    "mysql": (*(write for write in OF_ALL if write != _REFILL), _REFILL_BY_ID, *_CASCADES * 2),
}
MYSQL_ACTIONS = "ON DELETE CASCADE ON UPDATE CASCADE"


def schema(engine):
    return [part.replace("ON DELETE CASCADE", MYSQL_ACTIONS) for part in SCHEMA] if engine == "mysql" else SCHEMA


def draw(random, templates, lane, engine):
    """The statements of one write."""
    lasting, passing = random.randrange(LASTING_ACCOUNTS), random.randrange(LASTING_ACCOUNTS + lane, ACCOUNTS, LANES)
    if engine == "mysql":  # it would wait for a parent that another lane has written
        lasting = lasting - lasting % LANES + lane
    statements = random.choice(templates).format(
        lane=f"id % {LANES} = {lane}",
        other_passing=random.randrange(LASTING_ACCOUNTS + lane, ACCOUNTS, LANES),
        account=random.randrange(lane, ACCOUNTS, LANES),
        own_lasting=random.randrange(lane, LASTING_ACCOUNTS, LANES),
        lasting=lasting,
        passing=passing,
        parent=random.choice((lasting, lasting, passing)),
        entry=random.randrange(lane, ENTRIES, LANES),
        other=random.randrange(lane, ENTRIES, LANES),
        any_entry=random.randrange(ENTRIES),
        split=random.randrange(lane, SPLITS, LANES),
        company=random.choice((1, 1, 2, 2, 3, "NULL")),
        share=lane,
        login=random.choice(("'ann'", "'ann'", "'ann'", "'bob'")),
        revoked=random.choice(("NULL", "NULL", "NULL", "'yes'")),
        number=random.randrange(1, 100),
        code="NULL",
        text=f"'{random.getrandbits(32):x}'",
        secret=f"'{SECRET} {random.getrandbits(32):x}'",
    )
    return statements.split(";")
