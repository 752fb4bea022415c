"""A style says where the checkpoint and the cursor are in a request and a reply, and what a refusal means.

It only decides. It has no network, disk or clock: `paging` carries out its steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from msgspec import Raw, Struct

from gapless.errors import GaplessError
from gapless.mirroring.client import Params, Refusal, Reply, Request, shown

Marks = dict[str, Any]  # a style's own notes of where it is, as JSON


class Checkpoint(Struct, frozen=True):
    """What is needed to go on from the end of a run."""

    marks: Marks
    bound_to_owner: bool = False  # a change of owner is sure to be noticed, so a new secret needs no rebuild
    long_polls: bool = False  # the server can hold a request from here until something changes


@dataclass(frozen=True)
class Step:
    """The next request of a run."""

    request: Request
    whole: bool = False  # it is part of a read of every row, so a row that does not turn up is gone
    draft: Marks = field(default_factory=dict)  # what is known so far of the next checkpoint
    shared: bool = False  # other tables may ask the same, and one answer serves them all

    def asking(self, **params: str | int | None) -> "Step":
        return replace(self, request=replace(self.request, params={**self.request.params, **params}))

    def continued(self, parameter: str, cursor: str | int | None) -> "Step":
        if cursor is None or cursor == "":
            raise GaplessError(f"{shown(self.request.url)} says that more rows follow, but gives no next_cursor.")
        return self.asking(**{parameter: cursor})


@dataclass(frozen=True)
class Page:
    rows: Sequence[Raw] = ()
    deleted: Sequence[Raw] = ()  # keys
    checkpoint: Checkpoint | None = None  # if given, all rows up to here may be committed with it
    next: Step | None = None
    total: int | None = None  # rows from this page on


class Style(Protocol):
    @property
    def tombstone_field(self) -> str | None:
        """The field that is true in a deleted row."""

    @property
    def protocol_fields(self) -> tuple[str, ...]:
        """The fields of a row that are not its columns."""

    def first(self, checkpoint: Checkpoint | None, now: float) -> Step:
        """The step that starts a run. With no checkpoint, the run reads every row."""

    def listing(self, params: Params, draft: Marks) -> Step:
        """A step in a read of every row."""

    def read(self, step: Step, reply: Reply) -> Page: ...

    def remedy(self, step: Step, refusal: Refusal, checkpoint: Checkpoint | None, now: float) -> Step | None:
        """The step from which to start the run again, or None if the refusal stands."""
