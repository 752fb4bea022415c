"""Every state that the source has committed, read from it with plain SQL. All answers are judged against this."""

import time
from bisect import bisect_right
from collections import defaultdict

TABLES = ("accounts", "entries")
EVERYONE = "raw"
OWNERS = (1, 2)  # two of the three companies
MEMBER = "ann"  # a user, whose companies the table `shares` lists
READERS = (EVERYONE, *OWNERS, MEMBER)
PASSING_COLUMNS = ("colour", "tint")  # which migrations add, rename and drop

_UNPUBLISHED = ("owner", "secret", "updated_at")
_QUERIES = {
    "accounts": "SELECT company_id AS owner, accounts.* FROM accounts",
    "entries": "SELECT company_id AS owner, entries.*, note AS account_note"
    " FROM entries JOIN accounts ON accounts.id = account_id WHERE deleted_at IS NULL",
}
_SHARES = f"SELECT * FROM shares WHERE login = '{MEMBER}' AND company_id IS NOT NULL"


def lasting(row):
    """A row without the columns that come and go."""
    return frozenset((name, repr(value)) for name, value in row.items() if name not in PASSING_COLUMNS)


def _splits(db):
    """The children of each entry."""
    splits = defaultdict(list)
    for entry, id_, share in db.execute("SELECT entry_id, id, share FROM splits ORDER BY share DESC, id").fetchall():
        splits[entry].append({"id": id_, "share": share})
    return splits


def _any_between(states, after, upto):
    return bisect_right(states, upto) > bisect_right(states, after)


class History:
    """States are numbered from 0. A table's state maps each id to the row's owner and published content."""

    def __init__(self):
        self._states = []
        self._times = []  # by which each had been committed
        self._changes = defaultdict(list)  # (table, reader, id or None for any): the states that changed it
        self._shown = defaultdict(set)  # (table, reader): every id and content that it could ever see
        self._companies = []  # the member's, in each state
        self._joined_or_left, self._left = [], []  # the states in which it did
        self._columns = {}
        self._reshaped = {}

    @property
    def latest(self):
        return len(self._states) - 1

    def at(self, when):
        """The last state that had surely been committed by a time."""
        return max(0, bisect_right(self._times, when) - 1)

    def record(self, db, tables=TABLES):
        state = dict(self._states[-1]) if self._states else {}
        splits = _splits(db)
        were = self._companies[-1] if self._companies else set()
        are = {company for _, company, _, revoked in db.execute(_SHARES).fetchall() if not revoked}
        self._companies.append(are)
        for table in tables:
            cursor = db.execute(_QUERIES[table])
            columns = [column[0] for column in cursor.description]
            if columns != self._columns.get(table):
                self._columns[table], self._reshaped[table] = columns, len(self._states)
            before, now = state.get(table, {}), {}
            for values in cursor.fetchall():
                row = {name: value for name, value in zip(columns, values, strict=True) if name not in _UNPUBLISHED}
                if table == "entries":
                    row["splits"] = splits[row["id"]]
                old = before.get(row["id"])
                now[row["id"]] = old if old == (values[0], row) else (values[0], row)
            for id_ in before.keys() | now.keys():
                if before.get(id_) != now.get(id_):
                    self._note_change(table, id_, before.get(id_), now.get(id_))
                    state[table] = now
            state.setdefault(table, now)
        self._note_memberships(state, joined=are - were, left=were - are)
        self._states.append(state)
        self._times.append(time.monotonic())

    def _note_memberships(self, state, joined, left):
        """Joining shows the member a company's rows as they are now. Leaving deletes each that it could have held."""
        number = len(self._states)
        self._joined_or_left += [number] * bool(joined or left)
        self._left += [number] * bool(left)
        for table, rows in state.items():
            arriving = {id_: row for id_, (owner, row) in rows.items() if owner in joined}
            self._shown[table, MEMBER] |= {*arriving, *map(lasting, arriving.values())}
            going = {id_ for company in left for id_ in self._shown[table, company] if isinstance(id_, int)}
            for id_ in (*arriving, *going, *[None] * bool(joined or left)):
                self._changes[table, MEMBER, id_].append(number)

    def _readers(self, version):
        owner = version[0]
        return {EVERYONE, owner, *[MEMBER] * (owner in self._companies[-1])}

    def _note_change(self, table, id_, old, new):
        for reader in {reader for version in (old, new) if version for reader in self._readers(version)}:
            self._changes[table, reader, id_].append(len(self._states))
            self._changes[table, reader, None].append(len(self._states))
        for reader in self._readers(new) if new else ():
            self._shown[table, reader] |= {id_, lasting(new[1])}

    def view(self, table, reader, state=-1):
        """The rows that a reader may see, by id."""
        owners = self._companies[state] if reader == MEMBER else {reader}
        return {id_: row for id_, (owner, row) in self._states[state][table].items() if {EVERYONE, owner} & owners}

    def changed(self, table, reader, id_, after, upto):
        """Whether a row (or, for None, any row) changed for a reader between two states."""
        return _any_between(self._changes[table, reader, id_], after, upto)

    def has_joined_or_left(self, after):
        return _any_between(self._joined_or_left, after, self.latest)

    def has_left(self, reader, after):
        return reader == MEMBER and _any_between(self._left, after, self.latest)

    def could_see(self, table, reader, id_or_row):
        return (lasting(id_or_row) if isinstance(id_or_row, dict) else id_or_row) in self._shown[table, reader]

    def is_of_a_present_company(self, table, row, since):
        return any(self.could_see(table, company, row) for company in set().union(*self._companies[since:]))

    def reshaped(self, table, after):
        return self._reshaped[table] > after
