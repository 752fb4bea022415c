"""An offered table as the destination holds it, and whether its checkpoint is still good."""

from typing import Any

from gapless.db import quote
from gapless.errors import ConfigError, nearest
from gapless.mirroring.bookkeeping import Record
from gapless.mirroring.columns import Shape, with_declared, with_fields
from gapless.mirroring.destinations.base import Described, Destination
from gapless.mirroring.feeds import sync
from gapless.mirroring.offers import Offer, have_same_rows, style_of


class Copy:
    """`held` is the table's shape as it stands, with no columns if there is no table.

    `shape` is what the server's description adds to that. With no `checkpoint`, the table must be read whole.
    """

    def __init__(
        self, offer: Offer, destination: Destination, found: Described | None, record: Record | None, credential: str
    ) -> None:
        self.offer, self.name, self.destination = offer, offer.name, destination
        self.record, self.credential = record, credential
        self._check_name()
        if offer.feed.partial and offer.recipe.filters:
            raise ConfigError(
                "Partial rows cannot be filtered, since a row that comes to match may lack its other fields."
            )
        self.held = self._held_shape(found)
        self.shape = self.with_server_columns(self.held)
        self.checkpoint = self._usable_checkpoint()
        if offer.declared:
            self.check_filters(self.shape)

    @property
    def is_new(self) -> bool:
        return not self.held.columns

    @property
    def is_first(self) -> bool:
        return self.is_new

    @property
    def is_made_from_its_stage(self) -> bool:
        """Whether the stage can simply become the table, which saves copying the rows."""
        return self.is_new and not self.offer.feed.partial

    @property
    def rows(self) -> str:
        """SQL for its rows, to follow FROM."""
        return quote(self.name)

    @property
    def has_new_secret(self) -> bool:
        return self.record is not None and self.record.credential != self.credential

    def _check_name(self) -> None:
        if self.name.lower().startswith("_gapless") or "\0" in self.name or not self.name:
            raise ConfigError("A mirrored table cannot have that name.")
        if len(self.name.encode()) > (most := self.destination.naming.max_bytes):
            raise ConfigError(f"{self.destination.label} allows a table's name only {most} bytes.")

    def _held_shape(self, found: Described | None) -> Shape:
        """The record alone cannot say, since the user may have dropped the table or some of its columns."""
        if found is None:
            return Shape()
        if self.record is None or not found.is_ours:
            raise ConfigError(
                f"{self.destination.label} already has something named {self.name!r} that is not this mirror's.",
                hint="Rename or drop it, choose other tables with --table, or use another destination.",
            )
        recorded = self.record.shape
        return Shape(tuple(column for column in recorded.columns if column.name in found.columns), recorded.key)

    def with_server_columns(self, shape: Shape) -> Shape:
        offer, destination = self.offer, self.destination
        shape = with_fields(Shape(shape.columns, offer.key), [*offer.declared, *offer.key], destination.naming)
        return with_declared(shape, offer.declared, destination.stored_as)

    def _usable_checkpoint(self) -> Any:
        record, offer = self.record, self.offer
        if record is None or record.checkpoint is None:
            return None
        same_rows = have_same_rows(record.origin, offer.origin) and record.recipe.filters == offer.recipe.filters
        same_table = record.shape == self.held and record.shape.key == offer.key
        if not (same_rows and same_table and self.keeps_values(self.held, self.shape)):
            return None
        style = style_of(record.origin)
        if offer.uses_sync:
            return sync.from_style(style, record.checkpoint)
        if style != style_of(offer.origin) or (self.has_new_secret and not offer.feed.knows_owner(record.checkpoint)):
            return None
        return record.checkpoint

    @property
    def always_comes_whole(self) -> bool:
        """Its feed has no other way to send a change, so to read it whole is no rebuild."""
        if self.record is None:
            return False
        if self.record.checkpoint is None:
            return not self.is_first
        return self.checkpoint is not None and style_of(self.record.origin) == "tables"

    def keeps_values(self, old: Shape, new: Shape) -> bool:
        """Whether the engine can convert rows of the old shape exactly. If not, only the server still has them."""
        before = old.by_field
        return all(self.destination.keeps_values(before.get(column.field), column) for column in new.columns)

    def check_filters(self, shape: Shape) -> None:
        for field, _ in self.offer.recipe.filters:
            if field not in shape.by_field:
                raise ConfigError(f"There is no column {field!r} to filter by.", hint=nearest(field, shape.by_field))

    def committed(self, record: Record) -> None:
        self.record, self.checkpoint = record, record.checkpoint
        self.held = self.shape = record.shape
