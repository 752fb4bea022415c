"""An offered table as the destination holds it, and whether its checkpoint is still good."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gapless.db import literal, quote
from gapless.errors import ConfigError, nearest
from gapless.mirroring.bookkeeping import Books, Record, TableRecord
from gapless.mirroring.columns import Naming, Shape, with_declared, with_fields
from gapless.mirroring.destinations.base import Existing
from gapless.mirroring.extras import SYNCED_AT, TENANT, Extras
from gapless.mirroring.feeds import sync
from gapless.mirroring.offers import Offer, have_same_rows, style_of

_ANY_DIGITS = (1000, 0)


class Copy:
    """`held` is the table's shape as it stands, with no columns if there is no table. `held_extras` are those it has.

    `shape` is what the server's description adds to that, and `extras` what the user's flags add. With no `checkpoint`,
    the table must be read whole. If tenants share the table, all of this is about one tenant's rows.
    """

    def __init__(
        self, offer: Offer, books: Books, described: Mapping[str, Existing], wanted: Extras, credential: str
    ) -> None:
        self.offer, self.name, self.books, self.destination = offer, offer.name, books, books.destination
        self.record, self.credential = books.records.get(offer.name), credential
        self.recorded = books.tables.get(offer.name, TableRecord(Shape()))
        self._check_name()
        self.held = self._held_shape(self.name, described, is_recorded=offer.name in books.tables)
        self.held_extras, self.extras = self._extras(described, wanted)
        history = self.extras.history
        self.held_history = self._held_shape(history, described, is_recorded=history == self.recorded.extras.history)
        # A history outlasts the table and its columns, and keeps their names and types.
        self.shape = self.with_server_columns(self.recorded.shape if self.held_extras.history else self.held)
        self._check_flags()
        self.checkpoint = self._usable_checkpoint()
        if offer.declared:
            self.check_filters(self.shape)

    @property
    def is_new(self) -> bool:
        return not self.held.columns

    @property
    def is_first(self) -> bool:
        """A table that is new, or that is new to this tenant."""
        return self.is_new or self.record is None

    @property
    def is_made_from_its_stage(self) -> bool:
        """Whether the stage can simply become the table, which saves copying the rows."""
        return self.is_new and not self.offer.feed.partial and self.extras == Extras()

    @property
    def has_new_secret(self) -> bool:
        return self.record is not None and self.record.credential != self.credential

    @property
    def always_comes_whole(self) -> bool:
        """Its feed has no other way to send a change, so to read it whole is no rebuild."""
        if self.record is None:
            return False
        if self.record.checkpoint is None:
            return not self.is_new
        return self.checkpoint is not None and style_of(self.record.origin) == "tables"

    @property
    def sent_fields(self) -> tuple[str, ...]:
        """Those that the server was last known to send."""
        if self.is_first or self.record is None:
            return ()
        return tuple(self.held.by_field) if self.record.fields is None else self.record.fields

    @property
    def is_own_row(self) -> str:
        """A condition on `t`."""
        return "1 = 1" if self.books.tenant is None else f"t.{TENANT.name} = {literal(self.books.tenant)}"

    @property
    def rows(self) -> str:
        """SQL for its rows, to follow FROM."""
        return f"(SELECT * FROM {quote(self.name)} AS t WHERE {self.is_own_row})"

    @property
    def naming(self) -> Naming:
        naming = self.destination.naming
        return Naming(naming.max_bytes, (*naming.reserved, *self.extras.reserved_names))

    def _check_name(self) -> None:
        if self.name.lower().startswith("_gapless") or "\0" in self.name or not self.name:
            raise ConfigError("A mirrored table cannot have that name.")
        if len(self.name.encode()) > (most := self.destination.naming.max_bytes):
            raise ConfigError(f"{self.destination.label} allows a table's name only {most} bytes.")

    def _held_shape(self, table: str | None, described: Mapping[str, Existing], *, is_recorded: bool) -> Shape:
        """The record alone cannot say, since the user may have dropped the table or some of its columns."""
        if table is None or (found := described.get(table)) is None:
            return Shape()
        if not (is_recorded and found.is_ours):
            raise ConfigError(
                f"{self.destination.label} already has something named {table!r} that is not this mirror's.",
                hint="Rename or drop it, choose other tables with --table, or use another destination.",
            )
        shape = self.recorded.shape
        return Shape(tuple(column for column in shape.columns if column.name in found.columns), shape.key)

    def _extras(self, described: Mapping[str, Existing], wanted: Extras) -> tuple[Extras, Extras]:
        """Those that it has, and those that it is to have. The user ends one by dropping its column or table."""
        recorded = self.recorded.extras
        if self.is_new and recorded.history not in described:  # it starts afresh
            history = wanted.history or (None if self.recorded.shape.columns else recorded.history)
            return Extras(), Extras(wanted.tenants, wanted.synced_at or recorded.synced_at, history)
        synced_at = recorded.synced_at and (self.is_new or SYNCED_AT.name in described[self.name].columns)
        held = Extras(recorded.tenants, synced_at, recorded.history if recorded.history in described else None)
        return held, Extras(held.tenants, held.synced_at or wanted.synced_at, held.history or wanted.history)

    def _check_flags(self) -> None:
        if self.extras.tenants and self.books.tenant is None:
            raise ConfigError("Tenants share this table.", hint="Say whose rows these are with --tenant.")
        if not self.extras.tenants and self.books.tenant is not None:
            raise ConfigError("It was copied without --tenant.", hint="Drop it, or use another destination.")
        if self.held_extras.tenants and self.recorded.shape.key != self.offer.key:
            hint = "Drop the table and any history, and mirror each tenant again."
            raise ConfigError("Its key is not that of the table which the tenants share.", hint)
        if taken := [c.name for c in self.shape.columns if c.name.lower() in self.extras.reserved_names]:
            hint = "Drop the table and mirror it again, and that column will get a number."
            raise ConfigError(f"The server's column {taken[0]!r} has a name that the mirror now needs.", hint)
        if self.offer.feed.partial and self.offer.recipe.filters:
            raise ConfigError("Partial rows cannot be filtered: one that comes to match may lack its other fields.")

    def with_server_columns(self, shape: Shape) -> Shape:
        offer, only_widen = self.offer, self.held_extras.outlasts_a_read
        shape = with_fields(Shape(shape.columns, offer.key), [*offer.declared, *offer.key], self.naming)
        return with_declared(shape, offer.declared, self.destination.stored_as, only_widen=only_widen)

    def with_room_for_old_values(self, shape: Shape) -> Shape:
        """Nothing counts the digits of floats, so a decimal column that must take over the old ones allows any."""
        if not self.held_extras.outlasts_a_read:
            return shape
        floats = {column.field for column in self.recorded.shape.columns if column.kind == "float" and column.used}
        wider = (
            replace(c, digits=_ANY_DIGITS) if c.field in floats and c.kind == "decimal" else c for c in shape.columns
        )
        return Shape(tuple(wider), shape.key)

    def _usable_checkpoint(self) -> Any:
        record, offer = self.record, self.offer
        if record is None or record.checkpoint is None:
            return None
        same_rows = have_same_rows(record.origin, offer.origin) and record.recipe.filters == offer.recipe.filters
        same_table = self.recorded.shape == self.held and self.held.key == offer.key
        if not (same_rows and same_table and self.keeps_values(self.held, self.shape)):
            return None
        style = style_of(record.origin)
        if offer.uses_sync:
            return sync.from_style(style, record.checkpoint)
        if style != style_of(offer.origin) or (self.has_new_secret and not offer.feed.knows_owner(record.checkpoint)):
            return None
        return record.checkpoint

    def keeps_values(self, old: Shape, new: Shape) -> bool:
        """Whether the engine can convert rows of the old shape exactly. If not, only the server still has them."""
        before = old.by_field
        return all(self.destination.keeps_values(before.get(column.field), column) for column in new.columns)

    def check_filters(self, shape: Shape) -> None:
        for field, _ in self.offer.recipe.filters:
            if field not in shape.by_field:
                raise ConfigError(f"There is no column {field!r} to filter by.", hint=nearest(field, shape.by_field))

    def committed(self, table: TableRecord, record: Record) -> None:
        self.recorded, self.record, self.checkpoint = table, record, record.checkpoint
        self.held = self.shape = table.shape
        self.held_extras, self.held_history = table.extras, table.shape if table.extras.history else Shape()
