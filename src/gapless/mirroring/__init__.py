"""The mirror: an exact copy of a server's tables in SQLite, DuckDB or PostgreSQL.

The modules, in the order that a run visits them:

    offers         which tables the server offers, each with its feed
    job            which of them commit together, and what happens when one is stale
    copies         each table as the destination holds it
    transfer       one commit of a group of tables; `resuming` lets a first copy go on after a kill
    running        the one loop over a feed's pages
    feeds/         what a feed is, and ours: sync, the three styles and `described/` ones. They ask through `http`.
    held           what a feed may ask of the copy
    incoming       a table's rows on their way in: `decoding` makes typed `columns`, by way of `values`
    staging        where those rows wait for the commit
    committing     what a commit writes: the `bookkeeping`, the `status`, and the rows by way of
    applying       from the stage into the table and its history, with their `extras`, and into the `changelog`
    replacing      what a run may not do to a copy unasked
    destinations/  each engine's types and bulk path

`verifying` and `following` are built on these.
"""

from gapless.mirroring.calls import mirror, verify
from gapless.mirroring.feeds import Expired, Feed, Page
from gapless.mirroring.results import MirrorResult, VerifyResult

__all__ = ["Expired", "Feed", "MirrorResult", "Page", "VerifyResult", "mirror", "verify"]
