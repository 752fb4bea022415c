"""A table of a description as a feed: when to read it whole, and what its checkpoint holds."""

import hashlib
import time
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.json import encode

from gapless.mirroring.feeds import Expired, Feed, Page
from gapless.mirroring.feeds.described.by_time import TimeRun
from gapless.mirroring.feeds.described.by_token import read_by_token
from gapless.mirroring.feeds.described.endpoint import Checkpoint, Endpoint
from gapless.mirroring.feeds.described.listing import Listing
from gapless.mirroring.feeds.described.model import listed
from gapless.mirroring.feeds.described.places import value_of
from gapless.mirroring.feeds.described.whole import read_whole
from gapless.mirroring.held import Held
from gapless.mirroring.http import Http

_REREAD_WITH_SINCE = 86400


class DescribedFeed(Feed):
    def __init__(self, endpoint: Endpoint, digest: str) -> None:
        table = endpoint.table
        super().__init__(lambda http, checkpoint: (), table.key, partial=table.partial)
        self.endpoint, self.digest = endpoint, digest
        self.ends_exact = table.token is not None
        self._reread = table.reread or (_REREAD_WITH_SINCE if table.since else None)

    def pages(self, http: Http, tables: Mapping[str, Held]) -> Iterator[Mapping[str, Page]]:
        [(name, held)] = tables.items()
        self.endpoint.prepare(http)
        start = self._starting_point(held, self.identity(http))
        listing = Listing(self.endpoint, http, knows_rows=start.knows_rows)
        if since := self.endpoint.table.since:
            pages = TimeRun(listing, since, held, start).pages()
        elif token := self.endpoint.table.token:
            pages = read_by_token(listing, token, start, is_whole=held.checkpoint is None)
        else:
            pages = read_whole(listing)
        return ({name: page} for page in pages)

    def identity(self, http: Http) -> str | None:
        """It is asked for before the rows, so a change during a run is noticed by the next."""
        if (identity := self.endpoint.table.identity) is None:
            return None
        answer = self.endpoint.get(http, identity.get)
        values = [value_of(answer.require("identity.from", place)) for place in listed(identity.place)]
        return hashlib.sha256(encode(values, order="sorted")).hexdigest()[:16]

    def _starting_point(self, held: Held, identity: str | None) -> Checkpoint:
        if held.checkpoint is None:
            return Checkpoint(identity, time.time())
        start = msgspec.convert(held.checkpoint, Checkpoint)
        if start.identity != identity:
            raise Expired("The server's `identity` has changed.")
        if self._reread and not 0 <= time.time() - start.read_whole_at < self._reread:
            raise Expired("It is time to `reread`.")
        return start
