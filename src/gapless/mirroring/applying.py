"""From a stage to its table, which changes in place and only in the rows that differ, and to that table's history.

In all of the SQL, `t` is the table and `s` is the stage.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from gapless.db import literal, quote
from gapless.db.merge import Differences, Merge, MergeColumn, MergeCounts
from gapless.mirroring.changelog import Changelog, Operation
from gapless.mirroring.columns import STATE, STEP, Shape
from gapless.mirroring.copies import Copy
from gapless.mirroring.destinations.base import names
from gapless.mirroring.extras import SYNCED_AT, TENANT, VALID_FROM, VALID_TO
from gapless.mirroring.results import Difference
from gapless.mirroring.staging import GONE, LIVE, Stage

_WORTH_ANALYZING = 1000  # rows


class _Rows(NamedTuple):
    """Some of the rows that differ."""

    problem: Literal["missing", "extra", "different"]
    operation: Operation  # that mends it
    alias: str
    source: str  # what follows FROM


def apply(copy: Copy, stage: Stage, shape: Shape, changelog: Changelog, now: str, *, whole: bool) -> MergeCounts:
    """Use up the stage. If it is `whole`, the table also loses the rows that it lacks. `now` is SQL."""
    if copy.is_made_from_its_stage and not stage.is_empty:
        stage.become(copy.name, shape)
        changelog.add(copy.name, shape, "added", "t", f"{quote(copy.name)} AS t")
        return MergeCounts(copy.destination.count(quote(copy.name)), 0, 0)
    changes, merge = MergeCounts(0, 0, 0), None
    if shape.columns:  # a server that declares none shows them with the first row
        cleared = _reshape(copy, shape, changelog)
        if copy.extras.synced_at and not copy.held_extras.synced_at:
            copy.destination.change(f"UPDATE {quote(copy.name)} SET {SYNCED_AT.name} = {now}")
        if not stage.is_empty or (whole and (copy.held_extras.history or not copy.is_new)):
            merge = _settled(copy, stage, shape, whole=whole)
            changes = _change_rows(copy, stage, merge, shape, changelog, now, whole=whole)
        changes = changes._replace(removed=changes.removed + cleared)
        if history := copy.extras.history:
            _shape_history(copy, history, shape, now)
            if merge and copy.held_history.columns:
                _add_history(copy, history, merge, shape, now, whole=whole)
        if copy.extras.outlasts_a_read and (copy.extras != copy.held_extras or sum(changes) > _WORTH_ANALYZING):
            _analyze(copy)
    stage.drop()
    return changes


def _analyze(copy: Copy) -> None:
    """The next run picks its rows by tenant, and by which states still stand."""
    tenant = [TENANT] if copy.extras.tenants else []
    if tenant:
        copy.destination.analyze(copy.name, tenant)
    if copy.extras.history:
        copy.destination.analyze(copy.extras.history, [*tenant, VALID_TO])


def _reshape(copy: Copy, shape: Shape, changelog: Changelog | None = None) -> int:
    """Give the table the run's shape, and count the rows that had to go because their key did."""
    destination, held, removed = copy.destination, copy.held, 0
    old, new = copy.held_extras.of_table(held), copy.extras.of_table(shape)
    if copy.is_new:
        destination.create(copy.name, new)
    if copy.is_new or old == new:
        return 0
    approximate = copy.held_extras.outlasts_a_read
    if held.key != shape.key or not (approximate or copy.keeps_values(held, Shape(tuple(shape.key_columns)))):
        if changelog:
            lost_a_key_column = not set(held.key) <= held.by_field.keys()
            changelog.add(copy.name, Shape() if lost_a_key_column else held, "removed", "t", f"{quote(copy.name)} AS t")
        removed = destination.change(f"DELETE FROM {quote(copy.name)}")
    destination.reshape(copy.name, old, new, approximate=approximate)
    return removed


def _settled(copy: Copy, stage: Stage, shape: Shape, *, whole: bool) -> Merge:
    """Make the stage ready to be compared with the table."""
    destination = copy.destination
    stage.settle(shape, None if whole else copy.rows)
    if copy.books.tenant is not None:
        stage.add_constant(TENANT, literal(copy.books.tenant))
    columns = [MergeColumn(c.name, c.name, destination.compared_as(c)) for c in copy.extras.with_tenant(shape).columns]
    in_place, table = destination.updates_in_place, quote(copy.name)
    return Merge(destination.change, table, stage.name, columns, updates_in_place=in_place, within=copy.is_own_row)


def _change_rows(
    copy: Copy, stage: Stage, merge: Merge, shape: Shape, changelog: Changelog, now: str, *, whole: bool
) -> MergeCounts:
    differences = _differences(copy, merge, shape, whole=whole)
    for rows in _differing_rows(merge, differences):
        changelog.add(copy.name, copy.extras.with_tenant(shape), rows.operation, rows.alias, rows.source)
    if copy.extras.synced_at:  # it is written with the other columns, but is no reason to write them
        stage.add_constant(SYNCED_AT, now)
        time = MergeColumn(SYNCED_AT.name, SYNCED_AT.name)
        merge = replace(merge, columns=[*merge.columns, time])
        differences = replace(differences, changeable=[*differences.changeable, time])
    return merge.apply(differences)


def _shape_history(copy: Copy, history: str, shape: Shape, now: str) -> None:
    """Start the history from the table's rows, or give it the table's shape."""
    destination, extras, held, table = copy.destination, copy.extras, copy.held_history, quote(history)
    if not held.columns:
        destination.create(history, extras.of_history(shape))
        columns = names(extras.with_tenant(shape).columns)
        rows = f"SELECT {columns}, {now} FROM {quote(copy.name)}"
        destination.change(f"INSERT INTO {table} ({columns}, {VALID_FROM.name}) {rows}")
    elif held != shape:
        destination.reshape(history, extras.of_history(held), extras.of_history(shape), approximate=True)
    if held.key != shape.key:
        if held.columns:  # under the new key, none of them is the same row
            destination.change(f"UPDATE {table} SET {VALID_TO.name} = {now} WHERE {VALID_TO.name} IS NULL")
        index = f"_gapless_history_{hashlib.sha256(history.encode()).hexdigest()[:12]}"
        destination.replace_index(index, history, [*extras.with_tenant(shape).key_columns, VALID_TO])


def _add_history(copy: Copy, history: str, merge: Merge, shape: Shape, now: str, *, whole: bool) -> None:
    """The states that still stand are compared with the stage themselves, so damage to the table leaves no trace."""
    table, stands = quote(history), f"{merge.within} AND t.{VALID_TO.name} IS NULL"
    merge = replace(merge, table=table, within=stands)
    differences = _differences(copy, merge, shape, whole=whole)
    end = f"UPDATE {table} AS t SET {VALID_TO.name} = {now}"
    merge.write(f"{end} WHERE {differences.extra}")
    if differences.changed:
        merge.write(f"{end} FROM {merge.stage} AS s WHERE {differences.changed}")
    columns = names(copy.extras.with_tenant(shape).columns)
    rows = f"SELECT {columns}, {now} FROM {merge.stage} AS s WHERE {differences.missing}"
    merge.write(f"INSERT INTO {table} ({columns}, {VALID_FROM.name}) {rows}")
    merge.finish(differences)


def _differences(copy: Copy, merge: Merge, shape: Shape, *, whole: bool) -> Differences:
    """Between the stage and the rows that are `within` the merge."""
    live, within = f"s.{STATE} = {LIVE}", merge.within
    held = f"(SELECT * FROM {merge.table} AS t WHERE {within})"
    if not copy.destination.query(f"SELECT 1 FROM {held} AS t LIMIT 1"):
        # A planner that takes the table for empty may scan it for each staged row, while the insert makes it grow.
        return Differences(extra="1 = 0", missing=live)
    if not shape.key:
        return _keyless_differences(copy, merge, held, shape)

    # Keys match by the engine's own equality, which is that of the primary key.
    key_columns = copy.extras.with_tenant(shape).key_columns
    key = [MergeColumn(column.name, column.name) for column in key_columns]
    found = replace(merge, table=held).by_key(key)
    if whole:
        extra = replace(merge, stage=f"(SELECT * FROM {merge.stage} WHERE {STATE} <> {GONE})").by_key(key).extra
    else:
        gone = f"SELECT {names(key_columns)} FROM {merge.stage} WHERE {STATE} = {GONE}"
        extra = f"{within} AND ({names(key_columns, 't.')}) IN ({gone})"
    changed = found.changed and f"{within} AND {live} AND {found.changed}"
    return replace(found, extra=extra, missing=f"{live} AND {found.missing}", changed=changed)


def _keyless_differences(copy: Copy, merge: Merge, held: str, shape: Shape) -> Differences:
    if row_id := copy.destination.row_id(shape):
        return merge.by_content(f"t.{row_id}", f"s.{row_id}")
    # A column hides the row id, so equal rows cannot be told apart. If any row differs, all are replaced.
    columns = names(shape.columns)
    both = f"SELECT {columns}, 1 AS {STEP} FROM {merge.stage} UNION ALL SELECT {columns}, -1 FROM {held} AS t"
    uneven = f"SELECT 1 FROM ({both}) AS u GROUP BY {columns} HAVING sum({STEP}) <> 0 LIMIT 1"
    everything = "1 = 1" if copy.destination.query(uneven) else "1 = 0"
    return Differences(extra=f"{merge.within} AND {everything}", missing=everything)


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
    merge, shown = _settled(copy, stage, shape, whole=True), shape.key_columns or shape.columns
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
