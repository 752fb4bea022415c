"""Keeps track, through one pass, of the rows that cannot be published, so that they stop no other row.

Such a row keeps its last good version, and is listed in its table's state. Its readers' answers are stale for as long
as it is. It leaves the list when a pass meets it again and can publish it, or finds it gone. Either is a change with a
new stamp, so no checkpoint can have passed it by.

That version is not for a reader whom the row has left, nor for a member who joins meanwhile: see `Diff._withdraw` and
`reading.merged_rows`.
"""

import hashlib
from collections.abc import Collection, Iterable

from gapless.config.spec import Layout, Spec
from gapless.errors import GaplessError
from gapless.source.interface import RowError
from gapless.store.model import OWNER_BYTES, BadRow, State
from gapless.store.row_keys import key_json

MOST = 100  # in one table. More are likely to have one cause, and every read of the state would pay for them.
_LONGEST_NAME, _LONGEST_PROBLEM = 200, 500


class BadRows:
    """Its methods take stored keys. The empty key stands for all the rows whose key is null."""

    def __init__(self, spec: Spec, layout: Layout, state: State) -> None:
        self._table = spec.table
        self._has_key = bool(layout.key)  # or else a row could not be met again
        self._is_memberships = spec.is_memberships  # where an old version would keep a leaver in
        self._state = state
        self._before = {row.digest: row for row in state.bad_rows}
        self._unmet = dict(self._before)
        self._staying: dict[bytes, BadRow] = {}
        self.refused: set[bytes] = set()  # in this pass

    def refuse(
        self, key: bytes, owners: Iterable[bytes | None], error: RowError, *, unstored: int | None, refused_at: int
    ) -> None:
        """Raises if the whole table must stop. The last two are as in `BadRow`."""
        if not self._has_key:
            raise GaplessError(error.message, error.hint)
        name, digest = key_json(key).decode()[:_LONGEST_NAME] if key else None, _digest(key)
        row = f"The row {name}" if name else "A row"
        problem = f"{row} of table {self._table!r} {error.problem[:_LONGEST_PROBLEM]}. {error.hint}"
        if self._is_memberships:
            raise GaplessError(problem)
        readers = {owner[:OWNER_BYTES] for owner in owners if owner is not None}
        if earlier := self._staying.get(digest) or (None if key else self._unmet.get(digest)):
            readers.update(earlier.owners)
        state, before = self._state, self._before.get(digest)
        since = before.since if before else max(state.complete, state.rescanned) or state.clock
        sweep = state.sweep.began if state.sweep else 0
        refused_at = (before and before.refused_at) or refused_at
        self._staying[digest] = BadRow(digest, name, sorted(readers), problem, since, sweep, unstored, refused_at)
        self._unmet.pop(digest, None)
        self.refused.add(key)
        refuse_too_many(self._staying.values())

    @property
    def has_unmet(self) -> bool:
        return bool(self._unmet)

    def among(self, keys: Iterable[bytes]) -> list[bytes]:
        """Those that were listed before, and have not been met in this pass."""
        return [key for key in keys if _digest(key) in self._unmet] if self._unmet else []

    def drop(self, keys: Iterable[bytes]) -> None:
        """These rows are published or gone, unless they have been refused in this pass."""
        for key in self.among(keys):
            self._unmet.pop(_digest(key), None)

    def keep(self, keys: Iterable[bytes]) -> None:
        """These rows are still in the source, and have not been tried again."""
        for digest in set(map(_digest, self.among(keys))):
            self._staying[digest] = self._unmet.pop(digest)

    def drop_unmet(self, *, but_for_sweep: int | None = None) -> None:
        """Every row has been met: in this pass, or in those of the sweep that began at that time."""
        self._unmet = {digest: row for digest, row in self._unmet.items() if row.sweep == but_for_sweep}

    def listed(self) -> list[BadRow]:
        rows = [*self._unmet.values(), *self._staying.values()]
        return sorted(rows, key=lambda row: (row.since, row.key or ""))

    def new(self) -> list[BadRow]:
        return [row for digest, row in self._staying.items() if digest not in self._before]

    def unstored(self) -> int | None:
        """How many more live rows they are in the source than in the store, if that is known."""
        counts = [row.unstored for row in self.listed()]
        return None if None in counts else sum(filter(None, counts))


def refuse_too_many(rows: Collection[BadRow]) -> None:
    if len(rows) > MOST:
        first = next(iter(rows)).problem
        raise GaplessError(f"More than {MOST} rows cannot be published, which stops their table. {first}")


def _digest(key: bytes) -> bytes:
    """A key may be refused for its very length."""
    return hashlib.blake2b(key, digest_size=12).digest()
