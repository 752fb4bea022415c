"""A page of the watermark style's changes, with no more of each deleted row than the settings allow.

Tombstones that were recorded while they held whole rows keep that content in the store, so that `tombstones = "row"`
can show it again. Until then it is cut off here.
"""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gapless.api.request.errors import unavailable
from gapless.api.styles import by_id
from gapless.api.styles.served import Served
from gapless.reading.rows import Rows
from gapless.sequencer.row_json import split_fields, split_items
from gapless.store.model import FeedPosition, Page, Selection

_DELETED = b',"deleted":true,'  # in every tombstone, and perhaps inside a live row


def changes_page(served: Served, rows: Rows, selection: Selection, after: FeedPosition, at: int, limit: int) -> Page:
    state, shows_content = rows.state, served.spec.whole_tombstones
    if selection.is_filtered and not shows_content and state.spec and state.spec.whole_tombstones:
        raise unavailable("The filters are not ready yet. Please retry.")  # they would still match that content
    page = rows.by_stamp(selection, by_id.frame(served), after=after, at=at, limit=limit, tombstones=True)
    if shows_content or (state.bare_after is not None and state.bare_after <= max(after.stamp, 0)):
        return page
    kept = {*(column.field for column in served.layout(state).key), *served.spec.reserved}
    return _without_content(page, kept)


def _without_content(page: Page, kept: set[str]) -> Page:
    def cut(row: Raw) -> Raw:
        if _DELETED not in bytes(row) or (fields := split_fields(bytes(row)))["deleted"] != Raw(b"true"):
            return row
        return Raw(msgspec.json.encode({name: value for name, value in fields.items() if name in kept}))

    if _DELETED not in (text := page.rows):
        return page
    return replace(page, parts=[b",".join(map(cut, split_items(b"[%s]" % text)))])
