"""One checker for each guarantee. Each allows for the limits in docs/guarantees.md, and for nothing else."""

import operator
import time
from collections import Counter, deque
from itertools import islice
from typing import NamedTuple

from torture.clock import DAY
from torture.deployment import RETENTION, SNAPSHOT_TTL
from torture.history import EVERYONE, MEMBER, TABLES, History, lasting
from torture.writes import SECRET

GUARANTEES = tuple(f"G{n}" for n in range(1, 9))
RECOVERY = 60  # seconds that we give Gapless to recover. It takes one or two, on a machine with nothing else to do.
_ROUNDING = 3  # a quiet horizon moves once a second, a watermark is whole seconds, and an expiry rounds up


class ViolationError(AssertionError):
    def __init__(self, guarantee, message):
        super().__init__(f"{guarantee}: {message}")
        self.guarantee = guarantee


class Moment(NamedTuple):
    """When an answer was given. It must show a state from `earliest` to `latest`, which only G2's limits part."""

    earliest: int
    latest: int
    time: float  # monotonic, and no later than its horizon was set
    gained: float  # see Clock
    forward: int
    expiries: int
    out_of_reach: bool = False
    said_stale: bool = False
    mixed: bool = False  # stale, for a member that has just joined or left: see the limits of G1


def _difference(held, true):
    wrong = sorted(id_ for id_ in held.keys() | true.keys() if held.get(id_) != true.get(id_))
    return "".join(f"\n  {id_}: has {held.get(id_)}, and not {true.get(id_)}" for id_ in wrong[:5])


class Judge:
    def __init__(self, clock, enforced=GUARANTEES, lateness=0):
        """`lateness` is the seconds by which a fresh answer may be behind, under the top-level `poll`."""
        self.lateness = lateness
        self.history = History()
        self.tally = Counter()
        self.journal = deque(maxlen=60)
        self.out_of_reach = set()  # tables that are locked, gone, or wait for a lock to have their capture repaired
        self.expiries = 0
        self._clock, self._enforced = clock, enforced
        self._last_pass = dict.fromkeys(TABLES, Moment(0, 0, 0, 0, 0, 0))

    def note(self, event):
        self.journal.append(f"{time.strftime('%X')} state {self.history.latest}: {event}"[:240])

    def _require(self, guarantee, holds, complaint):
        self.tally[f"{guarantee} checks"] += 1
        if not holds and guarantee in self._enforced:
            raise ViolationError(guarantee, complaint())

    def moment(self, table, asked, *, said_stale, reader=EVERYONE, last_fresh=0):
        """Of the answer, just received, to a request sent at `asked`. Only one that says so may be stale.

        `last_fresh` is the state in which that client was last up to date.
        """
        if not said_stale:
            return self.now(asked)
        latest, out_of_reach = self.history.latest, table in self.out_of_reach
        if reader == MEMBER:  # who reads no further than its memberships are known, whatever the table's passes
            self.was_put_off()
            mixed = self.history.has_joined_or_left(after=last_fresh)
            return Moment(0, latest, 0, 0, 0, self.expiries, out_of_reach, said_stale=True, mixed=mixed)
        last = self._last_pass[table]
        return last._replace(latest=latest, expiries=self.expiries, out_of_reach=out_of_reach, said_stale=True)

    def now(self, asked):
        return self._exactly(self.history.latest, asked)._replace(earliest=self.due(asked))

    def due(self, asked):
        """The state that a fresh answer must have reached."""
        return self.history.at(asked - self.lateness) if self.lateness else self.history.latest

    def last_seen_passes(self):
        """A sync does not move an idle table's horizon, so its checkpoints may be as old as these."""
        return dict(self._last_pass)

    def _exactly(self, state, asked):
        return Moment(state, state, asked, self._clock.gained, self._clock.forward, self.expiries)

    def saw_whole(self, table, rows, asked):
        """If these are the table's present rows, and new, a pass has just ended."""
        known, state = self._last_pass[table].latest, self.history.latest + 1
        # They prove only the first state that had them: a move between owners does not show in an entry.
        while state > known and rows == self.history.view(table, EVERYONE, state - 1):
            state -= 1
        if known < state <= self.history.latest:
            self._last_pass[table] = self._exactly(state, asked)

    def _state_of(self, client, rows, moment, shape=dict):
        """The last state up to a moment in which a client's rows were these, or None."""
        rows = {id_: shape(row) for id_, row in rows.items()}
        for state in range(moment.latest, max(0, moment.earliest - 100) - 1, -1):
            if rows == {id_: shape(row) for id_, row in self.history.view(client.table, client.reader, state).items()}:
                return state
        return None

    def _complaint(self, client, rows, moment, what):
        true = self.history.view(client.table, client.reader, moment.latest)
        return lambda: f"{client} {what}, at {moment}:{_difference(rows, true)}"

    def answered(self, client, response, *statuses):
        self._require("G1", response.status_code in statuses, lambda: f"{client} was told {response.text}")

    def no_gaps(self, client, moment):
        """G1. A client that has been told of everything holds the rows of a state of the source."""
        if moment.mixed:
            return
        state = self._state_of(client, client.rows, moment)
        self._require("G1", state is not None, self._complaint(client, client.rows, moment, "has caught up wrongly"))
        self._fresh(client, client.rows, moment, state)
        client.fresh = max(client.fresh, moment.earliest)

    def _fresh(self, client, rows, moment, state):
        """G2. And that state has every write committed before the request."""
        if state is not None:
            self._require("G2", state >= moment.earliest, self._complaint(client, rows, moment, f"saw state {state}"))
            self.tally["stale while out of reach" if moment.out_of_reach else "stale after 2 s"] += (
                moment.said_stale and state < moment.latest
            )

    def was_put_off(self):
        """G2. A client was told that a table is behind, which `seldom_slow` allows only now and then."""
        self.tally["stale while out of reach" if self.out_of_reach else "stale after 2 s"] += 1

    def seldom_slow(self):
        """G2. A slow pass is an excuse for an answer now and then, or a server that is never fresh would pass."""
        slow, judged = self.tally["stale after 2 s"], self.tally["G2 checks"]
        self._require("G2", slow <= judged / 10, lambda: f"{slow} of {judged} answers were stale")

    def fresh_page(self, client, rows, moment):
        state = self._state_of(client, rows, moment)
        self._require("G3", state is not None, self._complaint(client, rows, moment, "got a page of no one state"))
        self._fresh(client, rows, moment, state)

    def fresh_row(self, client, id_, row, moment):
        views = (self.history.view(client.table, client.reader, n) for n in range(moment.earliest, moment.latest + 1))
        holds = any(view.get(id_) == row for view in views)
        self._require("G2", holds, lambda: f"{client} read row {id_} as {row}, at {moment}")

    def _outlasted_snapshot(self, began):
        elapsed = time.monotonic() - began.time + self._clock.forward - began.forward
        return elapsed > SNAPSHOT_TTL - 1 or began.expiries != self.expiries

    def one_instant(self, client, rows, began, *, always=False):
        """G3. A run shows the state at its first page. A column that is dropped meanwhile leaves that state too."""
        shown = began.earliest if self.lateness else began.latest
        if began.mixed or (self.history.has_left(client.reader, shown) and not always):
            self.tally["runs in which a member left"] += not began.mixed
            return
        if self._outlasted_snapshot(began) and not always:
            self.tally["runs that outlasted snapshot_ttl"] += 1
            return
        shape = lasting if self.history.reshaped(client.table, began.earliest) else dict
        state = self._state_of(client, rows, began, shape)
        self._require("G3", state is not None, self._complaint(client, rows, began, "had a run of no one state"))
        self._fresh(client, rows, began, state)

    def same_instant(self, client, tables, earliest, *, keeps_old_columns=False):
        """G3. All of a sync client's tables equal the source at one commit. G2. That is `earliest` or a later one."""

        def held_and_true(table, state):
            wanted = client.filters.get(table, {}).items()
            true = {
                id_: row for id_, row in self.history.view(table, client.reader, state).items() if wanted <= row.items()
            }
            shape = lasting if keeps_old_columns or self.history.reshaped(table, state) else dict
            return [{id_: shape(row) for id_, row in rows.items()} for rows in (tables[table], true)]

        def states(of_tables):
            for state in range(self.history.latest, -1, -1):
                if all(operator.eq(*held_and_true(table, state)) for table in of_tables):
                    yield state

        def complaint():
            matches = {table: list(islice(states([table]), 5)) for table in tables}
            wrong = "".join(_difference(*held_and_true(table, self.history.latest)) for table in tables)
            return (
                f"{client} holds the tables of no one commit. Each alone is that of {matches}. Against the last:{wrong}"
            )

        state = next(states(tables), None)
        self._require("G3", state is not None, complaint)
        self._require("G2", (state or 0) >= earliest, lambda: f"{client} saw state {state} as fresh after {earliest}")
        self.tally["instants of all tables"] += 1

    def _outlasted_retention(self, table, since):
        return time.monotonic() - since.time + self._clock.gained - since.gained + _ROUNDING >= RETENTION[table]

    def needed_restart(self, client, began, checkpoints=None):
        """G3. A run is refused only if it has outlasted its snapshot, or if a member has left an owner meanwhile.

        A sync is also refused if one of the `checkpoints` that it began from has expired since its first page.
        """
        needed = self._outlasted_snapshot(began) or self.history.has_left(client.reader, began.earliest)
        needed |= any(self._outlasted_retention(table, since) for table, since in (checkpoints or {}).items())
        self._require("G3", needed, lambda: f"{client} lost its snapshot of {began}")
        self.tally["runs refused as too old"] += 1

    def only_real_changes(self, client, ids, since, moment):
        """G4. Each row or deletion that is sent has changed since the client's checkpoint."""
        for id_ in ids:
            changed = self.history.changed(client.table, client.reader, id_, since.earliest, moment.latest)
            self._require("G4", changed, lambda id_=id_: f"{client} got row {id_}, unchanged from {since} to {moment}")

    def needed_rebuild(self, client, since, window=None):
        """G5. Only `gapless expire` or old age may cost a client its checkpoint."""
        if window:  # which goes by the clock, where retention goes by the horizon
            aged = self._clock.forward - since.forward >= window
        else:
            aged = self._outlasted_retention(client.table, since)
        needed = aged or since.expiries != self.expiries
        self._require("G5", needed, lambda: f"{client} had to rebuild, with a checkpoint of {since}")
        self.tally["rebuilds, all needed"] += 1

    def heals_itself(self, read):
        """G5. Left alone, Gapless comes to show the source as it is. `read` returns what it shows of a table."""
        self._recovers("G5", read)

    def does_no_harm(self, harm):
        """G6. The application's statements succeed, and serving writes nothing to a SQLite source."""
        self._require("G6", not harm, lambda: harm)

    def owners_apart(self, client, response, rows=(), ids=()):
        """G7. No hidden column, and no id or content that was never the reader's."""
        self._require("G7", SECRET not in response.text, lambda: f"{client} got a hidden column: {response.text}")
        rows = list(rows)
        ids = [*ids, *(row["id"] for row in rows if len(row) == 1)]  # a tombstone that has only its key
        rows = [row for row in rows if len(row) > 1]
        if client.reader == MEMBER and "Gapless-Stale-Since" not in response.headers:
            self.nothing_after_leaving(client, rows, asked=time.monotonic() - response.elapsed.total_seconds())
        for sent in (*rows, *ids):
            seen = self.history.could_see(client.table, client.reader, sent)
            self._require("G7", seen, lambda sent=sent: f"{client} got {sent}, which was never its to see")

    def nothing_after_leaving(self, client, rows, asked):
        """G7. No page, not even a later one of an earlier run, shows a row of a company that the member has left."""
        for row in rows:
            holds = self.history.is_of_a_present_company(client.table, row, since=self.due(asked))
            self._require("G7", holds, lambda row=row: f"{client} got {row}, of a company that it is not in")
            self.tally["rows sent to a member"] += 1

    def own_count(self, client, total, rows):
        """G7. A total counts the reader's rows alone."""
        self._require("G7", total == len(rows), lambda: f"{client} got a total of {total} for {len(rows)} rows")

    def own_change_time(self, client, since, moment):
        """G7. A table's sync time moves for the reader's own rows, for an expiry, or when it is 60 days old."""
        changed = self.history.changed(client.table, client.reader, None, since.earliest, moment.latest)
        renewed = since.expiries != self.expiries or self._clock.forward - since.forward >= 60 * DAY
        self._require("G7", changed or renewed, lambda: f"{client} heard of no change of its own since {since}")

    def crash_safe(self, read):
        """G8. What was killed has lost nothing. `read` returns what it now holds of a table."""
        self._recovers("G8", read)

    def _recovers(self, guarantee, read):
        deadline = time.monotonic() + RECOVERY
        for table in TABLES:
            true = self.history.view(table, EVERYONE)
            while (rows := read(table)) != true and time.monotonic() < deadline:
                time.sleep(0.1)
            complaint = f"{table} is still wrong after {RECOVERY} s:{_difference(rows, true)}"
            self._require(guarantee, rows == true, lambda complaint=complaint: complaint)
