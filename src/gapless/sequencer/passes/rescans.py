"""Why a table is rescanned. Each reason follows "because", in the log and in `status`."""

from gapless.clock import DAY, SECOND, micros
from gapless.config.spec import Spec
from gapless.store.model import State

SMALL = 10_000  # rows in a table whose rescan is quick

# A source adds those that only it can see.
FIRST_READ = "it had not been read in"
NEW_SETTINGS = "its settings changed"
STORE_WENT_BACK = "the store was restored, or failed over"
EXPIRED = "its checkpoints were expired"
CLOCK_WENT_BACK = "the clock went back"
DAILY = "a day had passed since its last rescan"
POLL = "its poll was due"  # the source may be able to spare it most of the rows
FIRST_POLL = "the first poll of each day reads every row"
NEW_COLUMNS = "its columns changed"
AFTER_FAILURE = "its last pass failed"
REQUESTED = "a rescan was asked for"
SWEEPING = "a rescan is under way"

# Nothing is known to be wrong with the table, so it stays fresh meanwhile. A large one is swept: see `sweeping`.
ROUTINE = (DAILY, EXPIRED, CLOCK_WENT_BACK, REQUESTED, SWEEPING)
# These change more than the table's rows, which a round cannot do.
BEYOND_ROWS = (FIRST_READ, NEW_SETTINGS, STORE_WENT_BACK)


def reason(
    state: State, spec: Spec, lineage: str, poll: float | None, now: int, forced: str | None = None
) -> str | None:
    """Why a table needs a rescan, as far as the store can tell. `forced` is a reason that the caller has."""
    if not state.layout:
        return FIRST_READ
    if spec != state.spec:
        return NEW_SETTINGS
    if lineage != state.lineage:
        return STORE_WENT_BACK
    if forced:
        return forced
    if state.sweep:
        return SWEEPING
    if not state.rescanned:
        return EXPIRED
    if now < state.rescanned - SECOND:
        return CLOCK_WENT_BACK
    if now >= state.rescanned + (micros(poll) if poll else DAY):
        return DAILY if not poll else POLL if now // DAY == state.rescanned // DAY else FIRST_POLL
    return None


def is_small(state: State) -> bool:
    """A view may be slow at any size, so no table with a `poll` of its own is small."""
    return bool(state.layout and state.spec and not state.spec.apart and state.rows < SMALL)
