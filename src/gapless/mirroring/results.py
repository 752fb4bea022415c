"""What a mirror and a verification report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from gapless.errors import ConfigError, GaplessError, TryAgainError

Status = Literal["current", "created", "rebuilt", "stale", "pending", "gone", "failed"]


@dataclass(frozen=True)
class ColumnChange:
    """A column that came, went or changed type. One that is `removed` stays in the copy, with nulls."""

    name: str
    change: Literal["added", "removed", "retyped"]
    type: str  # as the destination calls it
    old_type: str | None = None


@dataclass
class TableResult:
    """One table's part in a mirror run. The counts are of committed rows, even if the run failed later."""

    name: str
    status: Status = "current"
    added: int = 0
    changed: int = 0
    removed: int = 0
    error: GaplessError | None = None
    columns: tuple[ColumnChange, ...] = ()

    @property
    def has_news(self) -> bool:
        return bool(self.added or self.changed or self.removed or self.columns)


@dataclass(frozen=True)
class MirrorResult:
    """What `mirror` did: `tables` by name, and the rows `added`, `changed` and `removed` over all of them."""

    tables: dict[str, TableResult]

    @property
    def added(self) -> int:
        return sum(table.added for table in self.tables.values())

    @property
    def changed(self) -> int:
        return sum(table.changed for table in self.tables.values())

    @property
    def removed(self) -> int:
        return sum(table.removed for table in self.tables.values())


@dataclass(frozen=True)
class Difference:
    """A row that is missing from the copy, extra in it, or different. Without a key, the whole row stands for one."""

    problem: Literal["missing", "extra", "different"]
    key: dict[str, Any]


@dataclass
class TableCheck:
    """One table's verification. `count` covers every difference; `differences` lists the first thousand."""

    name: str
    status: Literal["exact", "differs", "repaired", "stale", "pending", "gone", "failed"] = "exact"
    count: int = 0
    differences: tuple[Difference, ...] = ()
    error: GaplessError | None = None


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` found: `tables` by name. It is `ok` if no difference is left."""

    tables: dict[str, TableCheck]

    @property
    def ok(self) -> bool:
        return all(table.status not in ("differs", "stale", "failed") for table in self.tables.values())


class HeldBack(TryAgainError):
    """Nothing is wrong with the table itself."""

    def __init__(self, culprits: list[str]) -> None:
        message = f"It was left as it was, to stay together with {', '.join(map(repr, culprits[:5]))}."
        super().__init__(message, hint="With --no-together it would go on alone.")


def stale_error() -> TryAgainError:
    hint = "Try again later. If it lasts, tell whoever runs the server: `gapless status` there gives the reason."
    return TryAgainError("The server says that it is behind its source, so recent changes may be missing.", hint)


def raise_failures(tables: Iterable[TableResult | TableCheck]) -> None:
    """Raise one error for all the tables that failed. It says "try again" only if each of them does."""
    errors = {table.name: table.error for table in tables if table.error}
    if errors:
        causes = [error for error in errors.values() if not isinstance(error, HeldBack)]
        shared = (kind for kind in (TryAgainError, ConfigError) if all(isinstance(e, kind) for e in causes))
        names_by_reason: dict[str, list[str]] = {}
        for name, error in sorted(errors.items(), key=lambda item: isinstance(item[1], HeldBack)):
            names_by_reason.setdefault(str(error), []).append(repr(name))
        lines = (f"Table {', '.join(names)}: {reason}" for reason, names in names_by_reason.items())
        raise next(shared, GaplessError)(" ".join(lines))
