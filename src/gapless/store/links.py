"""What a store keeps of the tables that a table's rows are joined to: see `sequencer.passes.linking`."""

from collections.abc import Mapping, Sequence
from typing import Protocol

LONGEST_VALUE = 2048  # bytes. PostgreSQL limits an index entry to about 2,700.


class LinksWriter(Protocol):
    """For each tap, a digest for each joining value. Values are encoded as keys are."""

    def values(self, tap: int, after: bytes, limit: int) -> list[bytes]:
        """The first that follow one."""

    def digests(self, tap: int, values: Sequence[bytes]) -> dict[bytes, int]: ...

    def put(self, tap: int, digests: Mapping[bytes, int]) -> None:
        """A digest of 0 removes its value."""

    def clear(self, *, keep: Sequence[int] = ()) -> None:
        """Remove the values of all other taps."""
