"""What each key has yet to be told, and how its calls have gone. It is kept in the store, so it outlives a restart."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from gapless.clock import HOUR, SECOND
from gapless.store.interface import Store
from gapless.store.model import ApiKey, Webhook

_KIND = "webhooks"
_HEARD = "heard"  # the name of the note that holds a sync time; the others are named by their key's id


class Delivery(Struct, omit_defaults=True):
    webhook: str  # the fingerprint of the one that the failures below are about
    waiting: dict[str, int] = {}  # for each table that the key has to be told of, when we last heard of a change
    tried: int = 0  # when the last call ended
    succeeded: int = 0
    failures: int = 0  # in a row
    failing_since: int = 0
    error: str | None = None
    retry_after: int = 0  # the pause that the last failure asked for

    @property
    def state(self) -> Literal["ok", "untried", "failing"]:
        return "failing" if self.failures else "ok" if self.succeeded else "untried"

    @property
    def pause(self) -> int:
        """Before the next call. It is a second after a success, and doubles with each failure."""
        return max(min(SECOND << min(self.failures, 20), HOUR), self.retry_after)

    def is_due(self, now: int) -> bool:
        return bool(self.waiting) and abs(now - self.tried) >= self.pause  # the clock may have been set back

    def add(self, tables: Iterable[str], now: int) -> None:
        # Later than any that a call under way has covered, whatever the clock does.
        self.waiting |= dict.fromkeys(tables, max(now, max(self.waiting.values(), default=0) + 1))

    def clear(self, upto: int) -> None:
        self.waiting = {table: heard for table, heard in self.waiting.items() if heard > upto}

    def succeed(self, covered: int, now: int) -> None:
        self.clear(covered)
        self.tried = self.succeeded = now
        self.failures, self.failing_since, self.error, self.retry_after = 0, 0, None, 0

    def fail(self, error: str, now: int, retry_after: int = 0) -> None:
        self.tried, self.failing_since, self.error = now, self.failing_since or now, error
        self.failures += 1
        self.retry_after = retry_after


def fingerprint(webhook: Webhook) -> str:
    """It differs each time that a webhook is set, since its secret does."""
    return hashlib.sha256(webhook.secret.encode()).hexdigest()[:16]


class Outbox:
    """Anyone may read it. Only the holder of the lease changes it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        notes = store.notes.get(_KIND)
        self.heard = int(notes.pop(_HEARD, 0))  # the sync time up to which the changes are in here
        self._deliveries = {key_id: msgspec.json.decode(note, type=Delivery) for key_id, note in notes.items()}
        self._unsaved: set[str] = set()
        self._saved_heard = self.heard

    def get(self, key: ApiKey) -> Delivery:
        """A webhook that was set anew starts with no failures, and takes over what was waiting."""
        assert key.webhook
        webhook, known = fingerprint(key.webhook), self._deliveries.get(key.id)
        if not known or known.webhook != webhook:
            known = self._deliveries[key.id] = Delivery(webhook, known.waiting if known else {})
        return known

    def edit(self, key: ApiKey) -> Delivery:
        self._unsaved.add(key.id)
        return self.get(key)

    def waiting(self) -> list[str]:
        """The ids of the keys that have something to be told."""
        return [key_id for key_id, delivery in self._deliveries.items() if delivery.waiting]

    def keep_only(self, keys: Mapping[str, ApiKey]) -> None:
        if gone := self._deliveries.keys() - keys.keys():
            self._store.notes.remove(_KIND, sorted(gone))
            self._deliveries = {key_id: known for key_id, known in self._deliveries.items() if key_id in keys}
            self._unsaved -= gone

    def save(self) -> None:
        """In one write, so that no change is taken as heard without being kept."""
        if self._unsaved or self.heard != self._saved_heard:
            notes = {key_id: msgspec.json.encode(self._deliveries[key_id]) for key_id in self._unsaved}
            self._store.notes.put(_KIND, {**notes, _HEARD: b"%d" % self.heard})
            self._unsaved, self._saved_heard = set(), self.heard
