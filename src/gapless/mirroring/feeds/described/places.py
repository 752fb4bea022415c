"""Places in JSON, and tests on them. Only the way to a place is decoded, so that rows stay as the server sent them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from difflib import SequenceMatcher
from itertools import islice
from typing import Any

from msgspec import Raw, ValidationError
from msgspec.json import Decoder

from gapless.errors import nearest
from gapless.mirroring.feeds.described.model import Tests, listed

Fields = Mapping[str, Raw]

_ONE_LEVEL = Decoder(dict[str, Raw] | list[Raw] | str | int | float | bool | None)
value_of: Callable[[Raw], Any] = Decoder(float_hook=Decimal).decode

_MOST_NAMED = 30


def opened(raw: Raw) -> Any:
    """An object or a list whose members are still raw, or a plain value."""
    try:
        return _ONE_LEVEL.decode(raw)
    except ValidationError:  # a number that no float holds
        return value_of(raw)


def find(holder: Any, place: str) -> Raw | None:
    """`holder` is opened. A key of that very name wins over a path, and a number is a position in a list."""
    if isinstance(holder, list):
        head, _, rest = place.partition(".")
        if not (head.removeprefix("-").isdecimal() and -len(holder) <= int(head) < len(holder)):
            return None
        holder, place = {"item": holder[int(head)]}, f"item.{rest}" if rest else "item"
    if not isinstance(holder, dict):
        return None
    found: Raw | None = holder.get(place)
    dot = len(place)
    while found is None and (dot := place.rfind(".", 0, dot)) > 0:
        if place[:dot] in holder:
            found = find(opened(holder[place[:dot]]), place[dot + 1 :])
    return found


def places_in(holder: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Each place with its opened value, the outermost first."""
    if isinstance(holder, dict) and depth:
        members = {prefix + name: opened(raw) for name, raw in islice(holder.items(), 200)}
        yield from members.items()
        for place, member in members.items():
            yield from places_in(member, f"{place}.", depth - 1)


def choices(place: str, known: Collection[str]) -> str:
    """A hint for a place that is not there."""
    if not known:
        return "It has no fields."
    guess = nearest(place, known)
    names = ", ".join(map(repr, islice(known, _MOST_NAMED))) + (" and more" if len(known) > _MOST_NAMED else "")
    return f"It has {names}.{f' {guess}' if guess.startswith('Did') else ''}"


def looks_like(one: str, other: str) -> bool:
    """Whether one place is a slip of the fingers for the other."""
    ours, theirs = (place.lower().replace("_", "").replace("-", "").split(".") for place in (one, other))
    return len(ours) == len(theirs) and all(
        sorted(a) == sorted(b) or SequenceMatcher(None, a, b).ratio() >= 0.85 for a, b in zip(ours, theirs, strict=True)
    )


class Test:
    """Any of some tables of places and values. A list of values means any of them."""

    def __init__(self, tests: Tests) -> None:
        self._tables = [(listed(test.get("has")), list(_flattened(test))) for test in listed(tests)]

    def __bool__(self) -> bool:
        return bool(self._tables)

    def holds(self, holder: Any, lookup: Callable[[Any, str], Raw | None] = find, status: int | None = None) -> bool:
        """Given an HTTP `status`, that is what `status = 410` tests."""
        for present, values in self._tables:
            for place, wanted in values:
                if place == "status" and status in wanted:
                    continue
                if (raw := lookup(holder, place)) is None or not _is_among(opened(raw), wanted, place):
                    break
            else:
                if all(lookup(holder, place) is not None for place in present):
                    return True
        return False


def _flattened(test: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Without quotes, TOML takes error.code for a table within a table."""
    for name, value in test.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif prefix or name != "has":
            yield prefix + name, listed(value)


def _is_among(value: Any, wanted: list[Any], place: str) -> bool:
    if place.startswith("header:"):  # which is always text
        return str(value).lower() in [str(each).lower() for each in wanted]
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in wanted)
