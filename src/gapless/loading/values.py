"""Converts a cell to a column's type, and refuses it if anything would be lost."""

import sys
from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal

import msgspec

from gapless.loading.kinds import INT64, Column, Kind
from gapless.loading.parsing import CodeError, Spelling

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_EXPECTED = {
    Kind.BOOLEAN: "true or false",
    Kind.INTEGER: "a whole number",
    Kind.DECIMAL: "a number",
    Kind.FLOAT: "a number",
    Kind.DATE: "a date",
    Kind.TIMESTAMP: "a date and time, to the microsecond",
    Kind.TIMESTAMPTZ: "a date and time, to the microsecond",
    Kind.JSON: "JSON",
    Kind.BYTES: "base64",
}


class MisfitError(Exception):
    """A cell that its column cannot hold. `reason` completes a sentence that starts with the cell."""

    def __init__(self, text: str, reason: str) -> None:
        self.text = text
        self.reason = reason


class _LossError(Exception):
    """The value is of the right family, but would not survive."""


class Converter(dict[str | None, object]):
    """Maps a column's cells to what the drivers take. Exports repeat their values, so it remembers them."""

    def __init__(self, column: Column, kind: Kind, spelling: Spelling) -> None:
        self.assumptions: set[str] = set()
        self._column = column
        self._kind = kind
        self._spelling = spelling
        self._convert: Callable[[str], object] = getattr(self, f"_{kind}")

    def __missing__(self, text: str | None) -> object:
        value = None
        if text is not None and not self._spelling.is_missing(text):
            try:
                value = self._convert(text)
            except CodeError:
                reason = f"would lose a zero, a sign or a letter as a number (--type COL={self._kind} allows that)"
                raise MisfitError(text, reason) from None
            except _LossError as loss:
                raise MisfitError(text, str(loss)) from None
            except (ValueError, KeyError, OverflowError, RecursionError, msgspec.DecodeError):
                raise MisfitError(text, f"is not {_EXPECTED[self._kind]}") from None
        elif text:
            self.assumptions.add(f"{text!r} is read as null")
        self[text] = value
        return value

    def _boolean(self, text: str) -> bool:
        return _BOOLEANS[text.lower()]

    def _integer(self, text: str) -> int:
        number = self._spelling.number(text)
        if (whole := int(number)) != number:
            raise ValueError
        if whole not in INT64:
            raise _LossError("is too large for a 64-bit integer")
        return whole

    def _decimal(self, text: str) -> str:
        digits = format(Decimal(self._spelling.number(text)), "f")
        if self._column.places is not None and len(digits.partition(".")[2].rstrip("0")) > self._column.places:
            raise _LossError(f"would be rounded to {self._column.places} decimal places")
        return digits

    def _float(self, text: str) -> float:
        number = self._spelling.number(text)
        if not self._spelling.trusted and not fits_float(text, self._spelling):
            raise _LossError("has more digits than a float keeps (--type COL=float rounds it)")
        return float(number)

    def _date(self, text: str) -> str:
        moment = self._moment(text)
        if moment.time() != time() or moment.utcoffset():
            raise _LossError("would lose its time of day")
        return moment.date().isoformat()

    def _timestamp(self, text: str) -> str:
        moment = self._moment(text)
        if moment.utcoffset():
            raise _LossError("would lose its offset from UTC")
        return moment.isoformat().removesuffix("+00:00")

    def _timestamptz(self, text: str) -> str:
        moment = self._moment(text)
        if moment.tzinfo:
            moment = moment.astimezone(UTC)
        else:
            self.assumptions.add("times with no offset are read as UTC")
        return moment.isoformat().removesuffix("+00:00") + "Z"

    def _json(self, text: str) -> str:
        msgspec.json.decode(text, type=msgspec.Raw)
        return text

    def _bytes(self, text: str) -> bytes:
        return b64decode(text, validate=True)

    def _text(self, text: str) -> str:
        return text

    def _moment(self, text: str) -> datetime:
        moment: date = self._spelling.moment(text)
        return moment if isinstance(moment, datetime) else datetime.combine(moment, time())


def fits_float(text: str, spelling: Spelling) -> bool:
    """Whether a float gives back every digit of a number, be it printed in the shortest way or with %.17g."""
    if len(text) <= sys.float_info.dig and "e" not in text.lower():
        return True
    exact = Decimal(spelling.number(text))
    return exact in (Decimal(repr(float(exact))), Decimal(f"{float(exact):.17g}"))
