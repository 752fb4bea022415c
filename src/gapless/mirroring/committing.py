"""All that one commit writes: the rows, the bookkeeping and the status. And what it reports."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gapless.clock import system_clock
from gapless.db.merge import MergeCounts
from gapless.mirroring.applying import apply
from gapless.mirroring.bookkeeping import Books, Record, TableRecord
from gapless.mirroring.changelog import Changelog
from gapless.mirroring.columns import CopyColumn
from gapless.mirroring.incoming import Incoming
from gapless.mirroring.replacing import Replacing, check_whole_read
from gapless.mirroring.results import ColumnChange, Status, TableResult
from gapless.mirroring.status import StatusTable, timestamp


class Commit:
    """In one transaction, call `write_rows` for each table and then `write_notes`. After it, call `report`."""

    def __init__(self, books: Books, tables: Mapping[str, Incoming], results: Mapping[str, TableResult]) -> None:
        self._books, self._tables, self._results = books, tables, results
        self._changelog, self._status = Changelog(books.destination), StatusTable(books.destination, books.tenant)
        dates_rows = any(table.copy.extras.synced_at or table.copy.extras.history for table in tables.values())
        self._now = self._status.next_instant() if dates_rows else system_clock()
        self._changes: dict[str, MergeCounts] = {}
        self._entries: dict[str, tuple[TableRecord, Record]] = {}

    def write_rows(self, name: str, replacing: Replacing) -> None:
        table = self._tables[name]
        copy, offer = table.copy, table.copy.offer
        if table.whole and table.saw_rows:
            copy.check_filters(table.shape)
        changes = apply(copy, table.stage, table.shape, self._changelog, timestamp(self._now), whole=table.whole)
        if table.whole:
            check_whole_read(copy, changes, replacing)
        if copy.is_new and copy.recorded.shape.columns:  # the user dropped it, with every tenant's rows
            self._books.forget_other_tenants(name)
            self._status.forget(name)
        elif copy.extras.tenants and not (
            copy.held == copy.recorded.shape and copy.keeps_values(copy.held, table.shape)
        ):
            self._books.have_other_tenants_reread(name)
        record = Record(offer.recipe, offer.origin, copy.credential, table.checkpoint, table.sent_fields)
        self._changes[name] = changes
        self._entries[name] = TableRecord(table.shape, copy.extras, offer.numbered_from), record

    def write_notes(self, *, is_last: bool) -> None:
        """Only the last commit of a run can say how that ended."""
        self._books.write(self._entries)
        alike = defaultdict(list)
        for name, table in self._tables.items():
            alike[self._status_of(name) if is_last else None, table.exact_at].append(name)
        for (status, exact_at), names in alike.items():
            self._status.note(names, status, self._now, exact_at)

    def report(self) -> None:
        self._books.committed(self._entries)
        for name, changes in self._changes.items():
            table, result = self._tables[name], self._results[name]
            result.status = self._status_of(name)
            result.added += changes.added
            result.changed += changes.changed
            result.removed += changes.removed
            result.columns += () if table.copy.is_first else tuple(_column_changes(table))
            table.copy.committed(*self._entries[name])

    def _status_of(self, name: str) -> Status:
        table, status = self._tables[name], self._results[name].status
        if status == "current" and table.whole and not table.copy.always_comes_whole:
            return "created" if table.copy.is_first else "rebuilt"
        return status


def _column_changes(table: Incoming) -> Iterator[ColumnChange]:
    def type_of(column: CopyColumn) -> str:
        return table.copy.destination.column_type(column) or "no type"

    held, before, after = table.copy.held.by_field, set(table.copy.sent_fields), set(table.sent_fields)
    for column in table.shape.columns:
        if (column.field in before) != (column.field in after):
            yield ColumnChange(column.name, "added" if column.field in after else "removed", type_of(column))
        elif (was := type_of(held.get(column.field, column))) != type_of(column):
            yield ColumnChange(column.name, "retyped", type_of(column), was)
