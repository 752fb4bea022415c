"""What a store keeps of the tables that a table's rows are joined to: see `sequencer.passes.linking`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

LONGEST_KEY = 2048  # bytes. PostgreSQL limits an index entry to about 2,700.


class Link(NamedTuple):
    digest: int = 0
    joins: bytes | None = None  # its joining value, unless that is its key


class LinksWriter(Protocol):
    """For each tap, links by their keys. Those and joining values are encoded as rows' keys are."""

    def keys(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        """The first that follow one."""

    def count(self, tap: int) -> int: ...

    def get(self, tap: int, keys: Sequence[bytes]) -> dict[bytes, Link]: ...

    def put(self, tap: int, links: Mapping[bytes, Link]) -> None:
        """A digest of 0 removes its link."""

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        """Remove the links of all other taps."""
