"""The usual change feed, `WHERE updated_at > ?`, with every precaution that it allows.

- Its position comes from the rows, never from a clock.
- It pages by (updated_at, id), so ties cannot fall between pages.
- It reads to the end of the table with no upper bound, so it keeps up with a hot row.
- Each poll starts `OVERLAP` seconds before the newest row that it has seen, to catch late commits.
- It honours soft deletes.

What is left is beyond it: a commit that comes later than the overlap, and a row that is no longer there.
"""

from contextlib import closing
from pathlib import Path

from gapless.clock import micros
from gapless.db.sqlite import connect
from gapless.demo.score import Rows, named_rows

OVERLAP = 2.0

_PAGE = 1000


class Poller:
    def __init__(self, source: Path, table: str) -> None:
        self.rows: Rows = {}
        self._source = source
        self._page = f"SELECT * FROM {table} WHERE (updated_at, id) > (?, ?) ORDER BY updated_at, id LIMIT {_PAGE}"
        self._newest = 0

    def poll(self) -> None:
        after = self._newest - micros(OVERLAP), 0
        with closing(connect(self._source)) as db:
            while page := named_rows(db, self._page, *after):
                for row in page:
                    if row["deleted_at"] is None:
                        self.rows[row["id"]] = row
                    else:
                        self.rows.pop(row["id"], None)
                after = page[-1]["updated_at"], page[-1]["id"]
                self._newest = max(self._newest, after[0])
