"""Judges a column's type and spelling from all of its values. It never picks between two readings that differ."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import filterfalse, islice

from gapless.loading.amounts import split_amount
from gapless.loading.kinds import INT64, MOMENTS, NUMBERS, Column, Kind
from gapless.loading.options import Options
from gapless.loading.parsing import DATE_FORMATS, ISO_DATE, MISSING, PLAIN_INTEGER, AmountError, CodeError, Spelling
from gapless.loading.spool import Field, Sheet, shown, text_of
from gapless.loading.values import fits_float

_SAMPLE = 200
_KEPT = "The column is made text; to change that, drop it or the table, and load again"
_DATE_LIKE = re.compile(r"[0-9]{1,2}([/.-])(?:[0-9]{1,2}|[A-Za-z]{3})\1[0-9]{2}(?:[0-9]{2})?(?: [0-9].*)?")
_POINTS_MAY_GROUP = re.compile(r"[^0-9]*[1-9][0-9]{0,2}(?:\.[0-9]{3})+[^0-9]*")
_WHOLE = re.compile(r"-?[0-9]+(?:\.0)?")
_FEW_PLACES = re.compile(r", *[0-2] *\)")  # in a declared type


class AmbiguousError(Exception):
    """The message says where, what the readings are, and which flag settles it."""

    def __init__(self, message: str, flag: str) -> None:
        super().__init__(message)
        self.flag = flag


class Judge:
    def __init__(self, sheet: Sheet, field: Field, options: Options, asked: Kind | None, *, exact: bool) -> None:
        """`asked` is the type that the user gave. `exact` says if the source has decimals of any length, and a NaN."""
        self._sheet, self._field, self._options, self._exact = sheet, field, options, exact
        self._given = _given_kind(field, sheet)
        missing = MISSING
        if self._given is not None:  # then nobody typed "NA"
            missing = frozenset({""} if self._given == Kind.TEXT else () if exact else {"nan"})
        self._plain = Spelling(
            decimal="." if self._given in NUMBERS else options.decimal or ".",
            date_format=options.date_format or "%Y-%m-%d",
            is_number=asked in NUMBERS,
            missing=missing - options.true - options.false,
            true=options.true,
            false=options.false,
        )

    def spelling(self, kind: Kind, column: Column | None = None) -> Spelling:
        """How the files write values of this kind. `column` is the table's, if it has one yet."""
        if kind in NUMBERS and not self._options.decimal and self._given not in NUMBERS:
            return self._decimal_mark(has_few_places=kind == Kind.INTEGER or _has_few_places(column))
        if kind in MOMENTS and not self._options.date_format:
            candidates = [replace(self._plain, date_format=each) for each in DATE_FORMATS]
            spelled = filterfalse(ISO_DATE.match, self._values())
            return self._settle(candidates, Spelling.moment, spelled, "--date-format", lambda s: f"'{s.date_format}'")
        if kind == Kind.JSON:
            return replace(self._plain, decimal=".")
        return replace(self._plain, missing=frozenset()) if kind == Kind.TEXT else self._plain

    def kind(self, *, is_key: bool) -> Kind:
        """The narrowest kind that loses nothing. Where that is text for a reason worth knowing, warns."""
        if self._given == Kind.DECIMAL:
            return self._decimals(self._plain, is_key)
        if self._given not in (None, Kind.TEXT):
            return self._given
        is_empty = next(self._values(), None) is None
        if not is_empty and self._is_boolean(is_key):
            return Kind.BOOLEAN
        if self._given:
            return self._given
        if is_empty:
            return self._as_text(None, "has no values to judge its type by")
        if len(self._field.kinds) > 1:
            return self._as_text(None, "mixes strings with other values")
        try:
            return (self._numbers(is_key) if self._sheet.family == "grid" else None) or self._dates() or Kind.TEXT
        except AmbiguousError as doubt:
            self._warn(doubt.flag, f"{doubt} {_KEPT} with that flag.")
            return Kind.TEXT

    def _is_boolean(self, is_key: bool) -> bool:
        words = frozenset() if is_key else self._plain.true | self._plain.false  # they may be 1 and 0
        if self._sheet.family == "grid":
            words |= {"true", "false"}
        return all(text.lower() in words for text in self._values())

    def _numbers(self, is_key: bool) -> Kind | None:
        spelling = self.spelling(Kind.DECIMAL)
        kind = None
        for text in filterfalse(PLAIN_INTEGER.fullmatch, self._values(spelling.decimal)):
            try:
                number = spelling.number(text)
            except CodeError:
                return Kind.TEXT
            except ValueError as error:
                if isinstance(error, AmountError) and self._mostly(split_amount):
                    remedy = f"with --type {shlex.quote(f'{self._field.name}=decimal')}"
                    return self._as_text(text, "is a number with a currency or an accountant's sign", remedy)
                if self._mostly(spelling.number, spelling.decimal):
                    return self._as_text(text, "is not a number, unlike other cells")
                return None
            if not isinstance(number, int):
                kind = Kind.DECIMAL
            elif number not in INT64:  # a long id
                return Kind.TEXT
            else:
                kind = kind or Kind.INTEGER
        if kind is None:
            return Kind.INTEGER
        if all(text.isalpha() for text in self._values()):  # words such as Inf, with no number beside them
            return Kind.TEXT
        # As a key, 1.10 or 123 456 789 is a code. But 12.0 is an integer that has been through a data frame.
        is_code = is_key and not all(map(_WHOLE.fullmatch, self._texts()))
        if is_code and (kind == Kind.DECIMAL or not self._options.decimal):
            return Kind.TEXT
        if kind == Kind.DECIMAL:
            self._warn_if_versions()
            return self._decimals(spelling, is_key)
        return kind

    def _warn_if_versions(self) -> None:
        sample = dict.fromkeys(islice(self._texts(), 10 * _SAMPLE))
        for text in sample:
            if re.fullmatch(r"[0-9]+\.[1-9]0", text) and text[:-1] in sample:
                self._warn(
                    "versions",
                    f"{self._sheet.find(self._field, text)}: {shown(text)} and {shown(text[:-1])} are read as the same "
                    "number. If they are codes, drop the column or the table, and load again with --type COL=text.",
                )
                return

    def _decimals(self, spelling: Spelling, is_key: bool) -> Kind:
        """Prices that are all 12.00 today will not be tomorrow, but a key of whole numbers stays one."""
        with suppress(ValueError, OverflowError):  # NaN, infinity, or what conversion will refuse
            numbers = map(spelling.number, self._values(spelling.decimal))
            if is_key and all(int(n) == n and int(n) in INT64 for n in numbers):
                return Kind.INTEGER
        for text in () if self._exact else self._values(spelling.decimal):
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

    def _decimal_mark(self, *, has_few_places: bool) -> Spelling:
        """12.500 is taken at face value, unless the files or the table give cause to think of decimal commas."""

        def marked() -> Iterator[str]:
            return (text for text in self._texts() if "." in text or "," in text)

        if not self._field.has_commas:
            first = next(marked(), None) if self._field.may_have_points else None
            if first is None or not all(map(_POINTS_MAY_GROUP.fullmatch, marked())):
                return self._plain
            if not has_few_places and not self._sheet.decimal_commas_likely:
                return self._plain
        comma = replace(self._plain, decimal=",")
        settled = self._settle([self._plain, comma], Spelling.number, marked(), "--decimal", lambda s: s.decimal)
        # Where commas also part the cells, "1,2" may as well be a list.
        may_be_lists = not self._plain.is_number and any(file.delimiter == "," for file in self._sheet.files)
        if settled == comma and may_be_lists and self._mostly(comma.number, ","):
            text = next(marked())
            raise AmbiguousError(
                f"{self._sheet.find(self._field, text)}: {shown(text)} may or may not be a number. "
                "The file may have decimal commas (pass --decimal ,).",
                "--decimal",
            )
        return settled

    def _settle(
        self,
        candidates: list[Spelling],
        read: Callable[[Spelling, str], object],
        values: Iterator[str],
        flag: str,
        argument: Callable[[Spelling], str],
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
            text, readings = doubt
            choices = " or ".join(f"{value} (pass {flag} {argument(each)})" for each, value in readings.items())
            raise AmbiguousError(f"{self._sheet.find(self._field, text)}: {shown(text)} could be {choices}.", flag)
        return candidates[0]

    def _values(self, decimal: str = ".") -> Iterator[str]:
        """All as text. The cells that are stored as numbers get this decimal mark, so that they keep their value."""
        cells = self._sheet.values(self._field)
        if self._sheet.has_number_cells:
            cells = (text_of(cell, decimal) for cell in cells)
        return filterfalse(self._plain.is_missing, cells)

    def _texts(self) -> Iterator[str]:
        """Only those that someone wrote as text, which alone say anything of the spelling."""
        cells = self._sheet.values(self._field)
        if self._sheet.has_number_cells:
            cells = (cell for cell in cells if isinstance(cell, str))
        return filterfalse(self._plain.is_missing, cells)

    def _mostly(self, read: Callable[[str], object], decimal: str = ".") -> bool:
        sample, fitting = list(islice(self._values(decimal), _SAMPLE)), 0
        for text in sample:
            with suppress(ValueError):
                fitting += read(text) is not None
        return 2 * fitting >= len(sample)

    def _as_text(self, text: str | None, reason: str, remedy: str = "") -> Kind:
        """Warn of a value, or with None of the whole column."""
        if text is None:
            self._warn(reason, f"{self._sheet.name}: column {self._field.name!r} {reason}. {_KEPT} with --type.")
        else:
            remedy = remedy or "with the cells mended, or with --null or --type"
            self._warn(reason, f"{self._sheet.find(self._field, text)}: {shown(text)} {reason}. {_KEPT} {remedy}.")
        return Kind.TEXT

    def _warn(self, kind: str, message: str) -> None:
        self._sheet.warnings.add(kind, message, "column", self._field.name)


def _given_kind(field: Field, sheet: Sheet) -> Kind | None:
    """The kind that the files themselves give a field, if they give it one."""
    kinds = field.kinds
    if kinds == {Kind.TEXT} and sheet.family == "JSON":
        return None  # strings may be dates, for which JSON has no type
    if len(kinds) == 1 or (kinds and (kinds <= set(NUMBERS) or kinds <= set(MOMENTS))):
        return max(kinds, key=list(Kind).index)
    return Kind.JSON if kinds and kinds <= {Kind.JSON, Kind.BOOLEAN, *NUMBERS} else None


def _has_few_places(column: Column | None) -> bool:
    """Whether the table says that its numbers have under three decimal places, as money does."""
    return bool(column and (column.places in (0, 1, 2) or _FEW_PLACES.search(column.declared)))
