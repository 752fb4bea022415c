"""The mirror: an exact copy of a change feed's tables in SQLite, DuckDB or PostgreSQL.

A run reads from top to bottom:

    feeds         what the server offers, and in which style
    styles/       where each style keeps its checkpoint and cursor
    paging        the one loop over pages, through `client`
    batches       a page's JSON as typed `columns`, by the rules in `values`
    staging       a run's rows, gathered and then merged into the table
    destinations/ each engine's types and bulk path

`syncing` joins these for one table. `verifying` and `following` are built on it.
"""

from gapless.mirroring.calls import mirror, verify
from gapless.mirroring.results import MirrorResult, VerifyResult

__all__ = ["MirrorResult", "VerifyResult", "mirror", "verify"]
