"""How `max_connections` is shared out: evenly among a server's workers, and in each among its kinds of work."""

from typing import NamedTuple

from gapless.errors import ConfigError


class Shares(NamedTuple):
    """How many connections each kind of work may hold in one process. The defaults are all that it uses."""

    pages: int = 8  # to the store
    source_queries: int = 4  # all but snapshots
    lookups: int = 4  # to the store: keys, rate counts and sync times
    passes: int = 12  # each holds one to the store and one to the source


UNCAPPED = Shares()

_LEAST = Shares(pages=1, source_queries=1, lookups=1, passes=2)  # two passes, so that a long one stops no round
_ALWAYS_TO_THE_STORE = 2  # a round's lock, and heartbeats


def share_out(most: int | None, workers: int, *, to_source: bool, to_store: bool) -> Shares:
    """`to_source` and `to_store` say which of the two is in a database server."""
    if most is None:
        return UNCAPPED

    def connections(shares: Shares) -> int:
        source = shares.source_queries + shares.passes
        store = shares.pages + shares.lookups + shares.passes + _ALWAYS_TO_THE_STORE
        return workers * ((source if to_source else 0) + (store if to_store else 0))

    if (least := connections(_LEAST)) > most:
        raise ConfigError(
            f"`max_connections` is {most}, but each worker needs {least // workers}.",
            hint=f"Raise it to {least}" + (", or run fewer --workers." if workers > 1 else "."),
        )
    shares = _LEAST
    for size in range(1, max(UNCAPPED) + 1):  # each kind gets one more in turn, while there are any
        for kind, wanted in UNCAPPED._asdict().items():
            more = shares._replace(**{kind: size})
            if getattr(shares, kind) < size <= wanted and connections(more) <= most:
                shares = more
    return shares
