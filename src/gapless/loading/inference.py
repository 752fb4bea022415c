"""Judges a column's type and spelling from all of its values."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import filterfalse, islice

from gapless.loading.ambiguity import AmbiguousError, settle_date_format, settle_decimal_mark
from gapless.loading.amounts import split_amount
from gapless.loading.evidence import SAMPLE, Evidence
from gapless.loading.kinds import INT64, MOMENTS, NUMBERS, Kind
from gapless.loading.options import Options
from gapless.loading.parsing import MISSING, PLAIN_INTEGER, SHORT_DECIMAL, AmountError, CodeError, Spelling
from gapless.loading.spool import Field, Spool, shown
from gapless.loading.values import fits_float

_KEPT = "The column is made text; to change that, drop it or the table, and load again"
_IF_CODES = "If the column holds codes, drop it or the table, and load again with --type COL=text."
_DATE_LIKE = re.compile(r"[0-9]{1,2}([/.-])(?:[0-9]{1,2}|[A-Za-z]{3})\1[0-9]{2}(?:[0-9]{2})?(?: [0-9].*)?")
_GROUPED_CODE = re.compile(r"[0-9]{3}(?:[ .][0-9]{3}){2,3}")  # as in 612 345 678 or 192.168.100.200
_WHOLE = re.compile(r"-?[0-9]+(?:\.0)?")


class Judge:
    def __init__(self, spool: Spool, field: Field, options: Options, asked: Kind | None, *, exact: bool) -> None:
        """`asked` is the type that the user gave. `exact` says if the source has decimals of any length, and a NaN."""
        self._spool, self._field, self._options, self._exact = spool, field, options, exact
        self._given = _given_kind(field, spool)
        self._plain = Spelling(
            decimal="." if self._given in NUMBERS else options.decimal or ".",
            date_format=options.date_format or "%Y-%m-%d",
            is_number=asked in NUMBERS,
            missing=_words_for_null(self._given, exact=exact) - options.true - options.false,
            true=options.true,
            false=options.false,
        )
        self._evidence = Evidence(spool, field, self._plain.is_missing)

    def spelling(self, kind: Kind, table_doubts_points: Callable[[], bool]) -> Spelling:
        """How the files write values of this kind. The callback says if the table would rather read 1.500 as 1500."""
        spelling = self._spelling(kind, self._evidence, table_doubts_points)
        # Each file may come from another system, so what one shows does not prove how another is written.
        for file in self._spool.files if len(self._spool.files) > 1 else ():
            try:
                self._spelling(kind, replace(self._evidence, within=file), table_doubts_points)
            except AmbiguousError as doubt:
                self._evidence.warn(f"{doubt.flag} of other files", f"{doubt} It is read as the other files write it.")
                break
        return spelling

    def _spelling(self, kind: Kind, evidence: Evidence, table_doubts_points: Callable[[], bool]) -> Spelling:
        if kind in NUMBERS and not self._options.decimal and self._given not in NUMBERS:
            return settle_decimal_mark(evidence, self._plain, table_doubts_points)
        if kind in MOMENTS and not self._options.date_format:
            return settle_date_format(evidence, self._plain)
        if kind == Kind.JSON:
            return replace(self._plain, decimal=".")
        return replace(self._plain, missing=frozenset()) if kind == Kind.TEXT else self._plain

    def kind(self, *, is_key: bool) -> Kind:
        """The narrowest kind that loses nothing. Where that is text for a reason worth knowing, warns."""
        if self._given == Kind.DECIMAL:
            return self._decimals(self._plain, is_key)
        if self._given not in (None, Kind.TEXT):
            return self._given
        is_empty = next(self._evidence.values(), None) is None
        if not is_empty and self._is_boolean(is_key):
            return Kind.BOOLEAN
        if self._given:
            return self._given
        if is_empty:
            return self._as_text(None, "has no values to judge its type by")
        if len(self._field.kinds) > 1:
            return self._as_text(None, "mixes strings with other values")
        try:
            numbers = self._numbers(is_key) if self._spool.family == "grid" else self._amounts(())
            return numbers or self._dates() or Kind.TEXT
        except AmbiguousError as doubt:
            self._evidence.warn(doubt.flag, f"{doubt} {_KEPT} with that flag.")
            return Kind.TEXT

    def _is_boolean(self, is_key: bool) -> bool:
        words = frozenset() if is_key else self._plain.true | self._plain.false  # they may be 1 and 0
        if self._spool.family == "grid":
            words |= {"true", "false"}
        return all(text.lower() in words for text in self._evidence.values())

    def _numbers(self, is_key: bool) -> Kind | None:
        spelling = self._spelling(Kind.DECIMAL, self._evidence, lambda: False)
        kind = None
        for text in filterfalse(PLAIN_INTEGER.fullmatch, self._evidence.values(spelling.decimal)):
            if spelling.decimal == "." and SHORT_DECIMAL.fullmatch(text):  # a short cut for most cells
                kind = Kind.DECIMAL
                continue
            try:
                number = spelling.number(text)
            except CodeError:
                return Kind.TEXT
            except ValueError:
                if self._amounts([text]):
                    return Kind.TEXT
                if self._evidence.mostly(spelling.number, spelling.decimal):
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
        if all(text.isalpha() for text in self._evidence.values()):  # words such as Inf, with no number beside them
            return Kind.TEXT
        # As a key, 1.10 or 123 456 789 is a code. But 12.0 is an integer that has been through a data frame.
        is_code = is_key and not all(map(_WHOLE.fullmatch, self._evidence.texts()))
        if is_code and (kind == Kind.DECIMAL or not self._options.decimal):
            return Kind.TEXT
        if kind == Kind.DECIMAL:
            self._warn_if_versions()
            return self._decimals(spelling, is_key)
        self._warn_if_grouped_codes()
        return kind

    def _amounts(self, suspects: Iterable[str]) -> Kind | None:
        """Text, with a warning, if --type would make numbers of the column."""
        if not self._evidence.mostly(split_amount):
            return None
        for text in (*suspects, *islice(self._evidence.texts(), SAMPLE)):
            try:
                self._plain.number(text)
            except AmountError:
                remedy = f"with --type {shlex.quote(f'{self._field.name}=decimal')}"
                return self._as_text(text, "is a number with a currency or an accountant's sign", remedy)
            except ValueError:
                continue
        return None

    def _warn_if_versions(self) -> None:
        """A program that writes the number 1.10 would not also write 1.1, or 1.9."""
        sample = dict.fromkeys(islice(self._evidence.texts(), 10 * SAMPLE))
        for text in filter(re.compile(r"[0-9]+\.[1-9]0").fullmatch, sample):
            follows_nine = text.endswith(".10") and f"{text[:-2]}9" in sample
            if text[:-1] in sample or follows_nine:
                self._evidence.warn(
                    "versions",
                    f"{self._evidence.cite(text)} and {shown(text[:-1])} are read as the same number. {_IF_CODES}",
                )
                return

    def _warn_if_grouped_codes(self) -> None:
        """Amounts differ in length. Phone numbers and addresses do not."""
        sample = list(islice(self._evidence.values(), SAMPLE))
        if all(map(_GROUPED_CODE.fullmatch, sample)):
            self._evidence.warn(
                "grouped codes",
                f"{self._evidence.cite(sample[0])} is read as one number. {_IF_CODES}",
            )

    def _decimals(self, spelling: Spelling, is_key: bool) -> Kind:
        """Prices that are all 12.00 today will not be tomorrow, but a key of whole numbers stays one."""
        with suppress(ValueError, OverflowError):  # NaN, infinity, or what conversion will refuse
            numbers = map(spelling.number, self._evidence.values(spelling.decimal))
            if is_key and all(int(n) == n and int(n) in INT64 for n in numbers):
                return Kind.INTEGER
        if self._exact:
            return Kind.DECIMAL
        for text in self._evidence.values(spelling.decimal):
            try:
                if not fits_float(text, spelling):
                    return self._as_text(text, "has more digits than SQLite keeps in a number")
            except ValueError:  # a JSON number with hundreds of digits
                return self._as_text(text, "is too long for a number")
        return Kind.DECIMAL

    def _dates(self) -> Kind | None:
        spelling = self._spelling(Kind.DATE, self._evidence, lambda: False)
        kind = Kind.DATE
        for text in self._evidence.values():
            try:
                moment = spelling.moment(text)
            except ValueError:
                if self._evidence.mostly(spelling.moment) or self._evidence.mostly(_DATE_LIKE.fullmatch):
                    return self._as_text(text, "cannot be read as a date without the right --date-format")
                return None
            if isinstance(moment, datetime) and kind != Kind.TIMESTAMPTZ:
                kind = Kind.TIMESTAMPTZ if moment.tzinfo else Kind.TIMESTAMP
        return kind

    def _as_text(self, text: str | None, reason: str, remedy: str = "") -> Kind:
        """Warn of a value, or with None of the whole column."""
        if text is None:
            self._evidence.warn(
                reason, f"{self._spool.name}: column {self._field.name!r} {reason}. {_KEPT} with --type."
            )
        else:
            remedy = remedy or "with the cells mended, or with --null or --type"
            self._evidence.warn(reason, f"{self._evidence.cite(text)} {reason}. {_KEPT} {remedy}.")
        return Kind.TEXT


def _words_for_null(given: Kind | None, *, exact: bool) -> frozenset[str]:
    """In a column whose type the files give, nobody typed "NA". But a NaN is null where the source has none."""
    if given is None:
        return MISSING
    if given == Kind.TEXT:
        return frozenset({""})
    return frozenset() if exact else frozenset({"nan"})


def _given_kind(field: Field, spool: Spool) -> Kind | None:
    """The kind that the files themselves give a field, if they give it one."""
    kinds = field.kinds
    if kinds == {Kind.TEXT} and spool.family == "JSON":
        return None  # strings may be dates, for which JSON has no type
    if len(kinds) == 1 or (kinds and (kinds <= set(NUMBERS) or kinds <= set(MOMENTS))):
        return max(kinds, key=list(Kind).index)
    return Kind.JSON if kinds and kinds <= {Kind.JSON, Kind.BOOLEAN, *NUMBERS} else None
