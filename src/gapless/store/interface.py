"""What every store engine offers. Methods block, are thread-safe, and raise only `GaplessError`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gapless.errors import TryAgainError
from gapless.store.links import LinksWriter
from gapless.store.model import ApiKey, Cut, Departure, Frame, NewVersion, Page, Selection, State, Tally, Usage, Version
from gapless.store.owners import OwnersView, StaysWriter


class PassRunningError(TryAgainError):
    def __init__(self, table: str) -> None:
        super().__init__(f"Another process is in a pass over table {table!r}.", hint="Try again when it has finished.")


class RoundRunningError(TryAgainError):
    def __init__(self) -> None:
        super().__init__("Another process is in a round.")


class View(Protocol):
    """One table, in one snapshot of the store. Its owner arguments take None for all owners."""

    state: State

    @property
    def owners(self) -> OwnersView: ...

    def tally(self, owner: bytes | None) -> Tally:
        """How many live rows an owner has, and when they last changed."""

    def by_stamp(
        self, selection: Selection, frame: Frame, *, after: int, at: int, limit: int, tombstones: bool
    ) -> Page:
        """The versions that were current at the horizon `at` and are stamped after `after`, oldest first."""

    def departed(self, selection: Selection, *, after: int, at: int, limit: int) -> list[Departure]:
        """Of the owner's versions that `by_stamp` ranges over, the tombstones and those that fail `selection.equal`."""

    def stamps(self, selection: Selection, after: int, at: int, limit: int) -> list[int]:
        """Those of the versions that `by_stamp` would give, tombstones included."""

    def by_key(self, selection: Selection, frame: Frame, *, after: bytes, limit: int) -> Page:
        """The live rows with a key after `after`, in the order of their keys."""

    def count(self, selection: Selection) -> int:
        """How many live rows match."""

    def find(self, key: bytes, owner: bytes | None) -> Version | None:
        """A key's current version, which may be a tombstone."""

    def owners_changed(self, after: int) -> list[bytes]: ...


class Writer(Protocol):
    """One table, in the one transaction that may change it. Nothing is seen before it commits."""

    state: State
    # Changes when the engine may have lost commits, as in a failover. The next pass then expires all checkpoints.
    lineage: str
    longest: Mapping[str, int]  # the bytes that a version's "key" and "owner" may have, where there is a limit

    @property
    def stays(self) -> StaysWriter: ...

    @property
    def links(self) -> LinksWriter: ...

    def current(self, keys: Sequence[bytes]) -> list[Version]:
        """The versions of these keys that are not replaced, for every owner."""

    def keys_after(self, after: bytes, limit: int) -> list[tuple[bytes, bool]]:
        """The next keys that the store has, each with whether its row is deleted."""

    def live_stamps_of(self, keys: Sequence[bytes], upto: int) -> list[int]:
        """The stamps, up to one, of those that `current` would give and that are not tombstones."""

    def live_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        """The first stamps in a range whose versions are neither tombstones nor replaced."""

    def past_stamps(self, after: int, upto: int, limit: int) -> list[int]:
        """The first stamps in a range whose versions are tombstones or replaced."""

    def stamps(self, after: int, upto: int, limit: int) -> list[int]:
        """The first stamps in a range."""

    def replaced_between(self, after: int, upto: int, limit: int) -> list[tuple[int, int]]:
        """The first versions to have been replaced in a range of time, each as its stamp and that time."""

    def fetch(self, stamps: Sequence[int]) -> list[Version]: ...

    def sizes(self, stamps: Sequence[int]) -> dict[int, int]:
        """The bytes in each of these versions' bodies."""

    def current_sizes(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        """For each of these keys that has any, the bytes in the bodies that `current` would give."""

    def append(self, versions: Sequence[NewVersion]) -> None: ...

    def pack(self, stamps: Sequence[int]) -> None:
        """Move these versions' bodies into full chunks, where that saves room. No read gives another answer for it."""

    def replace(self, stamps: Sequence[int], at: int) -> None:
        """Mark versions as replaced, and as outdated unless they are already."""

    def outdate(self, stamps: Sequence[int], at: int) -> None: ...

    def rewrite(self, versions: Sequence[tuple[Any, ...]]) -> None:
        """Overwrite versions in place. Each is given as its stamp, its body and its facets."""

    def forget(self, stamps: Sequence[int]) -> None:
        """Remove versions that have been replaced."""

    def set_facets(self, count: int, ranked_filters: int | None = None) -> None:
        """Have this many indexed facets. New ones are null; what the dropped ones held is gone.

        With `ranked_filters`, the last facet is a rank, and `ranks` can read it within so many of the first ones.
        """

    def index_twins(self) -> None:
        """Let `OwnersView.twins` find replaced versions by their keys. Only a table whose rules overlap pays for it."""

    def add_tallies(self, rows: Mapping[bytes, int], changed: int) -> None:
        """Add to these owners' counts of live rows, and note that they changed."""

    def prune(self, replaced: int, deleted: int, limit: int) -> tuple[int, int]:
        """Forget up to `limit` versions replaced by `replaced`, and as many tombstones stamped by `deleted`.

        The oldest go first. Returns how many went, and the latest time at which one of the former was replaced.
        """

    def clear(self) -> None:
        """Forget every version, tally, stay and link."""

    def save(self, state: State) -> None: ...

    def attempt(self, work: Callable[[], None]) -> Exception | None:
        """If this work fails, undo it alone and return its error. It raises if the transaction cannot go on."""


class Keys(Protocol):
    """API keys and rate counts. No pass can block them."""

    def add(self, key: ApiKey, digest: bytes) -> bool:
        """False if the name is taken."""

    def replace(self, old: ApiKey, new: ApiKey) -> bool:
        """False, with nothing written, if the key is no longer `old`."""

    def rotate(self, key: ApiKey, digest: bytes, until: int) -> bool:
        """Give a key a new secret. All its earlier ones end by `until`. False if the key is gone."""

    def remove(self, key: ApiKey) -> None:
        """A later key of the same name stays."""

    def all(self, after: str = "", limit: int | None = None) -> list[ApiKey]:
        """In the order of their names, starting after one."""

    def named(self, name: str) -> ApiKey | None: ...

    def with_webhooks(self, limit: int | None = None) -> list[ApiKey]: ...

    def find(self, digest: bytes) -> ApiKey | None:
        """For a former secret, the key's `expires` is no later than the end of that secret's grace."""

    def count(self, subject: str, requests: int = 1, *, wait: bool = True) -> Usage:
        """A new hour starts unless the clock is within the subject's present one.

        If another process has locked the count for too long, or at all without `wait`, it raises TryAgainError.
        """

    def usage(self, subjects: Sequence[str]) -> dict[str, Usage]: ...

    def forget(self, before: int) -> None:
        """Drop the counts of subjects that are not keys and made their last request before this."""


class Syncs(Protocol):
    """When each table last changed for each audience (see `sequencer.sync_times`).

    Times rise strictly over all tables, in the order in which they become visible.
    """

    def record(
        self, table: str, audiences: Sequence[bytes], span: tuple[int, int] | None = None, not_before: int = 0
    ) -> bool:
        """Give these audiences a new time, and return whether that was done.

        With a span of horizons, it is done only if the span starts at `recorded(table)`, which becomes its end.
        """

    def forget(self, table: str) -> None:
        """Remove all of a table's times, and with them its audiences."""

    def recorded(self, table: str) -> int: ...

    def times(self, wanted: Sequence[tuple[str, bytes]]) -> dict[str, int]:
        """For each table, the latest time of its given audiences, all from one snapshot."""

    def latest(self) -> int: ...

    def after(self, time: int, limit: int) -> dict[tuple[str, bytes], int]:
        """The later times, by table and audience, all from one snapshot."""

    def tables_after(self, time: int) -> dict[str, int]:
        """The tables with a later time for any audience, each with its latest."""


class CutWriter(Protocol):
    """The cuts, in the one transaction that may add to them."""

    newer: list[Cut]  # than the one that the caller knew, oldest first
    lineage: str  # see Writer.lineage

    def add(self, cut: Cut, keep: Collection[int]) -> None:
        """Record a cut, and forget the earlier ones but for those with these numbers."""


class Cuts(Protocol):
    """The cuts that rounds leave. A crash may lose the last few, and the next round makes up for them."""

    def after(self, number: int) -> list[Cut]:
        """Oldest first."""

    def lock(self, wait: float, *, after: int) -> AbstractContextManager[CutWriter]:
        """Take the lock on rounds, or raise RoundRunningError after `wait` seconds. Leaving the block commits."""


class Notes(Protocol):
    """Small records that workers leave for `status`, the console and the metrics. Losing them harms no feed."""

    def put(self, kind: str, notes: Mapping[str, bytes]) -> None: ...

    def get(self, kind: str, names: Sequence[str] | None = None) -> dict[str, bytes]:
        """The notes of these names, or all."""

    def swap(self, kind: str, name: str, old: bytes | None, new: bytes) -> bool:
        """Write a note, unless there is one that differs from `old`. Returns whether it was written."""

    def remove(self, kind: str, names: Sequence[str]) -> None: ...


class Store(Protocol):
    id: str  # 16 hexadecimal digits
    secret: bytes  # 32 bytes that seal cursors
    # Whether it is on this machine: then small reads and rate counts need no thread, and no other machine serves it.
    local: bool

    @property
    def keys(self) -> Keys: ...

    @property
    def syncs(self) -> Syncs: ...

    @property
    def cuts(self) -> Cuts: ...

    @property
    def notes(self) -> Notes: ...

    def now(self) -> int:
        """The time that all servers of this store share. It does not block."""

    def read(self, table: str) -> AbstractContextManager[View]:
        """A table that was never written has an empty state."""

    def write(self, table: str, wait: float) -> AbstractContextManager[Writer]:
        """Take the table's lock, or raise PassRunningError after `wait` seconds. Leaving the block commits, durably.

        The lock blocks no reader and no other table. A writer that loses it cannot commit.
        """

    def is_copy(self) -> bool:
        """Whether it was copied here with its database, and has not adopted this home since."""

    def adopt_home(self) -> None:
        """Take the place where it is now for its own."""

    def check_writable(self) -> None:
        """Raise if no pass could commit, as on a full disk. A pass that fails so cannot even record its fault."""

    def scrub(self, table: str, wait: float) -> None:
        """Make sure that the store's files keep no byte of what has been removed from a table, if the engine can."""

    def shrink(self, table: str) -> bool:
        """Give some of a table's unused space back to the disk, if the engine can. Returns whether there is more."""

    def size(self) -> int:
        """Bytes on disk."""

    def close(self) -> None: ...
