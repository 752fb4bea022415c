"""Judges a column's type and spelling from all of its values. It never picks between two readings that differ."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import filterfalse, islice

from gapless.loading.kinds import INT64, MOMENTS, NUMBERS, Kind
from gapless.loading.options import Options
from gapless.loading.parsing import DATE_FORMATS, ISO_DATE, MISSING, PLAIN_INTEGER, CodeError, Spelling
from gapless.loading.spool import Field, Sheet, shown
from gapless.loading.values import fits_float

_SAMPLE = 200
_KEPT = "The column is made text; to change that, drop it or the table, and load again"
_DATE_LIKE = re.compile(r"[0-9]{1,2}([/.-])(?:[0-9]{1,2}|[A-Za-z]{3})\1[0-9]{2}(?:[0-9]{2})?(?: [0-9].*)?")


class AmbiguousError(Exception):
    """The message says where, what the readings are, and which flag settles it."""


class Judge:
    def __init__(self, sheet: Sheet, field: Field, options: Options, *, exact: bool) -> None:
        """`exact` says whether the source has decimals of any length, and a NaN."""
        self._sheet, self._field, self._options, self._exact = sheet, field, options, exact
        missing = MISSING
        if field.kind is not None:  # then nobody typed "NA"
            missing = frozenset({""} if field.kind == Kind.TEXT else () if exact else {"nan"})
        self._plain = Spelling(options.decimal or ".", options.date_format or "%Y-%m-%d", missing=missing)

    def spelling(self, kind: Kind) -> Spelling:
        """How the column writes values of this kind."""
        if kind in NUMBERS and not (self._options.decimal or self._sheet.typed):
            return self._decimal_mark()
        if kind in MOMENTS and not self._options.date_format:
            candidates = [replace(self._plain, date_format=each) for each in DATE_FORMATS]
            spelled = (text for text in self._values() if not ISO_DATE.match(text))
            return self._settle(candidates, Spelling.moment, spelled, lambda s: f"--date-format '{s.date_format}'")
        return replace(self._plain, missing=frozenset()) if kind == Kind.TEXT else self._plain

    def kind(self, *, is_key: bool) -> Kind:
        """The narrowest kind that loses nothing. Where that is text for a reason worth knowing, warns."""
        if self._field.kind == Kind.DECIMAL:
            return self._decimals(self._plain, is_key)
        if self._field.kind is not None:
            return self._field.kind
        if next(self._values(), None) is None:
            return self._as_text(None, "has no values to judge its type by")
        if self._field.mixed:
            return self._as_text(None, "mixes strings with other values")
        if not self._sheet.typed and all(text.lower() in ("true", "false") for text in self._values()):
            return Kind.BOOLEAN
        try:
            return (None if self._sheet.typed else self._numbers(is_key)) or self._dates() or Kind.TEXT
        except AmbiguousError as doubt:
            self._sheet.warnings.append(f"{doubt} {_KEPT} with that flag.")
            return Kind.TEXT

    def _numbers(self, is_key: bool) -> Kind | None:
        spelling = self.spelling(Kind.DECIMAL)
        kind = Kind.INTEGER
        for text in filterfalse(PLAIN_INTEGER.fullmatch, self._values()):
            try:
                number = spelling.number(text)
            except CodeError:
                return Kind.TEXT
            except ValueError:
                return (
                    self._as_text(text, "is not a number, unlike other cells")
                    if self._mostly(spelling.number)
                    else None
                )
            if isinstance(number, int):
                if number not in INT64:  # a long id
                    return Kind.TEXT
            else:
                kind = Kind.DECIMAL
        return self._decimals(spelling, is_key) if kind == Kind.DECIMAL else kind

    def _decimals(self, spelling: Spelling, is_key: bool) -> Kind:
        """Prices that are all 12.00 today will not be tomorrow, but a key of 12.0 is an integer via a data frame."""
        with suppress(ValueError, OverflowError):  # NaN, infinity, or what conversion will refuse
            if is_key and all(int(n) == n and int(n) in INT64 for n in map(spelling.number, self._values())):
                return Kind.INTEGER
        for text in () if self._exact else self._values():
            try:
                if not fits_float(text, spelling):
                    return self._as_text(text, "has more digits than SQLite keeps in a number")
            except ValueError:  # a JSON number with hundreds of digits
                return self._as_text(text, "is too long for a number")
        return Kind.DECIMAL

    def _dates(self) -> Kind | None:
        spelling = self.spelling(Kind.DATE)
        kind = Kind.DATE
        for text in self._values():
            try:
                moment = spelling.moment(text)
            except ValueError:
                if self._mostly(spelling.moment) or self._mostly(_DATE_LIKE.fullmatch):
                    return self._as_text(text, "cannot be read as a date without the right --date-format")
                return None
            if isinstance(moment, datetime) and kind != Kind.TIMESTAMPTZ:
                kind = Kind.TIMESTAMPTZ if moment.tzinfo else Kind.TIMESTAMP
        return kind

    def _decimal_mark(self) -> Spelling:
        """12.500 is taken at face value, unless the file or the column gives cause to think of decimal commas."""
        if not self._sheet.decimal_commas_likely and not self._field.has_commas:
            return self._plain
        marked = (text for text in self._values() if not text.isdecimal())
        comma = replace(self._plain, decimal=",")
        settled = self._settle([self._plain, comma], Spelling.number, marked, lambda s: f"--decimal {s.decimal}")
        # Where commas also part the cells, "1,2" may as well be a list.
        if settled == comma and self._sheet.delimiter == "," and self._mostly(comma.number):
            text = next(text for text in self._values() if not text.isdecimal())
            raise AmbiguousError(
                f"{self._sheet.find(self._field, text)}: {shown(text)} may or may not be a number. "
                "The file may have decimal commas (pass --decimal ,)."
            )
        return settled

    def _settle(
        self,
        candidates: list[Spelling],
        read: Callable[[Spelling, str], object],
        values: Iterator[str],
        flag: Callable[[Spelling], str],
    ) -> Spelling:
        """Strike out the spellings that a value contradicts, until one is left or those left all agree."""
        doubt = None
        for text in values:
            readings = {}
            for spelling in candidates:
                with suppress(ValueError):
                    readings[spelling] = read(spelling, text)
            if len(readings) < 2:  # if none fits, whoever reads the value next will say so
                return next(iter(readings or candidates))
            candidates = list(readings)
            if doubt is None and len(set(readings.values())) > 1:
                doubt = text, readings
        if doubt:
            choices = " or ".join(f"{value} (pass {flag(spelling)})" for spelling, value in doubt[1].items())
            raise AmbiguousError(f"{self._sheet.find(self._field, doubt[0])}: {shown(doubt[0])} could be {choices}.")
        return candidates[0]

    def _values(self) -> Iterator[str]:
        return filterfalse(self._plain.is_missing, self._sheet.values(self._field))

    def _mostly(self, read: Callable[[str], object]) -> bool:
        sample, fitting = list(islice(self._values(), _SAMPLE)), 0
        for text in sample:
            with suppress(ValueError):
                fitting += read(text) is not None
        return 2 * fitting >= len(sample)

    def _as_text(self, text: str | None, reason: str) -> Kind:
        """Warn of a value, or with None of the whole column."""
        subject = f"{self._sheet.name}: column {self._field.name!r}"
        if text is not None:
            subject = f"{self._sheet.find(self._field, text)}: {shown(text)}"
        self._sheet.warnings.append(f"{subject} {reason}. {_KEPT} with the cells mended, or with --type.")
        return Kind.TEXT
