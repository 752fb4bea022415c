"""Converts a cell to a column's type, and refuses it if anything would be lost."""

import math
import re
import shlex
import sys
from array import array
from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal

import msgspec

from gapless.loading.amounts import split_amount
from gapless.loading.kinds import INT64, Kind, TargetColumn
from gapless.loading.parsing import CODE, PLAIN_INTEGER, SHORT_DECIMAL, AmountError, CodeError, Spelling
from gapless.loading.spool import Cell, text_of

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_NUMERAL = re.compile(r"[+-]?[0-9]++(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?")
_EXPECTED = {
    Kind.TEXT: "text that this column can keep",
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


class BadCellError(Exception):
    """A cell that its column cannot hold. `reason` completes a sentence that starts with the cell."""

    def __init__(self, cell: Cell, reason: str, hint: str | None = None) -> None:
        self.cell, self.reason, self.hint = cell, reason, hint


class _LossError(Exception):
    """The value is of the right family, but would not survive. Its arguments are the reason, and perhaps a hint."""


class Converter(dict[Cell, object]):
    """Maps a column's cells to what the drivers take. Exports repeat their values, so it remembers them."""

    def __init__(self, column: TargetColumn, kind: Kind, spelling: Spelling, *, rounds: bool) -> None:
        self.nulled: set[str] = set()  # words such as NA that it took for null
        self.assumed_utc = False
        self._column = column
        self._kind = kind
        self._spelling = spelling
        self._rounds = rounds
        self._currency: str | None = None
        self._booleans = _BOOLEANS | dict.fromkeys(spelling.true, True) | dict.fromkeys(spelling.false, False)
        # A bound method would make a cycle, and keep what is remembered in memory while other tables are loaded.
        self._convert = _CONVERSIONS[kind]

    def __missing__(self, cell: Cell) -> object:
        value = None
        text = text_of(cell, self._spelling.decimal) if isinstance(cell, bytes) else cell
        if text and self._kind != Kind.TEXT:
            text = text.strip()
        if text is not None and not self._spelling.is_missing(text):
            try:
                value = self._convert(self, text)
            except (CodeError, AmountError) as error:
                reason = "would lose a zero, a sign or a letter as a number"
                if isinstance(error, AmountError):
                    reason = "has a currency or an accountant's sign"
                flag = shlex.quote(f"{self._column.name}={Kind.DECIMAL if self._kind == Kind.FLOAT else self._kind}")
                raise BadCellError(cell, reason, f"To read it as a number, pass --type {flag}.") from None
            except _LossError as loss:
                raise BadCellError(cell, *loss.args) from None
            except (ValueError, KeyError, OverflowError, RecursionError, msgspec.DecodeError):
                raise BadCellError(cell, f"is not {_EXPECTED[self._kind]}") from None
        elif text:
            self.nulled.add(text)
        self[cell] = value
        return value

    def _boolean(self, text: str) -> bool:
        return self._booleans[text.lower()]

    def _number(self, text: str) -> int | Decimal:
        number = self._spelling.number(text)
        may_have_currency = self._spelling.is_number and not (text[0].isdigit() and text[-1].isdigit())
        if may_have_currency and (amount := split_amount(text)) and amount.currency:
            self._currency = self._currency or amount.currency
            if amount.currency != self._currency:
                raise _LossError(
                    f"is in another currency than the column's earlier cells, which are in {self._currency}",
                    "Export the currency as a column of its own, or load this one as text.",
                )
        return number

    def _integer(self, text: str) -> int:
        if PLAIN_INTEGER.fullmatch(text):  # a short cut for most cells
            return int(text)
        number = self._number(text)
        if (whole := int(number)) != number:
            raise ValueError
        if whole not in INT64:
            raise _LossError("is too large for a 64-bit integer")
        return whole

    def _decimal(self, text: str) -> str:
        digits = format(Decimal(self._number(text)), "f")
        if self._column.places is not None and len(digits.partition(".")[2].rstrip("0")) > self._column.places:
            raise _LossError(f"would be rounded to {self._column.places} decimal places")
        return digits

    def _float(self, text: str) -> float:
        if self._spelling.decimal == "." and not self._column.is_single and SHORT_DECIMAL.fullmatch(text):
            return float(text)  # a short cut for most cells
        number = float(self._number(text))
        if self._rounds:
            return number
        if not fits_float(text, self._spelling) or (self._column.is_single and not _fits_single(number)):
            flag = shlex.quote(f"{self._column.name}=float")
            raise _LossError("has more digits than the column's floats keep", f"To round it, pass --type {flag}.")
        return number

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
            self.assumed_utc = True
        return moment.isoformat().removesuffix("+00:00") + "Z"

    def _json(self, text: str) -> str:
        msgspec.json.decode(text, type=msgspec.Raw)
        return self._text(text)

    def _bytes(self, text: str) -> bytes:
        return b64decode(text, validate=True)

    def _text(self, text: str) -> str:
        if self._column.makes_numbers and _NUMERAL.fullmatch(text):
            is_whole = text.removeprefix("-").isdigit() and len(text) < 21 and int(text) in INT64
            if CODE.fullmatch(text) or not (is_whole or fits_float(text, Spelling(is_number=True))):
                raise _LossError(
                    f"would lose a digit or a sign, since a {self._column.declared} column makes it a number",
                    "Give the column the type TEXT.",
                )
        return text

    def _moment(self, text: str) -> datetime:
        moment: date = self._spelling.moment(text)
        if not isinstance(moment, datetime):
            return datetime.combine(moment, time())
        if self._column.places is not None and moment.microsecond % 10 ** (6 - self._column.places):
            raise _LossError(f"would be rounded to {self._column.places} decimal places of a second")
        return moment


_CONVERSIONS: dict[Kind, Callable[[Converter, str], object]] = {
    Kind.BOOLEAN: Converter._boolean,
    Kind.INTEGER: Converter._integer,
    Kind.DECIMAL: Converter._decimal,
    Kind.FLOAT: Converter._float,
    Kind.DATE: Converter._date,
    Kind.TIMESTAMP: Converter._timestamp,
    Kind.TIMESTAMPTZ: Converter._timestamptz,
    Kind.JSON: Converter._json,
    Kind.BYTES: Converter._bytes,
    Kind.TEXT: Converter._text,
}


def _fits_single(number: float) -> bool:
    """Whether a float of 32 bits gives back as many digits as the number has."""
    [single] = array("f", [number])
    digits = len(Decimal(repr(number)).normalize().as_tuple().digits)
    return not math.isfinite(number) or float(f"{single:.{digits}g}") == number


def fits_float(text: str, spelling: Spelling) -> bool:
    """Whether a float gives back every digit of a number, be it printed in its shortest form or as %.16g or %.17g."""
    if len(text) <= sys.float_info.dig and "e" not in text.lower():
        return True
    exact = Decimal(spelling.number(text))
    return any(exact == Decimal(format(float(exact), way)) for way in ("", ".16g", ".17g"))
