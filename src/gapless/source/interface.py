"""What every source engine offers. Methods block, are thread-safe, and raise only `GaplessError`."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeVar

from gapless.config.spec import Column, Layout, Spec
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.source.layout import require_columns
from gapless.source.plan import Relation
from gapless.source.references import columns_in_when, references_of

T = TypeVar("T")

# A batch of rows ends at about this many bytes, or this many rows.
BATCH_BYTES = 2**21
BATCH_ROWS = 4000

# For when the database finds several rows in a subquery for one parent.
SEVERAL_PARENTS_HINT = "A foreign key may lead to two rows. `gapless check` names those that can."
FAILING_SQL_HINT = "Mend the row, or the field's `sql` or the `deleted_when` that fails on it."


class RejectedChangeError(GaplessError):
    """The database refused a write. Its own message is withheld, since that can quote unpublished columns."""

    def __init__(self) -> None:
        super().__init__("The database refused this change: a value does not fit its column, or breaks a constraint.")


class NotWritableError(ConfigError):
    def __init__(self, table: str, reason: str) -> None:
        super().__init__(
            f"PATCH could not write the `writable` columns of table {table!r}: {reason}.",
            hint="Take them out of `writable`, or serve the table that holds them.",
        )


class UnreadableError(GaplessError):
    """The settings fit a table, but this role cannot see all its rows. Another role may."""

    def __init__(self, table: str, cause: GaplessError) -> None:
        super().__init__(f"This role cannot serve table {table!r}. {cause.message}", hint=cause.hint)


class CaptureBrokenError(GaplessError):
    """A table's triggers or queue are missing, or differ from what we would install. `Source.repair` mends that."""

    def __init__(self, table: str) -> None:
        super().__init__(f"The triggers on table {table!r} are missing or out of date.", hint="Run `gapless install`.")


class SnapshotTooOldError(TryAgainError):
    """This snapshot cannot show the table, but a new one probably can."""

    def __init__(self, table: str) -> None:
        super().__init__(f"Table {table!r} keeps changing its shape; a migration may be under way.")


class RowError(GaplessError):
    """One row's own content keeps it from being published. After a read fails so, the snapshot can still be used."""

    def __init__(self, table: str, problem: str, hint: str) -> None:
        """`problem` goes on from "The row"."""
        super().__init__(f"A row of table {table!r} {problem}.", hint)
        self.problem = problem


class OddKeyError(GaplessError):
    """A row cannot be found again from its published key, as when that is text with bytes that are no characters."""

    def __init__(self, table: str) -> None:
        super().__init__(f"Table {table!r} has a key by which its row cannot be looked up.")


class Watched(NamedTuple):
    """A table, and how far the store has read its queue."""

    spec: Spec
    bookmark: str


class RoleNeeds(NamedTuple):
    """What a role needs in order to serve."""

    role: str
    captured: Sequence[Spec]
    looked_up: Sequence[Spec]  # of which single rows are read, for a PATCH
    writes: Mapping[str, Sequence[str]]  # the writable columns, by table


class Review(NamedTuple):
    """What `check` says of capture, each with its remedy."""

    misfits: list[str]
    warnings: list[str]


class Method(NamedTuple):
    """How a table's changes are being found."""

    name: str  # triggers, log or scan
    why: str | None = None  # if it is not as the settings ask, the reason. It follows "because".
    unread_bytes: int | None = None  # of the log


class Batch(NamedTuple):
    bodies: list[bytes]  # JSON objects
    owners: Sequence[bytes | None]
    may_repeat: bool = False  # whether these rows may have been in an earlier batch

    def only(self, chosen: Sequence[object]) -> "Batch":
        """The rows for which that is true."""
        return Batch([*compress(self.bodies, chosen)], [*compress(self.owners, chosen)], self.may_repeat)


class Taps(NamedTuple):
    """A table and those that its rows are joined to, by number. The table itself is 0."""

    number: int = 1
    signature: str = ""  # as long as this is the same, the same rows make the same objects
    queued: Sequence[int] = ()  # those with entries in the queue
    # If `TableSnapshot.rescan_reason` concerns only joined tables, which they are. The queue tells every other change.
    unwatched: Sequence[int] | None = None
    # The joined tables whose entries say which rows changed, but not what those used to join. Each has its joining
    # columns, as its `joined_table` lays them out.
    by_row: Mapping[int, list[Column]] = {}
    loses_rows: bool = False  # whether the table's deletions leave no entry, so that only `surviving_keys` tells them


class TableSnapshot(Protocol):
    """A table and its queue, at the instant of a `Snapshot`.

    The *queue* says which rows may have changed since a bookmark, whichever kind of capture has found that out.
    """

    layout: Layout
    taps: Taps
    queued: bool  # whether anything is in the queue
    ahead: int  # a horizon that the source has heard of and the store has not: it was restored. Else 0.

    @property
    def rescan_reason(self) -> str | None:
        """If only a rescan can tell what has changed, the reason. It follows "because"."""

    def all_rows(self, skip: int = 0) -> Iterator[Batch]:
        """In any order. But a first read can go on after a crash only if the order is mostly the same each time."""

    def queued_rows(self) -> Iterator[Batch]: ...

    def queued_keys(self) -> Iterator[list[bytes]]:
        """Bodies that hold only the key's fields. It may leave out those that `queued_rows` has given."""

    def surviving_keys(self, expected: int) -> Iterator[list[bytes]] | None:
        """Every key, if rows can go without an entry in the queue, and there are fewer than expected."""

    def can_walk(self) -> bool:
        """Whether an index makes the three methods below cost no more than the keys that they are about."""

    def keys_after(self, position: str, count: int) -> tuple[list[bytes], str]:
        """The next keys in the source's own order, with those of rows that count as deleted; and the position after.

        The first position is empty. There are fewer keys than `count` only at the end of the table.
        """

    def rows_with(self, keys: list[bytes]) -> Iterator[Batch]:
        """The live rows whose keys the source takes for equal to these: 'A' may find 'a'. Raises OddKeyError."""

    def live_keys(self, keys: list[bytes]) -> list[bytes]:
        """The keys of those same rows."""

    def count(self, most: int) -> int:
        """How many live rows there are. It stops counting at `most`."""

    def joined_table(self, tap: int) -> "TableSnapshot":
        """A joined table, as if it were served with the columns that are used.

        Its key is what it is joined by or, if it goes `by_row`, its primary key.
        """

    def narrowed(self, tap: int, values: list[bytes] | None = None) -> "TableSnapshot":
        """The same, with only one tap's entries. Bodies of joining values may replace them. Raises OddKeyError."""

    def bare(self) -> "TableSnapshot":
        """The same, with only each row's key and owner, and no row counted as deleted. So no read raises RowError."""

    def with_deleted(self, *, content: bool) -> "TableSnapshot":
        """The same, with no row counted as deleted. Without `content`, each has only its key and its true readers."""

    def close(self) -> None:
        """Let go of the table, and of any lock on it. The two methods below are for afterwards."""

    def bookmark(self, horizon: int) -> str:
        """What the store must keep for the next pass, once it holds this one's changes."""

    def acknowledge(self, horizon: int) -> None:
        """Let the queue go: the store has committed that bookmark."""


class Snapshot(Protocol):
    """The whole source at one instant, which is fixed when it is opened. One thread at a time uses it."""

    lag: float  # seconds by which that instant is known to be older, on a replica

    def with_work(self, tables: Sequence[Watched]) -> set[str]:
        """The tables that may differ from what the store held at their bookmarks.

        It is quick however many tables there are, and however large.
        """

    def table(self, spec: Spec, bookmark: str) -> TableSnapshot:
        """Open one table at a time. If that or a read of it fails, the others can still be opened."""

    def close(self) -> None: ...


class Describing(Protocol):
    """What the catalog says. Nothing here changes the database."""

    def relations(self) -> dict[str, Relation]:
        """The application's tables and views, under the names that a configuration would use."""

    def relation(self, name: str) -> Relation | None: ...

    def describe(self, spec: Spec) -> Layout:
        """Check a spec against the database, which is left as it is."""

    def index_warnings(self, spec: Spec) -> list[str]:
        """A warning for each of a spec's joins that lacks an index."""

    def misspelled_owner(self, table: Spec, members: Spec) -> bytes | None:
        """An owner in these memberships that the database joins to one that the table spells in another way."""


class Reading(Protocol):
    pulse_interval: float  # seconds between pulses while a request waits

    def pulse(self) -> object:
        """A value that is the same as before only if nothing that bears on a watched table was committed since."""

    def quick_pulse(self) -> object:
        """The pulse, if that can be had without blocking. Otherwise a value that equals no other."""

    def listen(self, specs: Collection[Spec], wake: Callable[[], None]) -> bool:
        """From now on call `wake`, from any thread, at commits to these tables, if the source hears of them.

        Returns whether it will for all that the last round's snapshot lacks. If so, rare pulses are enough.
        """

    def snapshot(self, store_id: str) -> Snapshot: ...


class Capturing(Protocol):
    """What is put in the database to learn of changes. Each spec says which kind it has, and some need nothing."""

    def claim(self, specs: Collection[Spec], store_id: str, *, take_over: bool) -> None:
        """Become the reader of their queues, where those can have only one."""

    def is_installed(self, spec: Spec) -> bool:
        """Whether a table's capture is all there, and up to date."""

    def review(self, specs: Collection[Spec]) -> Review: ...

    def install(self, spec: Spec, store_id: str | None) -> None:
        """Install or repair a table's capture, unless it is sound. With no store, an operator has asked for it."""

    def install_script(self, specs: Sequence[Spec], grant: RoleNeeds | None) -> str:
        """SQL that does as `install` and `grant` would on any database with these tables, and is safe to run twice."""

    def grant(self, grant: RoleNeeds) -> None: ...

    def repair(self, spec: Spec, store_id: str) -> None:
        """Install capture again while serving. It does nothing if a migration seems to be under way."""

    def keep_only(self, specs: Collection[Spec], earlier: Collection[Spec], store_id: str | None) -> None:
        """Remove the capture of all other tables. A kind that no spec has, nor an `earlier` one, is another store's."""

    def uninstall(self) -> int:
        """Remove everything. Returns how many tables had capture."""

    def backlog(self, spec: Spec, bookmark: str) -> int | None:
        """How many entries of the queue are waiting, if the database holds them."""

    def method(self, spec: Spec, bookmark: str) -> Method: ...


class Writing(Protocol):
    """For PATCH."""

    def owners(self, spec: Spec, key: Sequence[Any]) -> list[bytes | None]:
        """The owner of each live row that has this key."""

    def check_writable(self, spec: Spec, columns: Sequence[str]) -> None:
        """Raise ConfigError if the database could never carry out an `update` of these columns."""

    def update(
        self, spec: Spec, key: Sequence[Any], owner: bytes | None, values: Mapping[str, Any], *, trial: bool = False
    ) -> bytes | None:
        """Write to a row if it is there, and is this owner's unless that is None. Returns its new body.

        A trial is taken back.
        """


class Source(Describing, Reading, Capturing, Writing, Protocol):
    def close(self) -> None: ...


def require_writable(source: Source, spec: Spec, layout: Layout, columns: Sequence[str]) -> None:
    """Raise ConfigError unless PATCH could write these columns."""
    require_columns(spec.table, columns, (column.name for column in layout.columns))
    for column in layout.key:
        if column.name in columns:
            raise ConfigError(f"Column {column.name!r} of table {spec.table!r} is its key, so it cannot be writable.")
    if columns:
        with suppress(TryAgainError):
            for name in sorted(_leading_to_owner(source, spec).intersection(columns)):
                raise ConfigError(
                    f"Column {name!r} of table {spec.table!r} leads to its owner, so it cannot be writable."
                )
            source.check_writable(spec, columns)


def _leading_to_owner(source: Source, spec: Spec) -> set[str]:
    if not (spec.owner_path[1:] and (relation := source.relation(spec.relation))):
        return set()
    first, references = spec.owner_path[0], references_of(relation, spec.references, source.relation)
    return columns_in_when(first, relation, references).union(references[first].columns)


def persistently(work: Callable[[], T]) -> T:
    """For commands. A source gives up quickly on a lock, so as not to hold up the application."""
    for _ in range(10):
        with suppress(TryAgainError):
            return work()
        time.sleep(0.3)
    return work()
