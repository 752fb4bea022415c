"""The checkers of the guarantees. Each allows for the limits in the manual, and for nothing else."""

import math
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec

from simulator.kernel import kernel
from simulator.troubles import Kind
from simulator.world import BALLAST_SECONDS, SECRET

POLL_GRACE = 2  # seconds for which a poll may be overdue before its table is called stale
MEMBERS_GRACE = 60  # seconds for which members are served while their memberships cannot be read
RECOVERY = 5  # seconds from the end of a trouble, besides the time that passes take, until answers are fresh again
_ROUNDING = 3  # a quiet horizon moves once a second, a watermark is whole seconds, and an expiry rounds up
_IDLE_LOOK = 1  # seconds for which a commit may stay unread, while no request comes
_PRUNING = 15  # seconds for a version that nothing needs to go


class ViolationError(Exception):
    def __init__(self, guarantee, checker, message):
        super().__init__(f"{guarantee} {checker}: {message}")


class Window(NamedTuple):
    """The states that an answer may show of a table."""

    earliest: int
    latest: int
    mixed: bool  # whether it may join rows and memberships of different states
    stale: bool
    sent: float  # monotonic
    complete_at: float  # the same, and up to then it has every write

    def __str__(self):
        return f"{'stale ' * self.stale}states {self.earliest} to {self.latest}"

    def until(self, later):
        """For a run that may go on to a newer instant."""
        return self._replace(latest=later.latest, mixed=self.mixed or later.mixed, stale=self.stale or later.stale)


def content(row):
    """As the history has it."""
    published = {name: value for name, value in row.items() if name not in ("deleted", "updated_at", "object")}
    return msgspec.json.encode(published, order="sorted").decode()


class Judge:
    """A client has a `reader`, its `tables`, and `filters` for some of those. Its rows are their content by id."""

    def __init__(self, run, ignored):
        self._run, self._world, self._history, self._troubles = run, run.world, run.history, run.troubles
        self._ignored = set(ignored)  # guarantees and checkers
        self._erased = {}  # for each note that must be gone, since when

    def _require(self, guarantee, checker, holds, complaint):
        self._run.tally["checks"] += 1
        if not holds and self._ignored.isdisjoint((guarantee, checker)):
            raise ViolationError(guarantee, checker, complaint())

    def _needs(self, client, tables):
        return {*tables, *(link for table in tables for link in self._world.links_for(client.reader, table))}

    def is_member(self, client, table):
        return bool(self._world.links_for(client.reader, table))

    def _poll_lag(self, table):
        return self._world.polls[table] + POLL_GRACE if table in self._world.polls else 0

    @property
    def _instant_lag(self):
        """How old a fresh answer's instant may be."""
        return self._world.poll and self._world.poll + POLL_GRACE

    @property
    def _links_lag(self):
        return sum(map(self._poll_lag, self._world.links))

    def _work(self, since):
        """Seconds that one pass over each table may have taken since then."""
        spells = self._troubles.since(since, Kind.SLOW)
        return sum(spell.seconds * len(spell.tables) for spell in spells) + BALLAST_SECONDS * bool(self._world.large)

    def recovery(self):
        """Seconds after which a trouble has had its effect, with the passes that were under way."""
        return RECOVERY + 3 * self._work(kernel.now - 30) + max([self._world.poll, *self._world.polls.values()])

    def time_to_heal(self):
        """Seconds from now until every answer must be fresh."""
        troubles = self._troubles.since(0, Kind.SLOW, Kind.BROKEN)
        return max(0, max(trouble.ended for trouble in troubles) + self.recovery() - kernel.now)

    def _was_troubled(self, since, tables, *kinds):
        return bool(self._troubles.since(since - self.recovery(), *kinds, tables=tables))

    def window(self, client, table, answer):
        history, is_member = self._history, self.is_member(client, table)
        lag = sum(map(self._poll_lag, self._needs(client, [table])))
        oldest = lag + self._instant_lag
        earliest, complete = history.state_at(answer.sent - oldest), answer.wall - oldest
        if stale := bool(answer.stale_since):
            earliest = min(earliest, history.state_by_the_clock(answer.stale_since - lag))
            complete = min(complete, answer.stale_since - lag)
            if complete == answer.wall - oldest and earliest < answer.latest:  # the clock has been set back since
                complete = answer.wall - (answer.sent - history.times[earliest])
        mixed = is_member and (stale or lag > 0)
        return Window(earliest, answer.latest, mixed, stale, answer.sent, answer.sent - (answer.wall - complete))

    def stayed_at(self, client, table, answer):
        """The window of a stale sync run that brought nothing. It may be dated by the end of its checkpoint's pass."""
        window = self.window(client, table, answer)
        began = answer.stale_since - self._work(0) - sum(map(self._poll_lag, self._world.polls)) - 1
        return window._replace(earliest=min(window.earliest, self._history.state_by_the_clock(began)))

    def one_table_window(self, client, answer):
        """Unlike sync, the other styles may drop an owner that a member leaves during the request: a limit of G3."""
        window = self.window(client, client.table, answer)
        return window._replace(mixed=window.mixed or self._has_left(client, None, window))

    def _shows(self, client, copy, state, window):
        """Whether a client's tables are those of one state."""
        history, reader = self._history, client.reader
        first, last = (window.earliest, window.latest) if window.mixed else (state, state)
        for table, rows in copy.items():
            true = [row for row in history.rows(table, state) if self._passes_filter(client, table, row[1])]
            held = {  # each with the owners through which the reader may have it
                id_: reasons
                for id_, content, owners in true
                if rows.get(id_) == content
                and (reasons := [owner for owner in owners if history.had_access(reader, owner, first, last)])
            }
            others = rows.keys() - held.keys()
            if not all(window.mixed and self._is_left_over(client, table, id_, rows[id_], window) for id_ in others):
                return False
            missing = {owner for id_, _, owners in true if id_ not in rows for owner in owners}
            if window.mixed:
                missing = {owner for owner in missing if not self._has_left(client, [owner], window)}
            # An owner's rows come all together, or not at all. One that has moved there may be left over from another.
            early = (id_ for id_, reasons in held.items() if missing.issuperset(reasons))
            if not all(window.mixed and self._is_left_over(client, table, id_, rows[id_], window) for id_ in early):
                return False
            if any(history.kept_access(reader, owner, first, last) for owner in missing):
                return False
        return True

    def _is_left_over(self, client, table, id_, row, window):
        """From an owner that a member has just left. Its changes stop at once, but its deletions may be late."""
        return self._has_left(client, {v.owner for v in self._history.versions(table, id_) if v.content == row}, window)

    def _passes_filter(self, client, table, row):
        wanted = client.filters.get(table)
        return not wanted or wanted.items() <= msgspec.json.decode(row).items()

    def _newest_shown(self, client, copy, window):
        return next((n for n in range(window.latest, -1, -1) if self._shows(client, copy, n, window)), None)

    def _explain(self, client, copy, window):
        """When each row that a client holds was true, and which it lacks."""
        history, reader, lines = self._history, client.reader, []
        for table, rows in copy.items():
            lines.append(f"{table} alone is that of state {self._newest_shown(client, {table: rows}, window)}")
            for id_, row in sorted(rows.items()):
                lines.append(f"  has {[one for one in history.versions(table, id_) if one.content == row] or row}")
            absent = (one for one in history.versions(table) if one.id not in rows)
            lines.append(f"  lacks {[one for one in absent if one.meets(window.earliest, window.latest)]}")
        lines += [f"{reader} had {owner} in {history.access(reader, owner)}" for owner in history.owners(reader)]
        return "".join(f"\n  {line}" for line in lines)

    def _is_one_state(self, guarantee, checker, client, copy, window):
        def complaint(what):
            return lambda: f"{client} {what}, in an answer of {window}:{self._explain(client, copy, window)}"

        state = self._newest_shown(client, copy, window)
        self._require(guarantee, checker, state is not None, complaint("holds no state of the source"))
        if state is not None:
            self._require("G2", "fresh", state >= window.earliest, complaint(f"holds state {state}"))
            self.moves_on(client, state, window)

    def answered(self, client, answer, *statuses):
        self._require("G1", "answered", answer.status in statuses, lambda: f"{client} was told {answer.text}")

    def no_gaps(self, client, copy, window):
        """G1. A client that has been told of everything holds a state of the source. G2. It is a fresh one."""
        self._is_one_state("G1", "no_gaps", client, copy, window)

    def fresh_row(self, client, table, id_, row, window):
        """G2, for a read by id. `row` is None if there was none."""
        history, reader = self._history, client.reader

        def shows(state):
            first, last = (window.earliest, window.latest) if window.mixed else (state, state)
            true, owners = next((one[1:] for one in history.rows(table, state) if one[0] == id_), (None, ()))
            if row is None:
                kept = (owner for owner in owners if history.kept_access(reader, owner, first, last))
                return all(self._may_have_lapsed(client, owner, window) for owner in kept)
            return true == row and any(history.had_access(reader, owner, first, last) for owner in owners)

        holds = any(map(shows, range(window.earliest, window.latest + 1)))
        self._require("G2", "fresh_row", holds, lambda: f"{client} read row {id_} as {row}, in {window}")

    def stale_for_a_reason(self, client, tables, answer):
        """G2. Only a table's own trouble makes it stale or unavailable. A routine rescan is none."""
        self._run.tally["stale answers"] += 1
        holds = self._was_troubled(answer.sent, self._needs(client, tables), Kind.SLOW, Kind.BROKEN)
        self._require(
            "G2", "stale_for_a_reason", holds, lambda: f"{client} was put off, with nothing wrong in {tables}"
        )

    def may_have_lost_its_instant(self, client, began):
        """The limits of G3, for a run whose first page had this window."""
        return (
            self._has_left(client, None, began)
            or self._run.clock_moved(began.sent) > self._world.snapshot_ttl - 1
            or self._troubles.since(began.sent, Kind.ERASURE, tables=client.tables)
            or self._may_expire(client, client.tables, began)
            or any(not trouble.tables for trouble in self._troubles.since(began.sent, Kind.BROKEN))
        )

    def one_instant(self, client, copy, window):
        """G3. All that a run brought, in all its tables, is of one state."""
        self._is_one_state("G3", "one_instant", client, copy, window)

    def needed_restart(self, client, began, checkpoints=()):
        """G3. A run is refused only for one of the limits, or because one of its checkpoints has expired."""
        holds = self.may_have_lost_its_instant(client, began) or any(
            self._may_expire(client, client.tables, since) for since in checkpoints
        )
        self._require("G3", "needed_restart", holds, lambda: f"{client} lost its run of {began}")

    def _routes_to(self, client, table, id_, since, window):
        """Each version that the reader may have had in that time, with the spans in which it had that one's owner."""
        history, reader, first, last = self._history, client.reader, since.earliest, window.latest
        rows = (row for row in history.versions(table, id_) if row.meets(first, last))
        return [
            (row, history.access(reader, row.owner))
            for row in rows
            if history.had_access(reader, row.owner, first, last)
        ]

    def _has_changed(self, client, table, id_, since, window):
        """In its content, or in the owners through which the reader has it."""
        return any(
            any(span.has_an_end_in(since.earliest, window.latest) for span in (row, *access))
            or self._may_have_lapsed(client, row.owner, since)
            for row, access in self._routes_to(client, table, id_, since, window)
        )

    def _has_only_gained_owners(self, client, table, id_, since, window):
        """The reader has had it all along, and has lost no way to it."""
        first, last, routes = since.earliest, window.latest, self._routes_to(client, table, id_, since, window)
        return (
            client.reader.kind is not None
            and any(
                row.first <= first and self._history.kept_access(client.reader, row.owner, first, last)
                for row, _ in routes
            )
            and not any(row.last < last or self._has_left(client, [row.owner], since) for row, _ in routes)
        )

    def _has_left(self, client, owners, since):
        """One of these, or with None any owner."""
        return any(
            any(since.earliest <= span.last < math.inf for span in self._history.access(client.reader, owner))
            or self._may_have_lapsed(client, owner, since)
            for owner in (self._history.owners(client.reader) if owners is None else owners)
        )

    def _may_have_lapsed(self, client, owner, since):
        """Where a link is polled, one route's end may be known before another's beginning counts."""
        history, reader = self._history, client.reader
        if not (
            self._world.has_rules and self._links_lag and owner != reader.owner and owner in history.owners(reader)
        ):
            return False
        return any(since.earliest <= span.last < math.inf for span in history.links(reader))

    def only_real_changes(self, client, table, ids, deleted, since, window):
        """G4. Each row or deletion that is sent has changed, for that reader, since its checkpoint.

        A member that leaves is sent a deletion of each row that it could have held, also if it has had that before.
        """
        versions = self._history.versions
        deleted = [id_ for id_ in deleted if not self._has_left(client, {v.owner for v in versions(table, id_)}, since)]
        same = [id_ for id_ in (*ids, *deleted) if not self._has_changed(client, table, id_, since, window)]
        same += [id_ for id_ in ids if self._has_only_gained_owners(client, table, id_, since, window)]
        self._require(
            "G4", "only_real_changes", not same, lambda: f"{client} got {table} {same}, unchanged since {since}"
        )

    def _may_expire(self, client, tables, since):
        issued = since.complete_at
        is_old = self._run.clock_moved(issued - _ROUNDING) >= min(self._world.retention[table] for table in tables)
        return is_old or bool(self._troubles.since(issued, Kind.EXPIRY, tables=tables))

    def needed_rebuild(self, client, table, since):
        """G5. Only `gapless expire`, a restored store or old age may cost a client its checkpoint."""
        holds = self._may_expire(client, [table], since)
        self._require(
            "G5",
            "needed_rebuild",
            holds,
            lambda: f"{client} lost its checkpoint of {table}, from {since.sent:.3f} and of {since}",
        )

    def heals_itself(self, client, has_caught_up):
        """G5 and G8. Once all is quiet, every client gets a fresh answer, whatever broke or was killed before."""
        self._require("G5", "heals_itself", has_caught_up, lambda: f"{client} cannot catch up, though all is quiet")

    def does_no_harm(self, error):
        """G6. The application's statements succeed, without waiting."""
        raise ViolationError("G6", "does_no_harm", f"the application got {error!r}") from error

    def only_repairs_write(self, since):
        """G6. Somebody else has committed to the source since then, which only a change of its schema calls for."""
        holds = self._was_troubled(since, None, Kind.SCHEMA) or (
            self._troubles.since(0, Kind.SCHEMA) and self._was_troubled(since, None, Kind.BROKEN)
        )
        self._require("G6", "only_repairs_write", holds, lambda: "Gapless wrote to a source whose capture was sound")

    def _could_see(self, reader, version):
        """Leaving takes effect at the next poll, if that is how memberships are read."""
        history, first = self._history, version.first
        if lag := self._links_lag + self._instant_lag:
            first = history.state_at(history.times[first] - lag - MEMBERS_GRACE)
        if history.had_access(reader, version.owner, first, version.last):
            return True
        # To leave and join again while the memberships are not being read is to have stayed.
        spans = history.access(reader, version.owner)
        left = max((span.last + 1 for span in spans if span.last < first), default=None)
        back = min((span.first for span in spans if span.first > version.last), default=None)
        if left is None or back is None:
            return False
        unread = self._troubles.since(
            history.times[back] - self.recovery(), Kind.SLOW, Kind.BROKEN, tables=self._world.links
        )
        return any(trouble.began <= history.times[left] + _IDLE_LOOK for trouble in unread)

    def owners_apart(self, client, table, answer, rows=(), ids=()):
        """G7. Each id and content was the reader's to see at some time: not before it joined, nor after it left."""
        history, reader = self._history, client.reader
        self._require("G7", "no_hidden_column", SECRET not in answer.text, lambda: f"{client} got {answer.text}")
        window, rows = self.window(client, table, answer), [(row["id"], content(row)) for row in rows]
        for id_, row in [*rows, *((id_, None) for id_ in ids)]:
            is_bare = row in (None, f'{{"id":{id_}}}')
            versions = [one for one in history.versions(table, id_) if is_bare or one.content == row]
            self._require(
                "G7",
                "owners_apart",
                any(self._could_see(reader, one) for one in versions),
                lambda id_=id_, row=row, versions=versions: f"{client} got {table} {row or id_}, of {versions}",
            )
            if not is_bare:
                self._require(
                    "G7",
                    "nothing_after_leaving",
                    any(history.had_access(reader, one.owner, window.earliest, window.latest) for one in versions),
                    lambda row=row: f"{client} got {table} {row} in {window}, of no owner that it has",
                )
                self._stays_erased(client, table, row, answer)

    def own_count(self, client, total, rows):
        """G7. A total counts the reader's rows alone."""
        self._require("G7", "own_count", total == len(rows), lambda: f"{client} got {total} for {len(rows)} rows")

    def own_change_time(self, client, table, since, window):
        """G7. A table's sync time moves for the reader's own rows and the links of its routes, or for an expiry.

        A change of membership moves it again as it takes effect in a table that was behind.
        """
        history, then = self._history, since.complete_at
        behind = self._troubles.since(then - self.recovery(), Kind.SLOW, Kind.BROKEN)
        polls = sum(map(self._poll_lag, self._world.polls)) + self._instant_lag
        first = history.state_at(min([then, *(trouble.began for trouble in behind)]) - polls)
        spans = history.links(client.reader)
        holds = (
            self._has_changed(client, table, None, since, window)
            or any(span.has_an_end_in(first, window.latest) for span in spans)
            or self._was_troubled(then, [table], Kind.EXPIRY)
        )
        self._require("G7", "own_change_time", holds, lambda: f"{client} heard of no change of its own since {since}")

    def forgets(self, tables, is_in_scope, began):
        """G9. An erasure that began in this state has ended. No file holds a note that only its rows had had."""
        gone, kept = set(), set()
        for table in tables:  # the shapes of one
            versions = self._history.versions(table)
            erased = [one for one in versions if is_in_scope(table, one) and one.last < began]
            for one in versions:  # another owner's copy of the same row goes too
                alike = (other for other in erased if other.content == one.content)
                is_erased = any(other.first <= one.first and one.last <= other.last for other in alike)
                (gone if is_erased else kept).add(msgspec.json.decode(one.content)["note"])
        self._erased |= {(table, note): (began, kernel.now) for table in tables for note in gone - kept}
        for path in sorted(Path("store").iterdir()):
            data = path.read_bytes()
            found = sorted(note for note in gone - kept if note.encode() in data)
            self._require("G9", "forgets", not found, lambda path=path, found=found: f"{path} still holds {found}")

    def store_was_restored(self):
        self._erased.clear()

    def _stays_erased(self, client, table, row, answer):
        """G9. Nor does any later answer, unless the source has had that note again."""
        if self._erased and (erased := self._erased.get((table, note := msgspec.json.decode(row)["note"]))):
            began, ended = erased
            is_back = any(one.last >= began and note in one.content for one in self._history.versions(table))
            self._require("G9", "stays_erased", is_back or answer.sent < ended, lambda: f"{client} got {row}")

    def moves_on(self, client, state, window):
        """G10. What sound tables show is never older than about twice the time that their work takes."""
        if state == window.latest:
            return
        needs = self._needs(client, client.tables)
        missed = self._history.times[state + 1]
        broken = self._troubles.since(missed - self.recovery(), Kind.BROKEN, tables=needs)
        age = window.sent - max([missed, *(trouble.ended + self.recovery() for trouble in broken)])
        # Twice the work, and once more for a worker that has to wait for another's.
        most = 3 * self._work(missed - RECOVERY) + RECOVERY + sum(map(self._poll_lag, needs)) + self._instant_lag
        self._require(
            "G10",
            "moves_on",
            age <= most,
            lambda: f"{client} still lacks commit {state + 1} after {age:.1f} s, where {most:.1f} s would do",
        )

    def stays_small(self):
        """G10. The store has under three versions a row, besides those that a run may need."""
        period = self._world.snapshot_ttl + _PRUNING + 3 * self._work(0)
        if self._troubles.since(kernel.now - period, Kind.BROKEN):
            return
        for table in self._world.tables.keys() - self._world.absent:
            for path in Path("store").glob(f"table-{table}-*.db"):
                with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READONLY)) as db:
                    db.set_busy_timeout(60_000)
                    rows, old = db.execute(
                        "SELECT count(DISTINCT key), count(*) FILTER (WHERE replaced < ?) FROM versions",
                        (self._run.earliest_wall(kernel.now - period) * 1e6,),
                    ).get
                self._require(
                    "G10",
                    "stays_small",
                    old <= 2 * rows,
                    lambda table=table, rows=rows, old=old: f"{table} keeps {old} needless versions of {rows} rows",
                )
