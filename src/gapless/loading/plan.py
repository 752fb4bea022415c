"""Matches the files' columns to a table's, and turns their cells into that table's rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from gapless.db import free_name
from gapless.errors import ConfigError, GaplessError, nearest
from gapless.loading.ambiguity import AmbiguousError
from gapless.loading.inference import Judge
from gapless.loading.kinds import MOMENTS, NUMBERS, Kind, TargetColumn, TargetTable, fold
from gapless.loading.options import Options
from gapless.loading.spool import Cell, Field, File, Spool, shown
from gapless.loading.targets import Batch, Target
from gapless.loading.values import BadCellError, Converter

_REMEMBERED = 300_000  # converted values, over all columns
_FEW_PLACES = re.compile(r", *[0-2] *\)")  # in a declared type
_FLAGS = dict.fromkeys(NUMBERS, "--decimal") | dict.fromkeys(MOMENTS, "--date-format")
_FLAGS[Kind.BOOLEAN] = "--true and --false"


@dataclass(frozen=True)
class _Pair:
    field: Field
    column: TargetColumn
    kind: Kind
    converter: Converter


class LoadPlan:
    """`table` is the table as the load will leave it, less the columns that the source computes itself."""

    def __init__(self, spool: Spool, target: Target, pk: Sequence[str], options: Options):
        self._spool, self._target, self._options = spool, target, options
        existing = target.existing
        held = existing.columns if existing else ()
        fields = list(spool.fields.values())
        if not fields and not spool.size:  # JSON with no records has no header to go by
            fields = [Field(column.name) for column in held]
        if not fields:
            raise GaplessError(f"{spool.name} names no columns.", hint="Load a file that has rows.")
        columns = {fold(column.name): column for column in held}
        self._names = self._column_names(fields, columns)
        self._fields = {fold(self._names[field.name]): field for field in fields}  # by their columns' folded names
        self._check_covered(held, columns)
        self._types = {self._named(name, "--type"): kind for name, kind in options.types.items()}

        key = list(dict.fromkeys(self._named(name, "--pk") for name in pk))
        if existing and existing.key and set(key) != set(map(fold, existing.key)):
            raise ConfigError(
                f"The primary key of {target.name!r} is ({', '.join(existing.key)}), and a load does not change it.",
                hint="Leave out --pk, or drop the table to start again.",
            )
        partition = list(dict.fromkeys(self._named(name, "--partition-by") for name in options.partition_by))
        if existing and (new := [name for name in partition if name not in columns]):
            raise ConfigError(
                f"Table {target.name!r} has no column {new[0]!r} yet, so its rows are in no partition.",
                hint="Load all of its rows once without --partition-by.",
            )
        wanted = [name for name in self._fields if name not in columns or not columns[name].generated]
        if computed := [name for name in (*key, *partition) if name not in wanted]:
            raise ConfigError(f"Column {computed[0]!r} is generated, so a load cannot match rows by it.")
        pairs = {name: self._pair(name, columns.get(name), is_key=name in (*key, *partition)) for name in wanted}
        self._pairs = list(pairs.values())
        self.table = TargetTable(
            tuple(pair.column for pair in self._pairs), tuple(pairs[name].column.name for name in key)
        )
        self.partition_by = [pairs[name].column.name for name in partition]

    def batches(self, file: File) -> Iterator[Batch]:
        for positions, columns in file.batches([pair.field for pair in self._pairs]):
            yield [positions, *(self._convert(*each, file) for each in zip(self._pairs, columns, strict=True))]

    def warn_of_assumptions(self) -> None:
        """What converting the rows took for granted."""
        if nulling := [pair for pair in self._pairs if pair.converter.nulled]:
            words = sorted({word for pair in nulling for word in pair.converter.nulled})
            self._spool.warnings.add(
                "nulls",
                f"{self._spool.name}: {' or '.join(map(repr, words))} is read as null in {_listed(nulling)}. "
                "Confirm that with --null.",
            )
        if unzoned := [pair for pair in self._pairs if pair.converter.assumed_utc]:
            message = f"{self._spool.name}: times with no offset are read as UTC in {_listed(unzoned)}."
            self._spool.warnings.add("UTC", message)

    def _column_names(self, fields: list[Field], columns: dict[str, TargetColumn]) -> dict[str, str]:
        """A field's column has its name, unless the source would not allow that."""
        database = self._target.database
        names = {field.name: field.name for field in fields}
        unfit = [n for n in names if len(n.encode()) > database.longest_name or n in database.reserved_names]
        taken = {name.lower() for name in (*database.reserved_names, *(names.keys() - unfit))}
        for name in sorted(unfit, key=fold):  # so that the order of the file's columns makes no difference
            names[name] = free_name(name, taken, database.longest_name)
            taken.add(names[name].lower())
        if any(fold(names[name]) not in columns for name in unfit):
            renamed = ", ".join(f"{name!r} is called {names[name]!r}" for name in unfit)
            self._spool.warnings.add("names", f"{self._spool.name}: to be a name that the source allows, {renamed}.")
        if len(set(map(fold, names.values()))) < len(names):
            raise GaplessError(f"{self._spool.name} has two long names that are one when cut.", hint="Rename one.")
        return names

    def _check_covered(self, held: Sequence[TargetColumn], columns: dict[str, TargetColumn]) -> None:
        if twins := [column.name for column in held if columns[fold(column.name)] is not column]:
            raise GaplessError(f"{self._target.name!r} has two columns that a file would both call {twins[0]!r}.")
        if missing := [c.name for c in held if fold(c.name) not in self._fields and not c.generated]:
            new = ", ".join(repr(field.name) for name, field in self._fields.items() if name not in columns)
            has_no_header = self._spool.family == "grid" and not self._fields.keys() & columns.keys()
            raise GaplessError(
                f"{self._spool.name} lacks these columns of {self._target.name!r}: {', '.join(map(repr, missing))}."
                + (f" It has these that the table does not: {new}." if new else ""),
                hint="If it has no header, name each column with --header. Otherwise check its --delimiter and --skip."
                if has_no_header
                else "Add them to the file, even if empty, or drop or rename them in the table.",
            )

    def _named(self, name: str, flag: str) -> str:
        """A flag may name a column as the files do, or as the table does."""
        if field := self._spool.fields.get(fold(name)):
            return fold(self._names[field.name])
        if fold(name) not in self._fields:
            raise ConfigError(f"{self._spool.name} has no column {name!r} ({flag}).", hint=nearest(name, self._names))
        return fold(name)

    def _pair(self, name: str, column: TargetColumn | None, *, is_key: bool) -> _Pair:
        field, asked = self._fields[name], self._types.get(name)
        judge = Judge(self._spool, field, self._options, asked, exact=self._target.database.exact)
        kind = (column and column.kind) or self._target.stored_as(asked or judge.kind(is_key=is_key))
        # To name any type of number says that the cells are numbers. The column's own type holds.
        if asked and asked != kind and not (asked == Kind.DECIMAL and kind in NUMBERS):
            raise ConfigError(
                f"Column {field.name!r} of {self._target.name!r} is {kind}, and --type does not change a column.",
                hint="Alter the column, or drop the table to start again.",
            )
        try:
            spelling = judge.spelling(kind, cache(lambda: self._doubts_points(kind, column)))
        except AmbiguousError as doubt:
            raise GaplessError(str(doubt)) from None
        column = column or self._target.new_column(self._names[field.name], kind)
        column = replace(column, required=column.required or is_key)
        return _Pair(field, column, kind, Converter(column, kind, spelling, rounds=asked == Kind.FLOAT))

    def _doubts_points(self, kind: Kind, column: TargetColumn | None) -> bool:
        """Whether the column's type, or what it holds, makes 1.500 more likely to be 1500 than 1.5."""
        if kind == Kind.INTEGER or column is None:
            return kind == Kind.INTEGER
        has_few_places = column.places in (0, 1, 2) or bool(_FEW_PLACES.search(column.declared))
        return has_few_places or self._target.holds_thousands_but_no_thousandths(column)

    def _convert(self, pair: _Pair, cells: list[Cell], file: File) -> Sequence[object]:
        values: Sequence[object] = cells
        if pair.kind != Kind.TEXT or pair.column.makes_numbers or pair.field.has_number_cells:
            if len(pair.converter) * len(self._pairs) > _REMEMBERED or pair.kind in (Kind.JSON, Kind.BYTES, Kind.TEXT):
                pair.converter.clear()
            try:
                values = list(map(pair.converter.__getitem__, cells))
            except BadCellError as bad:
                flag = f" say how it is written with {_FLAGS[pair.kind]}," if pair.kind in _FLAGS else ""
                raise GaplessError(
                    f"{self._spool.find(pair.field, bad.cell, file)}: {shown(bad.cell)} {bad.reason}.",
                    hint=bad.hint
                    or f"The column is {pair.kind}: mend the cell,{flag} make it null with --null, "
                    "or change the column's type.",
                ) from None
        if pair.column.required and None in values:
            role = "is NOT NULL"
            if pair.column.name in (*self.table.key, *self.partition_by):
                role = "is part of the key" if pair.column.name in self.table.key else "names the row's partition"
            place = self._spool.find(pair.field, cells[values.index(None)], file)
            raise GaplessError(f"{place}: the cell has no value, but the column {role}.", "Fill it or remove the row.")
        return values


def _listed(pairs: Sequence[_Pair]) -> str:
    return ", ".join(repr(pair.field.name) for pair in pairs)
