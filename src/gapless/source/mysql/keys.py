"""Finds rows of a MySQL table by their published keys."""

import msgspec
from msgspec import Raw

from gapless.config.spelling import respell
from gapless.db import quote
from gapless.source.interface import OddKeyError
from gapless.source.mysql import queue
from gapless.source.mysql.catalog import native
from gapless.source.plan import Plan

_split = msgspec.json.Decoder(dict[str, Raw]).decode

# An enum or a set sorts by its number and compares by its label. An index holds only the start of a text or a blob.
_UNORDERED = ("enum", "set", "tinytext", "text", "mediumtext", "longtext", "tinyblob", "blob", "mediumblob", "longblob")


def index_order(plan: Plan) -> list[str]:
    """The key's columns in the order of an index that starts with them. It is empty if there is none."""
    table, key = native(plan.table), queue.columns(plan.taps[0])
    if _may_have_twins(plan) or any(table.native[column].declared.startswith(_UNORDERED) for column in key):
        return []
    return next((start for index in table.indexes if {*(start := index.columns[: len(key)])} == {*key}), [])


def as_entry(plan: Plan, key: bytes) -> bytes:
    """A key-only body, as a queue would have it."""
    fields = _split(key)
    entry = b"[%s]" % b",".join(respell(bytes(fields[c.field]), c.spelling, None) for c in plan.layout.key)
    is_usable = queue.columns(plan.taps[0]) and queue.is_usable(plan.taps[0], entry)
    if "\ufffd".encode() in entry or _may_have_twins(plan) or not is_usable:
        raise OddKeyError(plan.spec.table)
    return entry


def matching(plan: Plan, keys: list[bytes]) -> str:
    """The condition under which t0 has one of these keys. It is much faster for plain integers, as most are."""
    if [column.type for column in plan.layout.key] == ["integer"]:
        numbers = msgspec.json.decode(b"[%s]" % b",".join(keys), type=list[dict[str, int]])
        listed = ", ".join(str(number) for key in numbers for number in key.values())
        return f"t0.{quote(plan.layout.key[0].name)} IN ({listed})"
    return queue.matching(plan.taps[0], [as_entry(plan, key) for key in keys])


def _may_have_twins(plan: Plan) -> bool:
    return any(native(plan.table).native[column].may_have_twins for column in plan.taps[0].columns)


def following(plan: Plan, order: list[str], last: str, count: int) -> str:
    """The end of a query on t0, for the rows that follow a key-only body, or else for the first."""
    tap, names = plan.taps[0], [f"t0.{quote(column)}" for column in order]
    conditions = [f"{name} IS NOT NULL" for name in names]
    if last:  # not (a, b) > (…), for which MariaDB reads the index from its start
        values = dict(zip(tap.columns, queue.constants(tap, as_entry(plan, last.encode())), strict=True))
        after = "FALSE"
        for column, name in zip(reversed(order), reversed(names), strict=True):
            after = f"({name} > {values[column]} OR {name} = {values[column]} AND {after})"
        conditions.append(after)
    return f"WHERE {' AND '.join(conditions)} ORDER BY {', '.join(names)} LIMIT {count:d}"
