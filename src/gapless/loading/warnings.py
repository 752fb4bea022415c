"""One table's warnings, kept few enough to read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass
class _Group:
    message: str  # about the first subject
    noun: str
    subjects: dict[str, None]  # a set that keeps its order


class Warnings:
    """The first warning of each kind is given in full. Those that follow only add their column or file to it."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}

    def add(self, kind: str, message: str, noun: str = "", subject: str = "") -> None:
        self._groups.setdefault(kind, _Group(message, noun, {})).subjects[subject] = None

    def __iter__(self) -> Iterator[str]:
        for group in self._groups.values():
            others = list(group.subjects)[1:]
            yield f"{group.message} The same goes for {named(group.noun, others)}." if others else group.message


def named(noun: str, names: Iterable[str]) -> str:
    """As in "the columns 'a', 'b'"."""
    quoted = list(map(repr, names))
    return f"the {noun}{'s' if len(quoted) > 1 else ''} {', '.join(quoted)}"
