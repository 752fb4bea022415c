"""Every state that the source has committed, read from it with plain SQL. All answers are judged against this."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from simulator.kernel import kernel
from simulator.rules import EVERYONE, routes
from simulator.world import RAW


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
    """A row has one for each of its owners. A public row has only that of EVERYONE."""

    id: int
    owner: str | None  # such as "team_id=1"
    content: str  # JSON

    def __repr__(self):
        return f"row {self.id} of {self.owner} in {super().__repr__()}"


_ALWAYS = [Span(0)]


class History:
    """States are numbered from 0."""

    def __init__(self, world):
        self._queries = {name: table.truth() for name, table in world.tables.items()}
        self._routes_query = routes(world.links.values())
        self.times = []  # monotonic, of each state
        self._walls = []  # the latest that the wall clock had shown by each commit
        self._rows = {name: [] for name in world.tables}  # in each state, the versions by id and then by owner
        self._last_read = {}
        self._versions = {name: defaultdict(list) for name in world.tables}  # by id
        self._memberships = defaultdict(list)  # spans, by caller and owner
        self._links = defaultdict(list)  # spans, by caller, member and owner
        self._routes = set()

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
        before, self._routes = self._routes, set(db.execute(self._routes_query))
        if before != self._routes:
            self._note(self._links, before, self._routes)
            self._note(self._memberships, *({(c, owner) for c, _, owner in one} for one in (before, self._routes)))

    def _note(self, spans, before, now):
        for key in now - before:
            spans[key].append(Span(self.latest))
        for key in before - now:
            spans[key][-1].last = self.latest - 1

    def _next_state(self, table, read):
        rows, now = self._rows[table][-1] if self.latest else {}, {}
        before = {(id_, owner): one for id_, versions in rows.items() for owner, one in versions.items()}
        for id_, content, *owners in read:
            now[id_] = versions = {}
            for owner in [EVERYONE] if EVERYONE in owners else dict.fromkeys(filter(None, owners)) or [None]:
                if (old := before.get((id_, owner))) and old.content == content:
                    versions[owner] = before.pop((id_, owner))
                else:
                    versions[owner] = Version(self.latest, id=id_, owner=owner, content=content)
                    self._versions[table][id_].append(versions[owner])
        for ended in before.values():
            ended.last = self.latest - 1
        return now

    def state_at(self, time):
        return max(0, bisect_left(self.times, time) - 1)

    def state_by_the_clock(self, wall):
        """The last state that was surely committed before the wall clock showed this."""
        return max(0, bisect_left(self._walls, wall) - 1)

    def rows(self, table, state):
        """Each row's id, content and owners."""
        return [(id_, next(iter(by.values())).content, by.keys()) for id_, by in self._rows[table][state].items()]

    def versions(self, table, id_=None):
        """That a row has had, or any row."""
        by_id = self._versions[table]
        return by_id.get(id_, ()) if id_ is not None else [one for versions in by_id.values() for one in versions]

    def access(self, reader, owner):
        """The spans in which a reader could see an owner's rows."""
        if reader == RAW or owner in (reader.owner, EVERYONE):
            return _ALWAYS
        return self._memberships.get((reader.owner, owner), ())

    def owners(self, reader):
        """Those that it has ever been a member of."""
        return sorted(owner for caller, owner in self._memberships if caller == reader.owner)

    def links(self, reader):
        """The spans in which each link has been on one of its routes."""
        return [span for (caller, _, _), spans in self._links.items() if caller == reader.owner for span in spans]

    def had_access(self, reader, owner, first, last):
        """In any of these states."""
        return any(span.meets(first, last) for span in self.access(reader, owner))

    def kept_access(self, reader, owner, first, last):
        """In all of these states."""
        return any(span.first <= first and last <= span.last for span in self.access(reader, owner))
