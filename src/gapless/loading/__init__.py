"""Replaces the rows of source tables with those of files, writing only the rows that differ.

    run           `load` and `load_all`: all their tables in one transaction
    table_load    the steps for one table, and the problems that they find:
      options       its settings and flags
      formats       read each file once, into a `spool` of text cells
      plan          matches the files' columns to the table's
      inference     judges each one's type from its `evidence`, and `ambiguity` settles its spelling
      values        converts the cells, which `parsing` reads
      targets       stage the rows in the source, look for `cascades`, and apply the difference
    announcing    tells the store how it went

The rule throughout: a value or a row changes its meaning only when the file or a setting says so. Otherwise it stays
as it was, or a message names the cause and the flag.
"""

from gapless.loading.run import LoadResult, load, load_all
from gapless.loading.table_load import RefusedError

__all__ = ["LoadResult", "RefusedError", "load", "load_all"]
