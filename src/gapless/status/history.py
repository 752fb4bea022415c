"""The last hour in samples. They lie in a ring of notes, so old ones need no removing."""

from collections.abc import Collection, Mapping

import msgspec
from msgspec import Struct

from gapless.access.keys.api_keys import key_state
from gapless.clock import HOUR, SECOND
from gapless.config import Config
from gapless.status.lag import Lags
from gapless.store.interface import Store
from gapless.store.model import State

EVERY = 10 * SECOND

_KIND, _LATEST = "history", "latest sample"


class Sample(Struct):
    time: float  # Unix seconds
    changes: int  # published so far, over all tables
    lag_seconds: float  # the greatest among the active keys


def sample_if_due(
    store: Store, config: Config, known: Mapping[str, State] | None = None, stale: Collection[str] = ()
) -> None:
    """The first worker to come takes the sample. If two come at once, one overwrites the other.

    A server has its tables' states in memory. They are `known`, so that an idle table costs no read.
    """
    now = store.now()
    period = {_LATEST: b"%d" % (now // EVERY)}
    if store.notes.get(_LATEST) == period:
        return
    store.notes.put(_LATEST, period)
    lags, changes = Lags(store, config), 0
    for table in config.tables:
        if not (state := (known or {}).get(table)):
            with store.read(table) as view:
                state = view.state
        changes += state.changes
        lags.survey(table, state, is_stale=bool(state.fault) or table in stale)
    lags.note()
    active = (key for key in lags.keys if key_state(key, now) == "active")
    lag = max((found.lag_seconds for key in active for found in lags.by_key[key.id]), default=0)
    store.notes.put(_KIND, {str(now % HOUR // EVERY): msgspec.json.encode(Sample(now / SECOND, changes, lag))})


def read(store: Store) -> list[Sample]:
    """Oldest first."""
    samples = (msgspec.json.decode(note, type=Sample) for note in store.notes.get(_KIND).values())
    since = (store.now() - HOUR) / SECOND
    return sorted((sample for sample in samples if sample.time > since), key=lambda sample: sample.time)
