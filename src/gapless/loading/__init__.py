"""Replaces a source table's rows with a file's, writing only the rows that differ.

`formats` reads the file once, into a `spool` of text cells. `plan` matches its columns to the table's, `inference`
settles each one's type and spelling, and `values` converts the cells. `targets` stages the rows in the source and
applies the difference in one transaction. `run` does these in order.
"""

from gapless.loading.run import LoadResult, load

__all__ = ["LoadResult", "load"]
