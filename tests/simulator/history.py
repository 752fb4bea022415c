"""Every state that the source has committed, read from it with plain SQL. All answers are judged against this."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from simulator.kernel import kernel
from simulator.world import RAW, TRUE_MEMBERSHIPS


@dataclass(repr=False)
class Span:
    """The states in which something was so, both ends included."""

    first: int
    last: float = math.inf

    def __repr__(self):
        return f"states {self.first} to {self.last}"

    def meets(self, first, last):
        return self.first <= last and first <= self.last

    def has_an_end_in(self, after, upto):
        return after < self.first <= upto or after <= self.last < upto


@dataclass(kw_only=True, repr=False)
class Version(Span):
    id: int
    owner: int
    content: str  # JSON

    def __repr__(self):
        return f"row {self.id} of team {self.owner} in {super().__repr__()}"


_ALWAYS = [Span(0)]


class History:
    """States are numbered from 0."""

    def __init__(self, world):
        self._queries = {name: table.truth for name, table in world.tables.items()}
        self.times = []  # monotonic, of each state
        self._walls = []  # the latest that the wall clock had shown by each commit
        self._rows = {name: [] for name in world.tables}  # in each state, the versions by id
        self._last_read = {}
        self._versions = {name: defaultdict(list) for name in world.tables}  # by id
        self._memberships = defaultdict(list)  # spans, by user and team
        self._pairs = set()

    @property
    def latest(self):
        return len(self.times) - 1

    def record(self, db):
        self.times.append(kernel.now)
        self._walls.append(max(kernel.wall, kernel.latest_wall))
        for table, query in self._queries.items():
            states, read = self._rows[table], db.execute(query).fetchall()
            states.append(states[-1] if read == self._last_read.get(table) else self._next_state(table, read))
            self._last_read[table] = read
        pairs = set(db.execute(TRUE_MEMBERSHIPS))
        for pair in pairs - self._pairs:
            self._memberships[pair].append(Span(self.latest))
        for pair in self._pairs - pairs:
            self._memberships[pair][-1].last = self.latest - 1
        self._pairs = pairs

    def _next_state(self, table, read):
        before, now = dict(self._rows[table][-1]) if self.latest else {}, {}
        for id_, owner, content in read:
            if (old := before.get(id_)) and (old.owner, old.content) == (owner, content):
                now[id_] = before.pop(id_)
            else:
                now[id_] = Version(self.latest, id=id_, owner=owner, content=content)
                self._versions[table][id_].append(now[id_])
        for ended in before.values():
            ended.last = self.latest - 1
        return now

    def state_at(self, time):
        return max(0, bisect_left(self.times, time) - 1)

    def state_by_the_clock(self, wall):
        """The last state that was surely committed before the wall clock showed this."""
        return max(0, bisect_left(self._walls, wall) - 1)

    def rows(self, table, state):
        return self._rows[table][state].values()

    def versions(self, table, id_=None):
        """That a row has had, or any row."""
        by_id = self._versions[table]
        return by_id.get(id_, ()) if id_ is not None else [one for versions in by_id.values() for one in versions]

    def access(self, reader, owner):
        """The spans in which a reader could see an owner's rows."""
        if reader.user:
            return self._memberships[reader.user, owner]
        return _ALWAYS if reader == RAW or reader.team == owner else ()

    def had_access(self, reader, owner, first, last):
        """In any of these states."""
        return any(span.meets(first, last) for span in self.access(reader, owner))

    def kept_access(self, reader, owner, first, last):
        """In all of these states."""
        return any(span.first <= first and last <= span.last for span in self.access(reader, owner))
