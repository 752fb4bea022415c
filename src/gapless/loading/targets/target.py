"""One table of a load, in the SQL that SQLite and PostgreSQL share.

Its rows are staged before any lock is taken. As in `db.merge`, `t` is the table and `s` is the stage.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gapless.db import quote
from gapless.db.merge import Differences, Merge, MergeColumn
from gapless.errors import GaplessError, TryAgainError
from gapless.loading.kinds import Kind, TargetColumn, TargetTable
from gapless.loading.targets.database import ALL_ROWS, Batch, Database, Lock, Write, broken_rule

_FEW_ROWS = 10  # so few may well all be new, or lose a tenth by chance


class Repeat(NamedTuple):
    """Two staged rows that share a key."""

    first: int
    again: int
    key: Sequence[Any]


class Shrinkage(NamedTuple):
    held: int
    staged: int
    removed: int
    unended: int | None  # the position of a row in a file whose last line has no end
    partition: Sequence[Any]  # empty for the whole table


class Orphan(NamedTuple):
    """A staged row that refers to a row which its parent table does not have."""

    position: int
    columns: Sequence[str]
    parent: str  # as SQL


class Target:
    table: TargetTable  # as the load will leave it, less the columns that the source computes; set by `create_stage`

    def __init__(self, database: Database, name: str, number: int) -> None:
        """`number` keeps its temporary tables apart from those of the load's other targets."""
        self.database = database
        self.name = name
        self.sql = database.sql_name(name)
        self.existing = database.describe(name)
        self.partition_by: Sequence[str] = ()
        self._stage = f"_gapless_stage_{number}"
        self._partitions = f"_gapless_partitions_{number}"
        self._unpaired = f"_gapless_unpaired_{number}"

    def stored_as(self, kind: Kind) -> Kind:
        return Kind.FLOAT if kind == Kind.DECIMAL and not self.database.exact else kind

    def new_column(self, name: str, kind: Kind) -> TargetColumn:
        return TargetColumn(name, self.database.declared_type(kind, self.existing), kind)

    def holds_thousands_but_no_thousandths(self, column: TargetColumn) -> bool:
        number = f"CAST({quote(column.name)} AS numeric)"
        with self.database.attempt():
            return self.database.query(
                f"SELECT EXISTS (SELECT 1 FROM {self.sql} WHERE {number} >= 1000 OR {number} <= -1000)"
                f" AND NOT EXISTS (SELECT 1 FROM {self.sql} WHERE {number} <> round({number}, 2))"
            ) == (True,)

    # Staging, with no lock.

    def create_stage(self, table: TargetTable, partition_by: Sequence[str] = ()) -> None:
        self.table, self.partition_by = table, partition_by
        self._columns = {
            column.name: MergeColumn(column.name, f"c{number}", self.database.compared_as(column))
            for number, column in enumerate(table.columns)
        }
        with self.database.attempt():
            self.database.create_stage(self._stage, table)

    def fill_stage(self, batches: Iterable[Batch]) -> None:
        with self.database.attempt():
            self.database.fill_stage(self._stage, self.table, batches)

    def finish_stage(self, unended: Iterable[range] = ()) -> None:
        """`unended` has the positions of the rows of each file whose last line has no end."""
        columns = [self._columns[name] for name in self.partition_by]
        cases = "".join(f" WHEN position >= {each.start} AND position < {each.stop} THEN position" for each in unended)
        facts = [
            *(f"{column.in_stage} AS {column.staged_name}" for column in columns),
            "count(*) AS staged",
            f"max(CASE{cases} END) AS unended" if cases else "CAST(NULL AS bigint) AS unended",
        ]
        with self.database.attempt():
            self.database.finish_stage(self._stage, [self._columns[name].staged_name for name in self.table.key])
            self.database.write(  # with no `partition_by`, the whole table is the one partition
                f"CREATE TEMP TABLE {self._partitions} {self.database.temporary_clause} AS SELECT {', '.join(facts)}"
                f" FROM {self._stage} AS s {f'GROUP BY {self._in_stage(self.partition_by)}' if columns else ''}"
            )
            self.database.finish_stage(self._partitions, [column.staged_name for column in columns])

    def repeated_key(self, after: int = 0) -> Repeat | None:
        """The first that is repeated past a position."""
        if not self.table.key:
            return None
        key = self._in_stage(self.table.key)
        found = self.database.query(
            f"SELECT min(position), max(position), {key} FROM {self._stage} AS s"
            f" GROUP BY {key} HAVING count(*) > 1 AND max(position) > {after} ORDER BY 2 LIMIT 1"
        )
        return Repeat(found[0], found[1], found[2:]) if found else None

    # Comparing with the table. The answers last only if it is locked.

    @property
    def lock(self) -> Lock:
        return Lock(self.sql, creates=self.existing is None, alters=bool(self._new_columns()))

    def check_unaltered(self) -> None:
        if self.database.describe(self.name) != self.existing:
            raise TryAgainError(f"Table {self.name!r} was altered while the files were read.", hint="Load it again.")

    def held(self) -> int:
        """How many of the table's rows the load replaces."""
        return self._count(f"{self.sql} AS t WHERE {self._replaced()}") if self.existing else 0

    def shrinkage(self) -> Shrinkage | None:
        """The table, or its first partition, if that would lose too many of its rows to be believed."""
        if not self.existing:
            return None
        key, values = self.table.key, [f"s.{self._columns[name].staged_name}" for name in self.partition_by]
        rows = f"{self.sql} AS t CROSS JOIN {self._partitions} AS s"
        held, staged, unended = "count(*)", "max(s.staged)", "max(s.unended)"
        if not key:
            removed = f"{held} - {staged}"  # a row that only differs cannot be told from one that is gone
        elif self._key_is_new():
            removed = held
        else:
            same_key = (
                f"{c.in_table} = k.{c.staged_name} {c.compared_as}" for c in map(self._columns.__getitem__, key)
            )
            rows += f" LEFT JOIN {self._stage} AS k ON {' AND '.join(same_key)}"
            removed = f"{held} - count(k.position)"
        found = self.database.query(
            f"SELECT {', '.join([held, staged, removed, unended, *values])} FROM {rows}"
            + (f" WHERE {self._equal(self.partition_by)} GROUP BY {', '.join(values)}" if values else "")
            + f" HAVING 2 * {staged} < {held} OR {held} > {_FEW_ROWS}"
            f" AND ({removed}) * CASE WHEN {unended} IS NULL THEN 2 ELSE 10 END > {held} ORDER BY 3 DESC LIMIT 1"
        )
        return Shrinkage(found[0], found[1], found[2], found[3], found[4:]) if found else None

    def key_of_another_partition(self) -> int | None:
        """The position of a staged row whose key is that of a row which the load must leave alone."""
        key = self.table.key
        if not (self.existing and key and set(self.partition_by) - set(key)) or self._key_is_new():
            return None
        found = self.database.query(
            f"SELECT min(s.position) FROM {self.sql} AS t JOIN {self._stage} AS s ON {self._equal(key)}"
            f" WHERE NOT {self._replaced()}"
        )
        return found[0] if found else None

    # Writing, under the lock.

    def reshape(self) -> None:
        """Create the table, or add its new columns."""
        if self.existing is None:
            parts = [f"{quote(c.name)} {c.declared}{' NOT NULL' if c.required else ''}" for c in self.table.columns]
            parts += [f"PRIMARY KEY ({', '.join(map(quote, self.table.key))})"] if self.table.key else []
            self.database.write(f"CREATE TABLE {self.sql} ({', '.join(parts)})")
        for column in self._new_columns():
            self.database.write(f"ALTER TABLE {self.sql} ADD COLUMN {quote(column.name)} {column.declared}")

    def write(self, held: int) -> Write:
        columns = list(self._columns.values())
        merge = Merge(
            self.database.write, self.sql, self._stage, columns, self.database.insert_clause, within=self._replaced()
        )
        if not held:
            differences = Differences(extra="1 = 0", missing="1 = 1")
        elif self.table.key:
            differences = merge.by_key([self._columns[name] for name in self.table.key])
            if not self.database.finds_quickly(self.name):  # then search the stage, which has an index
                paired = f"{self.sql} AS t CROSS JOIN {self._stage} AS s WHERE {self._equal(self.table.key)}"
                differences = replace(differences, missing=f"s.position NOT IN (SELECT s.position FROM {paired})")
        elif row_id := self.database.row_id(self.table):
            differences = merge.by_content(row_id, "s.position", self._unpaired)
        else:
            raise broken_rule(self.name, "its columns hide the row id, so it needs a --pk")
        return Write(self.name, self.existing or self.table, merge, differences)

    def new_rows_if_cascaded(self, write: Write, load: Sequence[Write]) -> int | None:
        """How many rows are new, if a cascade from the load's own tables could delete others and so add them again."""
        loaded = {each.merge.table for each in load}
        if any(reference.acts_on_delete and reference.parent in loaded for reference in write.table.references):
            return self._count(f"{self._stage} AS s WHERE {write.differences.missing}")
        return None

    def orphan(self, parents: Collection[str]) -> Orphan | None:
        """Once all is written. The source would not refuse it if its foreign key deletes such a row, or sets null."""
        for reference in self.existing.references if self.existing else ():
            if reference.parent in parents and self._columns.keys() >= set(reference.columns):
                staged = [f"s.{self._columns[name].staged_name}" for name in reference.columns]
                same = " AND ".join(f"t.{quote(t)} = {s}" for t, s in zip(reference.targets, staged, strict=True))
                found = self.database.query(
                    f"SELECT min(position) FROM {self._stage} AS s"
                    f" WHERE {' AND '.join(f'{value} IS NOT NULL' for value in staged)}"
                    f" AND NOT EXISTS (SELECT 1 FROM {reference.parent} AS t WHERE {same})"
                )
                if found and found[0] is not None:
                    return Orphan(found[0], reference.columns, reference.parent)
        return None

    def unlinked_column(self, parents: Collection[str]) -> str | None:
        """Once all is written. A parent that was removed and added again has set this foreign key to null."""
        for reference in self.existing.references if self.existing else ():
            for name in reference.columns if reference.acts_on_delete and reference.parent in parents else ():
                if column := self._columns.get(name):
                    nulls = self._count(f"{self.sql} AS t WHERE {self._replaced()} AND t.{quote(name)} IS NULL")
                    if nulls > self._count(f"{self._stage} WHERE {column.staged_name} IS NULL"):
                        return name
        return None

    def check_count(self, wanted: int) -> None:
        if (rows := self._count(f"{self.sql} AS t WHERE {self._replaced()}")) != wanted:
            raise GaplessError(
                f"Table {self.name!r} would end up with {rows:,} rows in place of the {wanted:,} that were read.",
                hint="It repeats a key, or a trigger, a foreign key or a conflict rule adds or drops rows.",
            )

    def _new_columns(self) -> list[TargetColumn]:
        if self.existing is None:
            return []
        held = {column.name for column in self.existing.columns}
        return [column for column in self.table.columns if column.name not in held]

    def _key_is_new(self) -> bool:
        return any(column.name in self.table.key for column in self._new_columns())

    def _replaced(self) -> str:
        """A condition for the rows of `t` that the load replaces."""
        if not self.partition_by:
            return ALL_ROWS
        return f"EXISTS (SELECT 1 FROM {self._partitions} AS s WHERE {self._equal(self.partition_by)})"

    def _in_stage(self, names: Iterable[str]) -> str:
        return ", ".join(self._columns[name].in_stage for name in names)

    def _equal(self, names: Iterable[str]) -> str:
        return " AND ".join(f"{self._columns[name].in_table} = {self._columns[name].in_stage}" for name in names)

    def _count(self, rows: str) -> int:
        (count,) = self.database.query(f"SELECT count(*) FROM {rows}") or (0,)
        return int(count)
