"""Capture by triggers, which write the keys of changed rows to queues."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gapless.config.spec import Spec
from gapless.db.mysql import Connection, translating
from gapless.db.pool import Pool
from gapless.source.capturing import Capture
from gapless.source.mysql import capture, queue
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.installer import Installer
from gapless.source.mysql.memory import Memory


class Triggers(Capture):
    def __init__(self, readers: Pool[Connection], others: Pool[Connection], memory: Memory) -> None:
        self._readers = readers
        self._others = others
        self._memory = memory

    @contextmanager
    def _installer(self) -> Iterator[Installer]:
        with translating(), self._readers.connection() as db:
            yield Installer(db, others=self._others)

    def claim(self, store_id: str, *, take_over: bool) -> None:
        with self._installer() as installer:
            installer.claim(store_id, take_over=take_over)

    def is_installed(self, spec: Spec) -> bool:
        with translating(), self._others.connection() as db:
            return self._memory.learn(db, spec) is not None

    def install(self, spec: Spec, store_id: str | None) -> None:
        with self._installer() as installer:
            installer.install(spec, store_id, may_wait=True)
        self.is_installed(spec)  # so that the next snapshot need not find that out, and then begin again

    def repair(self, spec: Spec, store_id: str) -> None:
        with self._installer() as installer:
            installer.repair(spec, store_id)

    def uninstall(self, keep: Sequence[Spec]) -> int:
        with self._installer() as installer:
            return installer.uninstall([spec.table for spec in keep])

    def backlog(self, spec: Spec, bookmark: str) -> int:
        with translating(), self._others.connection() as db:
            if not self._memory.recall(spec):  # a queue that no write can reach is empty too, so this raises then
                TableCapture.of(db, spec).is_sound(db)
            queues = capture.queues_of(db, spec.table)
            return sum(db.query(f"SELECT COUNT(*) FROM {queue.entries_in(name)}")[0][0] for name in queues)
