"""The steps of a load for one table. Each notes its problems and lets the others go on, so one run finds them all."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gapless.config import Config, Table
from gapless.config.load import listed
from gapless.config.model import Load
from gapless.db.merge import MergeCounts
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.loading.formats import read_file
from gapless.loading.options import Options
from gapless.loading.plan import LoadPlan
from gapless.loading.progress import Bar
from gapless.loading.spool import File, Spool, shown
from gapless.loading.targets import Batch, Database, RejectedError, Target
from gapless.loading.targets.cascades import Cascades, Effect
from gapless.loading.targets.database import Write
from gapless.loading.targets.target import Shrinkage
from gapless.loading.warnings import Warnings

_OURS = ("_gapless", "gapless.")


class RefusedError(GaplessError):
    """Several problems, one on each line."""

    def __init__(self, problems: Sequence[GaplessError]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems
        codes = {problem.exit_code for problem in problems}
        self.exit_code = codes.pop() if len(codes) == 1 else GaplessError.exit_code


class TableLoad:
    target: Target  # these two are set by `stage`, if it finds no problem
    _spool: Spool

    def __init__(self, config: Config, name: str, patterns: list[str] | None, flags: Mapping[str, Any]) -> None:
        """With no `patterns`, the files are those of the table's settings."""
        self.served = [name] if name in config.tables else []  # the configuration's names for this table
        self._source_table = config.tables[name].source_table if self.served else name
        if not name.strip() or not name.isprintable() or self._source_table.lower().startswith(_OURS):
            raise ConfigError(f"{name!r} cannot be the name of a loaded table.", hint="Choose another.")
        self.name = name
        self.problems: list[GaplessError] = []
        self.warnings = Warnings()
        self.columns: set[str] = set()  # the names that are known to be no cells
        self.rows = 0  # in the files
        self.held = 0  # in the table, of those that the files replace
        self.changes = MergeCounts(0, 0, 0)
        self._new_rows: int | None = None
        self._config, self._patterns, self._flags = config, patterns, flags

    def stage(self, database: Database, number: int, bar: Bar) -> None:
        """Read the files, and check all that can be checked without the table's rows."""
        with self._noting_problems():
            with database.attempt():
                self.target = Target(database, self._source_table, number)
                self.served += self._other_names(database)
            sections = [self._config.tables[name] for name in self.served]
            settings = next((section.load for section in sections if section.load), Load())
            self._options = Options.of(settings, self._flags)
            self._refuse_part_for_whole()
            paths = self._paths(settings)

            known = [column.name for column in self.target.existing.columns] if self.target.existing else []
            spool = Spool(known, self._options.nulls, lambda rows: bar.show(f"Reading {self.name}", rows))
            with closing(spool):
                self._spool, self.warnings = spool, spool.warnings
                self._read(paths)
                has_header = not known or not spool.known_names.isdisjoint(spool.fields)
                self.columns = {*known, *(field.name for field in spool.fields.values() if has_header)}
                if spool.files:
                    self._fill_stage(self._options.pk or self._default_key(sections), bar)

    def compare(self) -> None:
        """Check that the files would not destroy rows that should stay."""
        with self._noting_problems(), self.target.database.attempt():
            self.target.check_unaltered()
            self.held = self.target.held()
            if not self._options.allow_shrink:
                self._check_shrinkage()
            if position := self.target.key_of_another_partition():
                raise GaplessError(
                    f"{self._spool.place(position)}: in {self.name!r}, this key belongs to a row with another "
                    f"{', '.join(self.target.partition_by)}, which these files do not replace.",
                    hint="If the row has moved, load the files of both partitions together. If keys repeat between "
                    "partitions, the table's key needs the --partition-by column too.",
                )

    def check_cascades(self, write: Write, load: Sequence[Write]) -> None:
        """Check what foreign keys would do to rows that are in none of the load's files."""
        self._new_rows = None if self._options.cascade else self.target.new_rows_if_cascaded(write, load)
        try:
            with self.target.database.attempt():
                effects = ", and ".join(map(_described, Cascades(self.target.database, write, load).effects()))
        except TryAgainError:
            raise
        except GaplessError as error:  # a foreign key may delete rows that this role cannot read
            effects = f"act on rows that cannot be counted ({error.message.rstrip('.')})"
        if effects and self._options.cascade:
            self.warnings.add("cascade", f"Loading {self.name!r} made foreign keys {effects}.")
        elif effects:
            self.problems.append(
                GaplessError(
                    f"Loading {self.name!r} would make foreign keys {effects}.",
                    hint="If that is meant, pass --cascade. Or load those rows too, with --all.",
                )
            )

    def verify(self, changes: MergeCounts, loaded: Mapping[str, str]) -> None:
        """Check what was written. `loaded` has the name of each of the load's tables, by its name in SQL."""
        # The source does not count the rows that a foreign key deleted for us.
        self.changes = changes._replace(removed=self.held + changes.added - self.rows)
        with self._noting_problems():
            if orphan := self.target.orphan(loaded):
                raise GaplessError(
                    f"{self._spool.place(orphan.position, ', '.join(orphan.columns))}: this foreign key refers to a "
                    f"row that {loaded[orphan.parent]!r} would not have.",
                    hint="Add that row, or remove this one.",
                )
            self.target.check_count(self.rows)
            hint = "Their parent is removed and added again. Match the parent's rows by the column referred to."
            if column := self.target.unlinked_column(loaded):
                raise GaplessError(f"A foreign key would empty {column!r} in rows that {self.name!r} keeps.", hint)
            if self._new_rows is not None and changes.added > self._new_rows:
                raise GaplessError(f"A foreign key would delete rows that {self.name!r} keeps, on the way.", hint)

    def _check_shrinkage(self) -> None:
        if shrinkage := self.target.shrinkage():
            raise self._shrinkage_error(shrinkage)
        unended = [file.name for file in self._spool.files if file.is_unended]
        if unended and self.rows < self.held:
            message = f"The last line of {unended[0]} has no end, and {self.name!r} has fewer rows than before."
            self.warnings.add("unended", f"{message} Check that the export was not cut off.")

    def _shrinkage_error(self, shrinkage: Shrinkage) -> GaplessError:
        held, staged, removed, unended, partition = shrinkage
        what = f"a partition of {self.name!r}" if partition else repr(self.name)
        if 2 * staged < held:
            reason = f"would take {what} from {held:,} rows to {staged:,}, as a cut-off export would"
        elif unended:
            reason = (
                f"would remove {removed:,} of the {held:,} rows of {what}, and the last line of "
                f"{self._spool.file_at(unended).name} has no end, as in a cut-off export"
            )
        else:
            reason = f"lacks the keys of {removed:,} of the {held:,} rows of {what}, as the wrong export would"
        which = f": {_spelled(self.target.partition_by, partition)}" if partition else ""
        return GaplessError(
            f"{self._spool.name} {reason}{which}.", "If those rows are really gone, pass --allow-shrink."
        )

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except RejectedError as rejected:
            place = self._spool.place(rejected.position, rejected.column)
            self.problems.append(GaplessError(f"{place}: {rejected.reason}."))
            self.problems[-1].__cause__ = rejected.__cause__ and rejected.__cause__.with_traceback(None)
        except OSError as error:
            self.problems.append(GaplessError(f"Cannot load {self.name!r}: {error}."))
        except GaplessError as error:
            if isinstance(error, TryAgainError) and error.__cause__:  # the source's, so no other step would work
                raise
            self.problems.append(error.with_traceback(None))
            error.__context__ = None  # or its frames would keep a file's cells in memory

    def _other_names(self, database: Database) -> list[str]:
        """Those with a `from`, and such as `Orders` in SQLite, or `public.orders` in PostgreSQL."""
        tables = self._config.tables
        alike = [name for name in self._config.variants_of(self._source_table) if name != self.name]
        return [name for name in alike if database.sql_name(tables[name].source_table) == self.target.sql]

    def _refuse_part_for_whole(self) -> None:
        """A file of pull requests would remove the issues that share their table."""
        if self.name == self._source_table or len(self.served) == 1 or self._options.partition_by:
            return
        table = self._config.tables[self.name]
        if table.deleted_when or table.deleted_with:
            raise ConfigError(
                f"Table {self.name!r} serves only some rows of {self._source_table!r}, and a load replaces them all.",
                hint=f"Load {self._source_table!r} by that name, or keep to some of its rows with --partition-by.",
            )

    def _paths(self, settings: Load) -> list[Path]:
        patterns, folder = self._patterns, Path()
        if patterns is None:
            patterns, folder = listed(settings.file), Path(self._config.file).parent
        if not patterns:
            raise ConfigError(
                f"No file was given for table {self.name!r}.",
                hint="Name a file and then the table, or set `file` in [tables.NAME.load].",
            )
        paths: dict[Path, Path] = {}
        for pattern in patterns:
            with self._noting_problems():
                paths |= {path.resolve(): path for path in _matches(pattern, folder, self.name)}
        return list(paths.values())

    def _read(self, paths: list[Path]) -> None:
        names_differ = len({path.name for path in paths}) == len(paths)
        for path in paths:
            with self._noting_problems():
                file = File(self._spool, path.name if names_differ else str(path))
                read_file(path, file, self._options)
                self._spool.add(file)
        self.rows = self._spool.size

    def _default_key(self, sections: list[Table]) -> Sequence[str]:
        existing = self.target.existing
        key = (existing and existing.key) or next((section.pk for section in sections if section.pk), ())
        if not key and not existing and any(section.watermark or section.position for section in sections):
            raise ConfigError(
                f"Table {self.name!r} has a row feed, which could not tell its rows apart without a key.",
                hint="Name its unique columns with --pk.",
            )
        return key

    def _fill_stage(self, key: Sequence[str], bar: Bar) -> None:
        whole = []
        for file in self._spool.files:
            with self._noting_problems():
                self._spool.check_has_all_columns(file)
                whole.append(file)
        if not whole:
            return
        bar.show(f"Judging the types of {self.name}", self.rows)
        plan = LoadPlan(self._spool, self.target, key, self._options)
        self.target.create_stage(plan.table, plan.partition_by)
        done = 0

        def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
            nonlocal done
            for batch in batches:
                yield batch
                done += len(batch[0])
                bar.show(f"Checking {self.name}", done, self.rows)

        for file in whole:
            with self._noting_problems():
                self.target.fill_stage(counted(plan.batches(file)))
        plan.warn_of_assumptions()
        self.target.finish_stage(range(file.start + 1, file.end + 1) for file in whole if file.is_unended)
        self._note_repeated_keys()

    def _note_repeated_keys(self) -> None:
        """The first in each file."""
        after = 0
        while after < self._spool.files[-1].end and (repeat := self.target.repeated_key(after)):
            file = self._spool.file_at(repeat.again)
            first = self._spool.place(repeat.first).removeprefix(f"{file.name}, ")
            self.problems.append(
                GaplessError(
                    f"{self._spool.place(repeat.again)}: the key {_spelled(self.target.table.key, repeat.key)} "
                    f"is also on {first}.",
                    hint="Remove one of the rows, or name more columns with --pk.",
                )
            )
            after = file.end


def _matches(pattern: str, folder: Path, table: str) -> list[Path]:
    """A file of that very name, or else the files that it matches as a pattern."""
    pattern = os.path.expanduser(pattern)
    if (path := folder / pattern).exists() and not path.is_dir():
        return [path]
    paths = (folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True)))
    # Beside a workbook that is open, Excel keeps a lock file whose name starts with ~$.
    if found := [path for path in paths if not path.is_dir() and not path.name.startswith("~$")]:
        return found
    raise ConfigError(f"There is no file at {str(path)!r} for table {table!r}.")


def _described(effect: Effect) -> str:
    counts = {"delete": effect.deleted, "unlink": effect.unlinked}
    parts = [f"{verb} {count:,} row{'s' if count > 1 else ''}" for verb, count in counts.items() if count]
    return f"{' and '.join(parts)} of {effect.table!r}"


def _spelled(columns: Sequence[str], values: Sequence[object]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in zip(columns, values, strict=True))
