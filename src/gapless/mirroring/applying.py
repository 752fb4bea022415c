"""From a stage to its table, which changes in place and only in the rows that differ.

In all of the SQL, `t` is the table and `s` is the stage.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from gapless.db import quote
from gapless.db.merge import Changes, Differences, Merge, MergeColumn
from gapless.mirroring.changelog import Changelog, Operation
from gapless.mirroring.columns import STATE, STEP, Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import names
from gapless.mirroring.results import Difference
from gapless.mirroring.staging import GONE, LIVE, Stage

NO_CHANGES = Changes(0, 0, 0)


class _Rows(NamedTuple):
    """Some of the rows that differ."""

    problem: Literal["missing", "extra", "different"]
    operation: Operation  # that mends it
    alias: str
    source: str  # what follows FROM


def apply(copy: Copy, stage: Stage, shape: Shape, changelog: Changelog, *, whole: bool) -> Changes:
    """Use up the stage. If it is `whole`, the table also loses the rows that it lacks."""
    if copy.is_new and (stage.is_empty or copy.is_made_from_its_stage):
        return _create(copy, stage, shape, changelog)
    cleared = _reshape(copy, shape, changelog)
    changes = NO_CHANGES
    if whole or not stage.is_empty:
        stage.settle(shape, None if whole else copy.rows)
        merge = _merge(copy, stage, shape)
        differences = _differences(copy, merge, shape, whole=whole)
        for rows in _differing_rows(merge, differences):
            changelog.add(copy.name, shape, rows.operation, rows.alias, rows.source)
        changes = merge.apply(differences)
    stage.drop()
    return changes._replace(removed=changes.removed + cleared)


def _create(copy: Copy, stage: Stage, shape: Shape, changelog: Changelog) -> Changes:
    if stage.is_empty:
        stage.drop()
        if shape.columns:  # a server that declares none shows them with the first row
            copy.destination.create(copy.name, shape)
        return NO_CHANGES
    stage.become(copy.name, shape)
    changelog.add(copy.name, shape, "added", "t", f"{quote(copy.name)} AS t")
    return Changes(copy.destination.count(quote(copy.name)), 0, 0)


def _reshape(copy: Copy, shape: Shape, changelog: Changelog | None = None) -> int:
    """Give the table the run's shape, and count the rows that had to go because their key did."""
    destination, held, removed = copy.destination, copy.held, 0
    if copy.is_new:
        destination.create(copy.name, shape)
    if copy.is_new or held == shape:
        return 0
    if held.key != shape.key or not copy.keeps_values(held, Shape(tuple(shape.key_columns))):
        if changelog:
            lost_a_key_column = not set(held.key) <= held.by_field.keys()
            changelog.add(copy.name, Shape() if lost_a_key_column else held, "removed", "t", f"{quote(copy.name)} AS t")
        removed = destination.change(f"DELETE FROM {quote(copy.name)}")
    destination.reshape(copy.name, held, shape)
    return removed


def _merge(copy: Copy, stage: Stage, shape: Shape) -> Merge:
    destination = copy.destination
    columns = [MergeColumn(column.name, column.name, destination.compared_as(column)) for column in shape.columns]
    in_place = destination.updates_in_place
    return Merge(destination.change, quote(copy.name), stage.name, columns, updates_in_place=in_place)


def _differences(copy: Copy, merge: Merge, shape: Shape, *, whole: bool) -> Differences:
    live = f"s.{STATE} = {LIVE}"
    if not copy.destination.query(f"SELECT 1 FROM {merge.table} LIMIT 1"):
        # A planner that takes the table for empty may scan it for each staged row, while the insert makes it grow.
        return Differences(extra="1 = 0", missing=live)
    if not shape.key:
        return _keyless_differences(copy, merge, shape)

    # Keys match by the engine's own equality, which is that of the primary key.
    key = [MergeColumn(column.name, column.name) for column in shape.key_columns]
    found = merge.by_key(key)
    if whole:
        extra = replace(merge, stage=f"(SELECT * FROM {merge.stage} WHERE {STATE} <> {GONE})").by_key(key).extra
    else:
        gone = f"SELECT {names(shape.key_columns)} FROM {merge.stage} WHERE {STATE} = {GONE}"
        extra = f"({names(shape.key_columns, 't.')}) IN ({gone})"
    changed = found.changed and f"{live} AND {found.changed}"
    return replace(found, extra=extra, missing=f"{live} AND {found.missing}", changed=changed)


def _keyless_differences(copy: Copy, merge: Merge, shape: Shape) -> Differences:
    if row_id := copy.destination.row_id(shape):
        return merge.by_content(f"t.{row_id}", f"s.{row_id}")
    # A column hides the row id, so equal rows cannot be told apart. If any row differs, all are replaced.
    columns = names(shape.columns)
    both = f"SELECT {columns}, 1 AS {STEP} FROM {merge.stage} UNION ALL SELECT {columns}, -1 FROM {merge.table}"
    uneven = f"SELECT 1 FROM ({both}) AS u GROUP BY {columns} HAVING sum({STEP}) <> 0 LIMIT 1"
    everything = "1 = 1" if copy.destination.query(uneven) else "1 = 0"
    return Differences(extra=everything, missing=everything)


def _differing_rows(merge: Merge, differences: Differences) -> Iterator[_Rows]:
    table, stage = f"{merge.table} AS t", f"{merge.stage} AS s"
    yield _Rows("missing", "added", "s", f"{stage} WHERE {differences.missing}")
    yield _Rows("extra", "removed", "t", f"{table} WHERE {differences.extra}")
    if differences.changed:
        yield _Rows("different", "changed", "s", f"{table}, {stage} WHERE {differences.changed}")


class Comparison(NamedTuple):
    total: int  # of the rows that differ
    listed: tuple[Difference, ...]


def compare(copy: Copy, stage: Stage, shape: Shape, most_listed: int) -> Comparison:
    """How the table differs from a whole stage. This may reshape the table, so roll back afterwards."""
    destination, total, listed = copy.destination, 0, list[Difference]()
    if not shape.columns:
        return Comparison(0, ())
    _reshape(copy, shape)
    stage.settle(shape)
    merge, shown = _merge(copy, stage, shape), shape.key_columns or shape.columns
    for rows in _differing_rows(merge, _differences(copy, merge, shape, whole=True)):
        if count := destination.count(rows.source):
            total += count
            values = ", ".join(destination.readable(column, f"{rows.alias}.{quote(column.name)}") for column in shown)
            first = destination.query(
                f"SELECT {values} FROM {rows.source} ORDER BY 1 LIMIT {most_listed - len(listed)}"
            )
            fields = [column.field for column in shown]
            listed += [Difference(rows.problem, dict(zip(fields, row, strict=True))) for row in first]
    return Comparison(total, tuple(listed))
