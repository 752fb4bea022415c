"""Time. Stamps and all other instants are integers: microseconds since 1970, UTC."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

Clock = Callable[[], int]

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
LAST_SECOND = 253402300799  # of the year 9999, in Unix seconds

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIMESTAMP = re.compile(
    r"\d{4}-?\d\d-?\d\d[T ]\d\d:?\d\d(:?\d\d([.,]\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?", re.ASCII | re.IGNORECASE
)


def system_clock() -> int:
    return time.time_ns() // 1000


def micros(seconds: float) -> int:
    return round(seconds * SECOND)


def parse_timestamp(text: str) -> int | None:
    """An ISO 8601 date with a time, in UTC unless it has an offset. None for anything else."""
    if not _TIMESTAMP.fullmatch(text):
        return None
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def in_utc(text: str) -> str | None:
    """A timestamp as a zoneless one in a row is written: in UTC, and with no zeros at the end of its fraction."""
    instant = parse_timestamp(text)
    with suppress(OverflowError):  # its offset takes it out of the years 1 to 9999
        if instant is not None:
            return to_datetime(instant).replace(tzinfo=None).isoformat(timespec="microseconds").rstrip("0").rstrip(".")
    return None


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant)
