"""What a store holds."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gapless.clock import SECOND
from gapless.config.model import DEFAULT_RETENTION
from gapless.config.spec import Layout, Spec

PAGE_BYTES = 64 * 2**20
# The size at which the page being read ends early. The API lowers it while it holds many bytes for other clients.
page_bytes = ContextVar("page_bytes", default=PAGE_BYTES)
EVERYONE = b"*"  # the audience of a sync time that concerns every caller
OWNER_BYTES = 512  # how much of an owner a BadRow keeps
COUNT_WAIT = 2.0  # seconds for which a rate count waits for a lock


class Gap(NamedTuple):
    """The horizons between two, neither of which is included."""

    after: int
    before: int


class Lag(NamedTuple):
    """How far a table has followed its ledger. See `sequencer.ledger_writer`."""

    joinings: int  # those that the ledger has stamped up to here have taken effect in the table
    leavings: int  # likewise
    horizon: int  # members read the table up to here
    polled: int = 0  # when the poll that shows there began, if it is polled


class Downtime(NamedTuple):
    """From where a table stood until a start of Gapless, this store issued nothing. See `sequencer.restarts`."""

    horizon: int  # the table's last
    last_sync: int  # the store's last sync time
    ended: int

    @property
    def resumed(self) -> int:
        """The next horizon. It is in a later second than the start, so that watermarks tell the two apart."""
        return self.ended + SECOND


class Unfinished(Struct):
    """How far a table's first read has come."""

    state: "State"  # as if the rows so far were all
    reserved: int  # until this time, the read is left to the process that made its last part


class Sweep(Struct):
    """How far a routine rescan has come. See `sequencer.passes.sweeping`."""

    reason: str
    began: int
    in_store: bytes | None = b""  # the last key that was looked at; None once they all have been
    in_source: str = ""  # the source's own note of its last key
    is_stuck: bool = False  # it met a key that the source cannot look up, so only a whole rescan can end it


class Linked(Struct):
    """Which of the tables that a table's rows are joined to have links: see `sequencer.passes.linking`."""

    signature: str  # of the joins
    taps: list[int]
    rows: int  # how many the table had when those were chosen


class BadRow(Struct):
    """A row that cannot be published as it is: see `sequencer.passes.bad_rows`."""

    digest: bytes  # of its key
    key: str | None  # the start of its JSON; None if it is null
    owners: list[bytes]  # the start of each: the one that has its last good version, and the one that it has now
    problem: str  # with the remedy
    since: int  # the store has what it was at this time
    sweep: int  # when the sweep began during which it was last tried; 0 if there was none
    unstored: int | None  # how many more live rows have this key in the source than in the store; None if unknown
    refused_at: int = 0  # the first stamp of the pass that first refused it, if the store has a version of it


class State(Struct, kw_only=True):
    """All that is known of a table apart from its rows. It is stored as JSON, and changes with them."""

    spec: Spec | None = None  # the settings that the rows were rendered under
    layout: Layout | None = None  # None until the table has been read in
    unfinished: Unfinished | None = None
    lost_columns: list[str] | None = None  # `Spec.known` as it was when the table's file in the store was lost

    horizon: int = 0  # every change is stamped up to here
    floor: int = 0  # deletions stamped up to here may be forgotten
    born: int = 0  # the floor when the table was first read in
    expired: int = 0  # the floor that the last expiry set; 0 if there has been none
    taken_over: int | None = None  # another API's checkpoints from this time on can be followed; see `deleted_rows`
    downtimes: list[Downtime] = []  # oldest first
    pruned: int = 0  # snapshots before here may lack versions
    gaps: list[Gap] = []  # and so may those within these
    swept: int = 0  # versions that were replaced up to here have been looked at for gaps
    stays_since: int = 0  # if it had rows before it had members, its stays say nothing of the time before this
    packed: int = 0  # those stamped up to here have been compressed, if they could be; 0 as release 0.1 left it
    churn_packed: int = 0  # `changes` less `rows`, when that last started from the beginning
    upgrade_left: int = 0  # about how many rows of release 0.1 are still to be compressed
    bare_after: int | None = None  # tombstones stamped later hold only a key; None if any may hold more
    changed: int = 0  # the horizon of the last pass that changed a row
    renewed: int = 0  # the horizon of the last pass that every reader must hear of
    clock: int = 0  # what the clock said when the horizon last moved
    complete: int = 0  # every write that was committed before this time has been read
    rescanned: int = 0  # what it said when the last rescan began
    rescan_reason: str | None = None  # why that was needed
    sweep: Sweep | None = None  # the rescan that is under way, a slice in each pass
    members_known: int = 0  # its ledger's horizon before its last pass alone took its snapshot
    lags: dict[str, Lag | None] = {}  # a ledger's tables. None is for one that has followed it to its horizon.
    opened: dict[str, int] = {}  # for some of those, the stamp before which no joining took effect there
    inherited: list[str] = []  # the names of a ledger's members whose links are inherited, or once were
    awaited_since: int = 0  # the stamp of its oldest link that awaits a poll; 0 if none does

    rows: int = 0
    changes: int = 0  # how many have been published in all
    widest: int = 0  # bytes in the largest body so far

    linked: Linked | None = None  # None if the links are still to be made
    bookmark: str = ""  # the source's own note of how far its queue has been read
    lineage: str = ""  # see Writer.lineage
    fault: str | None = None  # why the last pass failed, with the remedy
    missing: bool = False  # whether that was because the source has no such table
    bad_rows: list[BadRow] = []

    @property
    def retention(self) -> float | None:
        """The seconds for which deletions are remembered. None for ever."""
        if self.spec and self.spec.retention == 0 and self.layout and self.layout.key:
            return DEFAULT_RETENTION  # it has no row feed, but sync serves it
        return self.spec.retention if self.spec else None

    def fitted(self, spec: Spec) -> Spec:
        """These settings, with the columns that the table is known to have had."""
        read = self.unfinished.state if self.unfinished else self
        if spec.fixes_columns and not read.spec:
            return replace(spec, known=self.lost_columns)
        return spec.after(read.spec, read.layout)

    def horizon_in(self, table: str) -> int:
        """For a ledger: how far members may read one of its tables."""
        return lag.horizon if (lag := self.lags.get(table)) else self.horizon

    def is_whole_at(self, horizon: int) -> bool:
        """Whether every version that was current at a horizon is still there."""
        return horizon >= self.pruned and not any(gap.after < horizon < gap.before for gap in self.gaps)

    def downtime_around(self, first: int, last: int) -> Downtime | None:
        """The one that has all these stamps within it, so that none of them was ever the horizon."""
        return next((down for down in self.downtimes if down.horizon < first and last < down.resumed), None)

    def may_overfill(self, limit: int) -> bool:
        """Whether a page of so many rows could be too large."""
        return limit * self.widest > page_bytes.get()


class LateRound(NamedTuple):
    """A round that is going on in the background."""

    since: int  # when its present pass began
    seen: int  # when its worker last said so


class Wait(NamedTuple):
    """A table that is in a late round, or was and has not been passed since."""

    round: int
    took: int  # microseconds, for its last pass


class Poll(NamedTuple):
    """A round that read the source, under the top-level `poll`. Those that follow it show the same instant."""

    round: int
    took: int  # microseconds, so far
    began: int
    time: int  # as in its cut. On a replica, that can be well before it began.


class Cut(Struct, kw_only=True, omit_defaults=True):
    """What a round leaves: read at these horizons, its tables show one instant of the source."""

    number: int  # rises in the order of recording
    round: int = 0  # the number of its round's first cut. A late round records more, each with more tables.
    time: int  # every write that was committed before this is in it
    horizons: dict[str, int]
    # The rest is what each worker hands on to the next.
    stamp: int = 0  # the last that a round has reserved for changes of membership
    rescans: dict[str, str] = {}  # the tables that are left out for a rescan, and why
    late: dict[int, LateRound] = {}
    waiting: dict[str, Wait] = {}
    poll: Poll | None = None
    resting: list[str] = []  # the slow tables that a poll was late with
    rested: int = 0  # the time until which those stay out of polls

    @property
    def is_late(self) -> bool:
        return self.round != self.number


class Version(NamedTuple):
    """One state of one row, as one owner sees it.

    It is *current* until the next version of its key for the same owner *replaces* it. For a reader of all owners
    it is *outdated* as soon as its key has a newer version for any owner.
    """

    stamp: int
    key: bytes
    owner: bytes | None
    deleted: bool
    outdated: int | None
    body: bytes


# A Version's fields, followed by one value for each facet.
NewVersion = tuple[Any, ...]


class Selection(Struct, kw_only=True):
    """Which rows a read is about. Facets are the values that filters compare, numbered from 0."""

    owner: bytes | None = None  # None for all owners
    equal: dict[int, bytes] = {}
    between: tuple[int, bytes, bytes] | None = None  # a facet, and its least and greatest value

    @property
    def is_filtered(self) -> bool:
        return bool(self.equal or self.between)


class FeedPosition(NamedTuple):
    """How far a feed has been read. Many rows share the stamp at which a member joined or left their owner."""

    stamp: int
    within: bytes = b""  # how far among those; empty if they have all been read


class Frame(Struct, frozen=True):
    """What a style adds to each stored body as a page is joined."""

    opening: bytes | None = None  # replaces the "{"
    closing: tuple[bytes, bytes] | None = None  # for a live and a deleted row: then the stamp's second and "}" follow


class Page(Struct, kw_only=True):
    parts: list[bytes] = []  # of `rows`. To send a large page in them saves copying it.
    count: int = 0
    more: bool = False
    last_stamp: int = 0  # by_stamp only
    within: bytes = b""  # likewise; see FeedPosition
    last_key: bytes = b""  # lists only

    @property
    def rows(self) -> bytes:
        """JSON objects, joined by commas."""
        return b"".join(self.parts)


class Departure(NamedTuple):
    """A key whose row has left a selection, and the stamp of the version that took it out."""

    stamp: int
    key: bytes
    within: bytes = b""  # see FeedPosition


class Tally(NamedTuple):
    rows: int
    changed: int


class Webhook(Struct, frozen=True):
    url: str
    secret: str  # it signs each call, so a hash of it would not do
    since: int  # the latest sync time when it was set
    former_secret: str | None = None
    former_until: int = 0
    paused: str | None = None  # why it gets no calls

    def secrets(self, now: int) -> list[str]:
        """Those that sign a call."""
        return [self.secret, self.former_secret] if self.former_secret and now < self.former_until else [self.secret]


class ApiKey(Struct, kw_only=True):
    """An API key, without its secret."""

    id: str
    name: str
    raw: bool = False
    admin: bool = False  # it manages transformed keys, and has no grants of its own
    categories: list[str] = []
    tables: list[str] = []
    scopes: list[str] = []
    owners: dict[str, str | list[str]] = {}
    expires: int | None = None
    rate_limit: int | None = None
    disabled: bool = False
    webhook: Webhook | None = None

    def expiring_by(self, time: int | None) -> "ApiKey":
        """The key as one of its former secrets shows it. None stands for its present secret."""
        if time is None or (self.expires is not None and self.expires <= time):
            return self
        return replace(self, expires=time)

    @property
    def is_token(self) -> bool:
        return self.id.startswith("jwt:")

    def values_of(self, owner: str) -> list[str]:
        values = self.owners.get(owner, [])
        return [values] if isinstance(values, str) else values


class Usage(NamedTuple):
    used: int
    resets: int
    last_request: int


def fitting(sizes: Iterable[int]) -> int:
    """How many rows of these sizes go on one page. A row too large for any page goes alone."""
    count, total, most = 0, 0, page_bytes.get()
    for size in sizes:
        total += size
        if total > most:
            break
        count += 1
    return max(count, 1)
