"""Keeps a wrong key, a wrong URL or a bad answer from replacing a copy, unless the user asks with --replace."""

from enum import Enum, auto

from gapless.db.merge import MergeCounts
from gapless.errors import GaplessError
from gapless.mirroring.copies import Copy
from gapless.mirroring.http import parse_url, shown
from gapless.mirroring.offers import server_and_owner

_FEW_ROWS = 10
_WAY_ON = "Check the URL and the key. If they are right, run `gapless mirror` with --replace."


class Replacing(Enum):
    ALLOWED = auto()
    GUARDED = auto()
    NEVER = auto()  # for `verify`


def check_source(copy: Copy) -> None:
    """Before a read: refuse rows that are known to be another server's or another owner's."""
    record, offer = copy.record, copy.offer
    if record is None or copy.is_new:
        return
    was, now = record.recipe, offer.recipe
    if was.style is None and now.style is None:  # a Gapless server says who it is, at whatever address
        (old_server, old_owner), (server, owner) = server_and_owner(record.origin), server_and_owner(offer.origin)
        if server != old_server:
            raise GaplessError("It holds the rows of another server, or of this one before its store was new.", _WAY_ON)
        if owner != old_owner:
            held, read = old_owner or "every owner", owner or "every owner"
            raise GaplessError(f"It holds the rows of {held}, and this key reads {read}.", _WAY_ON)
        return
    old_url, url = parse_url(was.url), parse_url(now.url)
    same_url = was.root == now.root and old_url.query == url.query
    only_another_style = was.style != now.style and old_url.netloc == url.netloc and not copy.has_new_secret
    if not (same_url or only_another_style):
        raise GaplessError(f"It holds the rows of another URL, at {shown(was.url)}.", _WAY_ON)


def check_whole_read(copy: Copy, changes: MergeCounts, replacing: Replacing) -> None:
    """After a whole read is applied, and before it commits. Only a Gapless server says whose rows it sends."""
    record, offer = copy.record, copy.offer
    if record is None or copy.is_new or offer.is_discovered or replacing is Replacing.ALLOWED:
        return
    if copy.has_new_secret and replacing is Replacing.NEVER:
        hint = "Check the key. If it is right, run `gapless mirror` with it first."
        raise GaplessError("It was copied with another secret, which may be another owner's.", hint)
    asked_for = (record.recipe.filters, copy.recorded.shape.key) != (offer.recipe.filters, offer.key)
    if not changes.removed or (asked_for and not copy.has_new_secret):
        return
    held = copy.destination.count(f"{copy.rows} AS t") - changes.added + changes.removed
    # With no key, a row that changes is removed and added. That is no loss, unless the rows may be another owner's.
    lost = changes.removed if offer.key or copy.has_new_secret else changes.removed - changes.added
    all_are_strangers = offer.key and copy.has_new_secret and changes.added and lost == held
    may_be_mistyped = offer.feed.digest and record.origin != offer.origin and lost == held  # a changed description
    if (held > _FEW_ROWS and lost > held / 2) or all_are_strangers or may_be_mistyped:
        way_on = _WAY_ON if replacing is Replacing.GUARDED else "If that is right, drop the table and mirror it again."
        raise GaplessError(f"A read of all its rows would remove {lost:,} of the {held:,} in the copy.", way_on)
