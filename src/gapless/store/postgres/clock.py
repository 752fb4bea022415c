"""The database's clock, which all servers share, read without asking it."""

import time

NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


def ticks() -> int:
    return time.monotonic_ns() // 1000


class DatabaseClock:
    """Follows the database's clock as an offset from this machine's monotonic one."""

    def __init__(self, reading: int) -> None:
        self._offset = reading - ticks()

    def now(self) -> int:
        return ticks() + self._offset

    def observe(self, reading: int, asked: int, answered: int) -> None:
        """Take in a reading that the database made between two ticks.

        The offset moves only as far as the reading proves it wrong, so a slow answer does it no harm.
        """
        self._offset = min(max(self._offset, reading - answered), reading - asked)
