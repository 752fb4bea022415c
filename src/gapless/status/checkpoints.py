"""How far each key's client has got in each table. The client keeps its checkpoint; this is what we last saw of it."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gapless.clock import SECOND
from gapless.config import Config
from gapless.status.report import Style
from gapless.store.interface import Store
from gapless.store.model import ApiKey

_KIND = "checkpoints"


class Checkpoint(Struct, array_like=True, gc=False):
    table: str
    style: Style
    sent: int  # the stamp that the client asked from; 0 if it asked for everything
    rows: int  # the stamp up to which it has been given the rows
    deletions: int  # and the deletions, which the position style sends ahead
    key_id: str = ""
    time: int = 0
    stuck: bool = False  # whether it keeps asking from the same stamp, although it was given a later one

    @property
    def name(self) -> str:
        return f"{self.key_id} {self.table}"

    def held(self) -> tuple[int, int]:
        """The stamps up to which the client has the rows, and the deletions."""
        return (self.sent, self.sent) if self.stuck else (self.rows, self.deletions)

    def following(self, earlier: "Checkpoint") -> "Checkpoint":
        # A watermark is in whole seconds, so a sound client too may send the same one again for a moment.
        ignored = earlier.stuck or earlier.rows > earlier.sent + 2 * SECOND
        asks_the_same = self.sent > 0 and self.sent == earlier.sent
        return replace(self, stuck=asks_the_same and ignored)


_decode = msgspec.json.Decoder(Checkpoint).decode


class Checkpoints:
    """One worker's sightings, until they are in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[tuple[str, str], Checkpoint] = {}
        self._unconfirmed: list[Checkpoint] = []

    def see(self, key: ApiKey, checkpoint: Checkpoint) -> None:
        if not key.is_token:  # tokens are not followed, since there is no end to their number
            checkpoint.key_id, checkpoint.time = key.id, self._store.now()
            self._seen[key.id, checkpoint.table] = checkpoint

    def flush(self) -> None:
        """Another worker may write an older sighting over ours, so each stays until we have read it, or a newer."""
        due = {checkpoint.name: checkpoint for checkpoint in self._unconfirmed}
        for _ in range(len(self._seen)):  # one by one, since requests go on adding
            _, checkpoint = self._seen.popitem()
            due[checkpoint.name] = checkpoint
        self._unconfirmed = list(due.values())
        if not due:
            return
        stored, now, newer = self._store.notes.get(_KIND, [*due]), self._store.now(), []
        for name, checkpoint in due.items():
            earlier = _decode(stored[name]) if name in stored else None
            if not (earlier and checkpoint.time <= earlier.time <= now):
                newer.append(checkpoint.following(earlier) if earlier else checkpoint)
        if newer:
            self._store.notes.put(_KIND, {checkpoint.name: msgspec.json.encode(checkpoint) for checkpoint in newer})
        self._unconfirmed = newer


def read(store: Store) -> Iterable[Checkpoint]:
    return map(_decode, store.notes.get(_KIND).values())


def forget_orphans(store: Store, config: Config) -> None:
    """Drop the checkpoints of keys and tables that are gone."""
    checkpoints = read(store)  # before the keys, so that a new key's checkpoint is not taken for an orphan
    keys = {key.id for key in store.keys.all()}
    store.notes.remove(_KIND, [c.name for c in checkpoints if c.key_id not in keys or c.table not in config.tables])
