"""The clock that the servers and their store go by, which jumps. Gapless has no setting for that."""

import os
import struct
import time
from pathlib import Path

from support.database import Database

DAY = 86400

# PostgreSQL looks in pg_catalog first, unless the search path puts it elsewhere. A sequence ignores snapshots.
_SHADOW = (
    "CREATE SEQUENCE public.clock_offset MINVALUE -9999999999999",
    "CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql"
    " RETURN pg_catalog.clock_timestamp() + (SELECT last_value FROM public.clock_offset) * interval '1 second'",
)


class Clock:
    """All in seconds."""

    def __init__(self, folder, store_url=None):
        self.offset = 0
        self.highest = 0  # the largest offset so far
        self.gained = 0  # the most that all jumps can have added to a horizon, which never falls back
        self._behind_since = None
        self.forward = 0  # all jumps ahead, added up
        self._file = folder / "clock"
        self._file.touch()
        self._store = store_url and Database(store_url)
        if self._store:
            self._store.execute(*_SHADOW)
        self.set(0)

    def environment(self, error=0):
        """For a process that is to see this clock, wrong by `error`. Its sitecustomize replaces the other tests'."""
        paths = [str(Path(__file__).with_name("clockwork")), os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TORTURE_CLOCK": str(self._file),
            "TORTURE_CLOCK_ERROR": str(error),
        }

    def set(self, offset):
        self.forward += max(0, offset - self.offset)
        now = time.monotonic()
        if offset < self.highest:
            self._behind_since = self._behind_since or now
        else:  # while the clock was behind, horizons lost a sixteenth of the time. They now make that up too.
            self.gained += offset - self.highest + (now - (self._behind_since or now)) / 16
            self._behind_since = None
        self.offset, self.highest = offset, max(offset, self.highest)
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", offset))
        if self._store:
            self._store.execute(
                f"ALTER DATABASE {self._store.url.rpartition('/')[2]} SET search_path = public, pg_catalog",
                f"SELECT setval('public.clock_offset', {offset})",
            )

    def now(self):
        return time.time() + self.offset
