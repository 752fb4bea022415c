"""Each key's lag, and the time that its checkpoints have left.

A lag is zero while the key has every change that it may see. Otherwise it is the time since the key last had. The
store cannot say when that was, since a row that changes again loses its earlier stamp. So each sample notes who is up
to date, and the lag counts from the last such note or else from the checkpoint itself: it is never too low.

Nobody is up to date with a stale table, since the store itself may lack a change.
"""

from collections import defaultdict

import msgspec

from gapless.access.rules import permissions
from gapless.access.rules.grants import AccessReader, Grant, TooManyOwnersError, grant_of
from gapless.clock import SECOND, micros
from gapless.config import Config
from gapless.reading.checkpoints import has_expired
from gapless.reading.rows import rows_for
from gapless.status import checkpoints
from gapless.status.checkpoints import Checkpoint
from gapless.status.report import CheckpointStatus
from gapless.store.interface import Store
from gapless.store.model import ApiKey, State

_KIND = _NAME = "up to date"
_EXPIRING = 0.25  # of the retention left

_decode = msgspec.json.Decoder(dict[str, tuple[int, int]]).decode


class Lags:
    """One survey of all checkpoints. Name each table to it in turn."""

    def __init__(self, store: Store, config: Config) -> None:
        self.keys = store.keys.all()
        self.by_key: defaultdict[str, list[CheckpointStatus]] = defaultdict(list)
        self._store = store
        self._config = config
        self._accesses = AccessReader(store)
        # By checkpoint: its stamp, and when that was last found to be up to date.
        self._noted = _decode(store.notes.get(_KIND).get(_NAME, b"{}"))
        self._found: dict[str, tuple[int, int]] = {}
        self._readers: defaultdict[str, list[tuple[ApiKey, Checkpoint]]] = defaultdict(list)
        by_id = {key.id: key for key in self.keys}
        for checkpoint in checkpoints.read(store):
            key, table = by_id.get(checkpoint.key_id), config.tables.get(checkpoint.table)
            if key and table and not permissions.denial(key, checkpoint.table, table, checkpoint.style):
                self._readers[checkpoint.table].append((key, checkpoint))

    def survey(self, table: str, state: State, *, is_stale: bool) -> None:
        """The table is opened only if it has changed since some checkpoint, or has members."""
        now = self._store.now()
        last_changes: dict[bytes | None, int] = {}  # many keys may have the same owner
        for key, checkpoint in self._readers.get(table, ()):
            stamp, deletions = checkpoint.held()
            mid_walk = stamp < deletions
            noted_stamp, noted_time = self._noted.get(checkpoint.name, (0, 0))
            grant = grant_of(key, self._config.tables[table])
            if (grant.ledger or state.changed > stamp) and grant.identity not in last_changes:
                last_changes[grant.identity] = self._last_change(table, grant)
            if not (mid_walk or is_stale) and last_changes.get(grant.identity, 0) <= stamp:
                up_to_date = now
            else:
                up_to_date = min(now, noted_time if noted_stamp == stamp else stamp)
            self._found[checkpoint.name] = stamp, up_to_date
            self.by_key[key.id].append(_status(checkpoint, state, now, lag=now - up_to_date))

    def _last_change(self, table: str, grant: Grant) -> int:
        try:
            access = self._accesses.read(grant)
        except TooManyOwnersError:  # it can read nothing, so it falls behind
            return self._store.now()
        with self._store.read(table) as view:
            return rows_for(view, access).last_change()

    def note(self) -> None:
        if self._found or self._noted:
            self._store.notes.put(_KIND, {_NAME: msgspec.json.encode(self._found)})


def _status(checkpoint: Checkpoint, state: State, now: int, lag: int) -> CheckpointStatus:
    status = CheckpointStatus(
        table=checkpoint.table, style=checkpoint.style, state="ok", lag_seconds=_seconds(lag), expires_in_seconds=None
    )
    if checkpoint.style == "tables":  # its client replaces the table, and needs to hear of no deletion
        return status
    _, stamp = checkpoint.held()
    retention = micros(state.retention or 0)
    left = stamp + retention - now
    if has_expired(state, stamp) or (retention and left <= 0):
        status.state, status.expires_in_seconds = "expired", 0
    elif retention:
        status.state, status.expires_in_seconds = "expiring" if left < retention * _EXPIRING else "ok", _seconds(left)
    return status


def _seconds(span: int) -> float:
    return round(span / SECOND, 3)
