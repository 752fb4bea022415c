"""Settles a column's decimal mark, or the order of its day and month. It never picks between readings that differ."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

from gapless.loading.amounts import split_amount
from gapless.loading.evidence import Evidence
from gapless.loading.parsing import DATE_FORMATS, ISO_DATE, Spelling
from gapless.loading.spool import shown

_POINTS_MAY_GROUP = re.compile(r"[^0-9]*[1-9][0-9]{0,2}(?:\.[0-9]{3})+[^0-9]*")


class AmbiguousError(Exception):
    """The message says where, what the readings are, and which flag settles it."""

    def __init__(self, message: str, flag: str) -> None:
        super().__init__(message)
        self.flag = flag


def settle_date_format(evidence: Evidence, plain: Spelling) -> Spelling:
    candidates = {replace(plain, date_format=each): f"'{each}'" for each in DATE_FORMATS}
    spelled = filterfalse(ISO_DATE.match, evidence.values())
    return _settle(evidence, spelled, Spelling.moment, "--date-format", candidates)


def settle_decimal_mark(evidence: Evidence, plain: Spelling, table_doubts_points: Callable[[], bool]) -> Spelling:
    """12.500 is taken at face value, unless the files or the table give cause to think of decimal commas."""

    def marked() -> Iterator[str]:
        return (text for text in evidence.texts() if "." in text or "," in text)

    if not evidence.field.has_commas:
        first = next(marked(), None) if evidence.field.may_have_points else None
        if first is None or not all(map(_POINTS_MAY_GROUP.fullmatch, marked())):
            return plain
        is_money = any(amount and amount.currency for amount in map(split_amount, marked()))
        if not (is_money or evidence.spool.decimal_commas_likely or table_doubts_points()):
            return plain
    comma = replace(plain, decimal=",")
    settled = _settle(evidence, marked(), Spelling.number, "--decimal", {plain: ".", comma: ","})
    # Where commas also part the cells, "1,2" may as well be a list.
    may_be_lists = not plain.is_number and any(file.delimiter == "," for file in evidence.spool.files)
    if settled == comma and may_be_lists and evidence.mostly(comma.number, ","):
        raise AmbiguousError(
            f"{evidence.cite(next(marked()))} may or may not be a number. "
            "The file may have decimal commas (pass --decimal ,).",
            "--decimal",
        )
    return settled


def _settle(
    evidence: Evidence,
    values: Iterator[str],
    read: Callable[[Spelling, str], object],
    flag: str,
    arguments: dict[Spelling, str],
) -> Spelling:
    """Strike out the spellings that a value contradicts, until one is left or those left all agree.

    `arguments` has the spellings to start from, and for each what a user would put after `flag` to choose it.
    """
    candidates, doubt = list(arguments), None
    for text in values:
        readings = {}
        for spelling in candidates:
            with suppress(ValueError):
                readings[spelling] = read(spelling, text)
        if len(readings) < 2:  # if none fits, whoever reads the value next will say so
            return next(iter(readings or candidates))
        candidates = list(readings)
        if doubt is None and len(set(readings.values())) > 1:
            choices = " or ".join(f"{shown(value)} (pass {flag} {arguments[each]})" for each, value in readings.items())
            doubt = f"{evidence.cite(text)} could be {choices}."
    if doubt:
        raise AmbiguousError(doubt, flag)
    return candidates[0]
