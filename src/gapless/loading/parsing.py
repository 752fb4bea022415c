"""Reads numbers, dates and times as people write them. Text that is none raises ValueError."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache

from gapless.loading.amounts import split_amount

# Two-digit years are left out: their century, and often the order of the parts, would be a guess.
DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "\\n", "nan", "-nan"})
ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# A line that is written as in the countries with decimal commas.
SIGN_OF_DECIMAL_COMMAS = re.compile(
    r"""^[^0-9\n]{0,5}(?:
        [0-9][0-9.\ \xa0\u202f]*+,(?:[0-9]{1,2}|[0-9]{4,}|-)      # 1.250,50
        | (?:0|[0-9]{4,}|[0-9]{1,3}(?:\.[0-9]{3})+),[0-9]{3}       # 0,125
        | [0-9]{1,3}\.[0-9]{3}(?:\.[0-9]{3}|\s?€|\s?EUR)           # 1.250.000
        | [0-9]{1,2}\.[0-9]{1,2}\.[0-9]{4}(?:\ [0-9:]+)?           # 25.12.2026
    )[^0-9\n]{0,5}$""",
    re.MULTILINE | re.VERBOSE,
)

# The plain forms are most of any export, and take a short cut.
PLAIN_INTEGER = re.compile(r"-?[1-9][0-9]{0,17}|0")
_PLAIN_DECIMAL = re.compile(r"-?(?:[1-9][0-9]{0,17}|0)\.[0-9]{1,30}")
SHORT_DECIMAL = re.compile(r"-?(?:[1-9][0-9]{0,8}|0)\.[0-9]{1,6}")  # a float keeps any 15 digits
_PLAIN_TIMESTAMP = re.compile(ISO_DATE.pattern + r"[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?Z?")
CODE = re.compile(r"-?0[0-9].*|\+[0-9 ]+|[0-9]+[eE][0-9]+")  # 00601, +4930123456, 12E3
_NOT_FINITE = re.compile(r"[+-]?inf(inity)?|nan", re.IGNORECASE)
_NUMBER = {
    mark: re.compile(
        rf"([+-]?)(?=[{mark}]?[0-9])([0-9]{{0,400}}|[1-9][0-9]{{0,2}}(?:[{group}'\u2019 \xa0\u202f][0-9]{{3}}){{1,20}})"
        rf"(?:[{mark}]([0-9]{{1,400}}))?([eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, group in (".,", ",.")
}
_TIME_OF_DAY = re.compile(
    r"(?:T|,? )([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]{1,6}0*)?)?)\s?([AP]M)? ?(Z|UTC|[+-][0-9:]{2,5})?$",
    re.IGNORECASE,
)


class CodeError(ValueError):
    """The text would read as a number, but it would lose a zero or a sign that may matter."""


class AmountError(ValueError):
    """The text would read as a number, but it would lose its currency, or its brackets would become a minus."""


@dataclass(frozen=True)
class Spelling:
    """How one column writes its values."""

    decimal: str = "."
    date_format: str = "%Y-%m-%d"
    is_number: bool = False  # the user has said so. Then 007 is 7, and ($7) is -7.
    missing: frozenset[str] = MISSING
    true: frozenset[str] = frozenset()  # the user's words, in lower case
    false: frozenset[str] = frozenset()

    def is_missing(self, text: str) -> bool:
        return len(text) < 5 and text.lower() in self.missing

    def number(self, text: str) -> int | Decimal:
        """An int if it is written as one."""
        if PLAIN_INTEGER.fullmatch(text):
            return int(text)
        if (self.decimal == "." and _PLAIN_DECIMAL.fullmatch(text)) or _NOT_FINITE.fullmatch(text):
            return Decimal(text)
        if not (match := _NUMBER[self.decimal].fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))):
            amount = split_amount(text)
            if not amount or not any(pattern.fullmatch(amount.number) for pattern in _NUMBER.values()):
                raise ValueError
            if amount.number != text and not self.is_number:
                raise AmountError
            if not (match := _NUMBER[self.decimal].fullmatch(amount.number)):
                raise ValueError
        if not self.is_number and CODE.fullmatch(text):
            raise CodeError
        sign, whole, fraction, exponent = match.groups("")
        whole = sign + re.sub(r"\D", "", whole)
        return Decimal(f"{whole}.{fraction}{exponent}") if fraction or exponent else int(whole)

    def moment(self, text: str) -> date | datetime:
        """A date if it has no time of day. ISO 8601 is understood whatever the format is."""
        if _PLAIN_TIMESTAMP.fullmatch(text):
            return datetime.fromisoformat(text)
        if len(text) > 60:
            raise ValueError
        clock = _TIME_OF_DAY.search(text)
        try:
            day = _day(text[: clock.start()] if clock else text, self.date_format)
        except ValueError:
            return _by_format(text, self.date_format)
        if clock and _is_time_range(clock[0]):
            raise ValueError
        return datetime.combine(day, _time(*clock.groups(""))) if clock else day


@lru_cache(maxsize=20_000)
def _day(text: str, date_format: str) -> date:
    if ISO_DATE.fullmatch(text):
        return date.fromisoformat(text)
    if re.search("%[HIcX]", date_format):  # the format spells the time of day too
        raise ValueError
    return _by_format(text, date_format).date()


def _by_format(text: str, date_format: str) -> datetime:
    # strptime takes one digit for two, so it would read 1122026, which was 01122026, as 11 February.
    if text.isdigit() and len(text) != len(datetime(2026, 11, 23).strftime(date_format)):
        raise ValueError
    return datetime.strptime(text, date_format)


def _is_time_range(clock: str) -> bool:
    """10:00-11:00 is more likely an appointment than a time with an offset from UTC."""
    found = re.fullmatch(r",? ([0-9]{1,2}:[0-9]{2}) ?-([0-9]{2}:[0-9]{2})", clock)
    return found is not None and found[1].zfill(5) < found[2]


def _time(hour: str, rest: str, half: str, zone: str) -> time:
    if half and not 1 <= int(hour) <= 12:
        raise ValueError
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    return time.fromisoformat(f"{hours:02}{rest}{'Z' if zone.isalpha() else zone}")
