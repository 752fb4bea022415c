"""The thread that sends the webhooks. Every worker has one, and all but the holder of the lease only stand by."""

import logging
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gapless.access.keys.api_keys import key_state
from gapless.access.rules.permissions import may_read, sync_name
from gapless.clock import to_datetime
from gapless.config import Config
from gapless.errors import GaplessError
from gapless.store.interface import Store
from gapless.store.model import ApiKey
from gapless.store.webhooks import pause_webhook
from gapless.webhooks.lease import Lease
from gapless.webhooks.news import NewsForKeys
from gapless.webhooks.outbox import Outbox, fingerprint

if TYPE_CHECKING:
    from gapless.webhooks.courier import Failure

log = logging.getLogger("gapless")

_STEP, _STANDBY_STEP = 0.2, 1.0  # seconds
_CALLS_A_STEP = 100  # so that a change which every key may see cannot take this worker's time all at once
_ALL = 2**62


class Sender:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._lease = Lease(store)
        self._turn: _Turn | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="gapless webhooks", daemon=True)
        self._thread.start()

    def has_receivers(self) -> bool:
        return any(_may_call(key, self._store.now()) for key in self._store.keys.with_webhooks())

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(timeout=2)

    def _loop(self) -> None:
        while not self._stopped.wait(_STEP if self._turn else _STANDBY_STEP):
            try:
                self._step()
            except GaplessError:  # the store is out of reach, which the passes report; the calls can wait
                continue
            except Exception:
                log.exception("Cannot send webhooks.")
                self._end_turn()
        with suppress(GaplessError):
            if self._turn and self._lease.renew():
                self._turn.finish_calls()
        self._end_turn()

    def _step(self) -> None:
        store = self._store
        if not self._turn and store.keys.with_webhooks(limit=1) and not store.is_copy() and self._lease.take():
            self._turn = _Turn(store, self._config)
        if self._turn and not (self._lease.renew() and self._turn.step()):
            self._end_turn()

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.courier.close()
            self._turn = None
        with suppress(GaplessError):  # then it runs out by itself
            self._lease.release()


def _most_calls() -> int:
    """Under way at once. Each holds a socket, and the feeds must not run out of those when receivers hang."""
    if sys.platform != "win32":
        import resource

        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if open_files != resource.RLIM_INFINITY:
            return open_files // 2
    return sys.maxsize


def _may_call(key: ApiKey, now: int) -> bool:
    return key_state(key, now) == "active" and not (key.webhook and key.webhook.paused)


class _Call(NamedTuple):
    key: ApiKey
    covers: int  # the changes that were heard of up to this time
    failure: "Future[Failure | None]"


class _Turn:
    """The work of one worker, for as long as it holds the lease."""

    def __init__(self, store: Store, config: Config) -> None:
        from gapless.webhooks.courier import Courier  # most servers never need its libraries

        self._store = store
        self._config = config
        self._outbox = Outbox(store)
        self._news = NewsForKeys(store, config, [])
        self._keys: dict[str, ApiKey] = {}
        self._keys_read = 0.0
        self._calls: dict[str, _Call] = {}  # those under way, by their key's id
        self.courier = Courier(allow_private=config.webhooks.allow_private)

    def step(self) -> bool:
        """Returns whether any key still has a webhook."""
        latest = self._store.syncs.latest()
        # The keys after the sync time, so that no change is taken as heard before we know of a webhook that it is for.
        if latest != self._outbox.heard or time.monotonic() - self._keys_read >= _STANDBY_STEP:
            self._read_keys()
        if self._keys and latest != self._outbox.heard:
            self._hear_news(latest)
        self.finish_calls()
        self._start_calls()
        return bool(self._keys)

    def _read_keys(self) -> None:
        keys = self._store.keys.with_webhooks()
        if self._store.is_copy():  # a dump has been restored under a running server
            keys = []
        self._keys, self._keys_read = {key.id: key for key in keys}, time.monotonic()
        self._outbox.keep_only(self._keys)
        if keys != self._news.keys:
            self._news = NewsForKeys(self._store, self._config, keys)

    def _hear_news(self, latest: int) -> None:
        first_set = min(key.webhook.since for key in self._keys.values() if key.webhook)
        changes = self._store.syncs.after(max(self._outbox.heard, first_set), _ALL)
        if (newest := max(changes.values(), default=0)) > latest:
            # These came while the keys were read. They count as heard too, or they would be told twice.
            latest = newest
            self._read_keys()
        now = self._store.now()
        for key_id, tables in self._news.by_key(changes.keys()).items():
            self._outbox.edit(self._keys[key_id]).add(tables, now)
        self._outbox.heard = latest

    def finish_calls(self) -> None:
        for key_id, call in [*self._calls.items()]:
            if call.failure.done():
                del self._calls[key_id]
                if (key := self._keys.get(key_id)) and key.webhook == call.key.webhook:
                    self._note_outcome(call)
        self._outbox.save()

    def _note_outcome(self, call: _Call) -> None:
        key, delivery, failure = call.key, self._outbox.edit(call.key), call.failure.result()
        if not failure:
            if delivery.failures:
                log.info("The webhook of key %r works again.", key.name)
            delivery.succeed(call.covers, self._store.now())
        elif failure.is_gone:
            log.warning("The webhook of key %r is paused. %s", key.name, failure.reason)
            pause_webhook(self._store.keys, key, failure.reason)
            self._read_keys()
        else:
            if not delivery.failures:
                log.warning("The webhook of key %r is failing. %s It will be tried again.", key.name, failure.reason)
            delivery.fail(failure.reason, self._store.now(), failure.retry_after)

    def _start_calls(self) -> None:
        now = self._store.now()
        idle = (self._keys[key_id] for key_id in self._outbox.waiting() if key_id not in self._calls)
        due = [key for key in idle if self._outbox.get(key).is_due(now) and _may_call(key, now)]
        # Receivers that work go first, and among them those that have waited longest.
        due.sort(key=lambda key: (self._outbox.get(key).failures > 0, self._outbox.get(key).tried))
        most = _most_calls()
        for key in due[:_CALLS_A_STEP]:
            # Those that are failing leave half of the sockets to those that work.
            if len(self._calls) < (most // 2 if self._outbox.get(key).failures else most):
                self._start_call(key)

    def _start_call(self, key: ApiKey) -> None:
        assert key.webhook
        waiting, tables = self._outbox.get(key).waiting, self._config.tables
        covers = max(waiting.values())
        # The key or the configuration may have changed while the call was waiting.
        names = [sync_name(key, self._config, t) for t in waiting if t in tables and may_read(key, t, tables[t])]
        if not names:
            self._outbox.edit(key).clear(covers)
            return
        body = {
            "type": "tables.changed",
            "timestamp": f"{to_datetime(covers):%Y-%m-%dT%H:%M:%SZ}",
            "data": {"key": key.name, "tables": sorted(names)},
        }
        # A retry has the same id only if nothing has been added, since receivers drop the ids that they have seen.
        message_id = f"msg_{fingerprint(key.webhook)}{covers:x}"
        url, secrets = key.webhook.url, key.webhook.secrets(self._store.now())
        self._calls[key.id] = _Call(key, covers, self.courier.send(url, secrets, message_id, msgspec.json.encode(body)))
