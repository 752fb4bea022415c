"""Matches a file's columns to a table's, and turns its cells into that table's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gapless.errors import ConfigError, GaplessError, nearest
from gapless.loading.inference import AmbiguousError, Judge
from gapless.loading.kinds import MOMENTS, NUMBERS, Column, Kind, Table, fold
from gapless.loading.options import Options
from gapless.loading.spool import Field, Sheet, shown
from gapless.loading.targets import Batch, Target
from gapless.loading.values import Converter, MisfitError

_REMEMBERED = 300_000  # converted values, over all columns


@dataclass(frozen=True)
class _Pair:
    field: Field
    column: Column
    kind: Kind
    converter: Converter


class Plan:
    """`table` is the table as the load will leave it, less the columns that the source computes itself."""

    def __init__(self, sheet: Sheet, target: Target, existing: Table | None, pk: Sequence[str], options: Options):
        self._sheet, self._target, self._options = sheet, target, options
        held = existing.columns if existing else ()
        if not sheet.fields and not sheet.size:  # JSON with no records has no header to go by
            for column in held:
                sheet.add_field(column.name)
        if not sheet.fields:
            raise GaplessError(f"{sheet.name} names no columns.", hint="Load a file that has rows.")
        self._fields = self._by_name()
        columns = {fold(column.name): column for column in held}
        self._check_covered(held, columns)
        self._types = {self._named(name, "--type"): kind for name, kind in options.types.items()}

        key = list(dict.fromkeys(self._named(name, "--pk") for name in pk))
        if existing and existing.key and set(key) != set(map(fold, existing.key)):
            raise ConfigError(
                f"The primary key of {target.name!r} is ({', '.join(existing.key)}), and a load does not change it.",
                hint="Leave out --pk, or drop the table to start again.",
            )
        wanted = [name for name in self._fields if name not in columns or not columns[name].generated]
        pairs = {name: self._pair(name, columns.get(name), is_key=name in key) for name in wanted}
        if computed := [name for name in key if name not in pairs]:
            raise ConfigError(f"Column {computed[0]!r} is generated, so a load cannot match rows by it.")
        self._pairs = list(pairs.values())
        self.table = Table(tuple(pair.column for pair in self._pairs), tuple(pairs[name].column.name for name in key))

    def batches(self) -> Iterator[Batch]:
        for lines, columns in self._sheet.batches([pair.field for pair in self._pairs]):
            yield [lines, *map(self._convert, self._pairs, columns)]

    def assumptions(self) -> Iterator[str]:
        """What converting the rows took for granted."""
        for assumption in sorted({each for pair in self._pairs for each in pair.converter.assumptions}):
            names = [repr(pair.field.name) for pair in self._pairs if assumption in pair.converter.assumptions]
            yield f"{self._sheet.name}: {assumption} in {', '.join(names)}."

    def _by_name(self) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        for field in self._sheet.fields:
            if not field.name or "\0" in field.name:
                raise GaplessError(f"{self._sheet.name}: {field.name!r} cannot be the name of a column.")
            if (first := fields.setdefault(fold(field.name), field)) is not field:
                raise GaplessError(
                    f"{self._sheet.name} has the columns {first.name!r} and {field.name!r}, which count as one name.",
                    hint="Rename one. If the header is further down, pass --skip.",
                )
        return fields

    def _check_covered(self, held: Sequence[Column], columns: dict[str, Column]) -> None:
        if twins := [column.name for column in held if columns[fold(column.name)] is not column]:
            raise GaplessError(f"{self._target.name!r} has two columns that a file would both call {twins[0]!r}.")
        if missing := [c.name for c in held if fold(c.name) not in self._fields and not c.generated]:
            new = ", ".join(repr(field.name) for name, field in self._fields.items() if name not in columns)
            raise GaplessError(
                f"{self._sheet.name} lacks these columns of {self._target.name!r}: {', '.join(map(repr, missing))}."
                + (f" It has these that the table does not: {new}." if new else ""),
                hint="Add them to the file, even if empty, or drop or rename them in the table.",
            )

    def _named(self, name: str, flag: str) -> str:
        if fold(name) not in self._fields:
            known = [field.name for field in self._sheet.fields]
            raise ConfigError(f"{self._sheet.name} has no column {name!r} ({flag}).", hint=nearest(name, known))
        return fold(name)

    def _pair(self, name: str, column: Column | None, *, is_key: bool) -> _Pair:
        field, asked = self._fields[name], self._types.get(name)
        judge = Judge(self._sheet, field, self._options, exact=self._target.database.exact)
        kind = (column and column.kind) or self._target.stored_as(asked or judge.kind(is_key=is_key))
        if asked and self._target.stored_as(asked) != kind:
            raise ConfigError(
                f"Column {field.name!r} of {self._target.name!r} is {kind}, and --type does not change a column.",
                hint="Alter the column, or drop the table to start again.",
            )
        try:
            spelling = replace(judge.spelling(kind), trusted=asked == kind)
        except AmbiguousError as doubt:
            raise GaplessError(str(doubt)) from None
        if not column and len(field.name.encode()) > (longest := self._target.database.longest_name):
            raise GaplessError(f"The source needs names of 1 to {longest} bytes, and {field.name!r} is not.")
        column = column or self._target.new_column(field.name, kind)
        column = replace(column, required=column.required or is_key)
        return _Pair(field, column, kind, Converter(column, kind, spelling))

    def _convert(self, pair: _Pair, cells: list[str | None]) -> Sequence[object]:
        values: Sequence[object] = cells
        if pair.kind != Kind.TEXT:
            if len(pair.converter) * len(self._pairs) > _REMEMBERED or pair.kind in (Kind.JSON, Kind.BYTES):
                pair.converter.clear()
            try:
                values = list(map(pair.converter.__getitem__, cells))
            except MisfitError as misfit:
                flag = "--decimal" if pair.kind in NUMBERS else "--date-format" if pair.kind in MOMENTS else None
                raise GaplessError(
                    f"{self._sheet.find(pair.field, misfit.text)}: {shown(misfit.text)} {misfit.reason}.",
                    hint=f"The column is {pair.kind}: mend the cell"
                    + (f", say how it is written with {flag}," if flag and not self._sheet.typed else "")
                    + " or change the column's type.",
                ) from None
        if pair.column.required and None in values:
            role = "is part of the key" if pair.column.name in self.table.key else "is NOT NULL"
            place = self._sheet.find(pair.field, cells[values.index(None)])
            raise GaplessError(f"{place}: the cell has no value, but the column {role}.", "Fill it or remove the row.")
        return values
