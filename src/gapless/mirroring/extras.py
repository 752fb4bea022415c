"""What a copy may have besides the server's columns: a tenant, the time of each row's last change, and a history."""

from msgspec import Struct

from gapless.mirroring.columns import CopyColumn, Shape


def _own(name: str, kind: str) -> CopyColumn:
    return CopyColumn(f"\0{name}", name, kind)  # a field that no row has


TENANT = _own("_tenant", "text")
SYNCED_AT = _own("_synced_at", "timestamptz")
VALID_FROM, VALID_TO = _own("_valid_from", "timestamptz"), _own("_valid_to", "timestamptz")


class Extras(Struct, frozen=True, omit_defaults=True):
    tenants: bool = False
    synced_at: bool = False
    history: str | None = None  # that table's name

    @property
    def columns(self) -> list[CopyColumn]:
        """Those that it adds to the table."""
        return [TENANT] * self.tenants + [SYNCED_AT] * self.synced_at

    @property
    def reserved_names(self) -> list[str]:
        return [column.name for column in (*self.columns, *((VALID_FROM, VALID_TO) if self.history else ()))]

    @property
    def outlasts_a_read(self) -> bool:
        """Whether it has rows that this run's server cannot send again, so that their values must never be dropped."""
        return self.tenants or self.history is not None

    def with_tenant(self, shape: Shape) -> Shape:
        """The columns by which rows are matched and compared."""
        if not self.tenants:
            return shape
        return Shape((TENANT, *shape.columns), (TENANT.field, *shape.key) if shape.key else ())

    def of_table(self, shape: Shape) -> Shape:
        shape = self.with_tenant(shape)
        return Shape((*shape.columns, SYNCED_AT), shape.key) if self.synced_at else shape

    def of_history(self, shape: Shape) -> Shape:
        return Shape((*self.with_tenant(shape).columns, VALID_FROM, VALID_TO))
