"""A feed that goes on from the server's token."""

from collections.abc import Iterator

from msgspec.structs import replace

from gapless.mirroring.feeds import Page
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.endpoint import Checkpoint, Endpoint, Step
from gapless.mirroring.feeds.described.listing import Listing, Rounds, ended_short
from gapless.mirroring.feeds.described.model import Token
from gapless.mirroring.feeds.described.places import opened


def first_step(token: Token | None) -> Step:
    step = Step()
    if token and token.first is not None:
        for name, value in (token.first if isinstance(token.first, dict) else {str(token.param): token.first}).items():
            step = step.plus(name, value)
    return step


def step_with_token(endpoint: Endpoint, answer: Answer) -> Step | None:
    token = endpoint.table.token
    if token is None or answer.token is None:
        return None
    if token.param:
        return Step().plus(token.param, answer.token)
    return endpoint.follow(answer, "token.from", opened(answer.token))


def read_by_token(listing: Listing, token: Token, start: Checkpoint, *, is_whole: bool) -> Iterator[Page]:
    # A server that may ask for a restart promises nothing of its tokens but the last.
    keeps_progress = not listing.table.restart_when
    received, promised = 0, None
    for answer, following, is_token in _answers(listing, token, start.step or first_step(token)):
        *earlier, page = listing.endpoint.entries.pages(answer)
        is_last = is_token and not answer.has_more
        received += len(answer.entries)
        if is_whole and answer.total is not None:  # a list may lose rows while it is read
            page.total = promised = answer.total if promised is None else min(promised, answer.total)
            if is_last and received < promised:
                raise ended_short(answer, received, promised)
        if following and (is_last or keeps_progress):
            reached = replace(start, step=following, knows_rows=listing.knows_rows)
            if is_token:
                page.checkpoint = reached
            else:
                page.bookmark = reached
        yield from (*earlier, page)


def _answers(listing: Listing, token: Token, step: Step) -> Iterator[tuple[Answer, Step | None, bool]]:
    """Each answer, the request to go on with, and whether that has a new token and is not just the next page."""
    rounds = Rounds()
    first: Answer | None = None
    while True:
        newest, has_place = None, False
        for answer, next_page in listing.walk(step, first):
            newest = step_with_token(listing.endpoint, answer) or newest
            has_place = has_place or answer.find(token.place) is not None
            if next_page:
                yield answer, next_page, False
        if not has_place:
            raise answer.lacks("token.from", token.place)
        if not answer.has_more:
            yield answer, newest, True  # an empty token keeps the old one
            return
        if newest is None:
            raise answer.error("says that more rows follow, and gives no token")
        rounds.note(newest, answer)
        step, arriving = newest, listing.start(newest)
        yield answer, newest, True
        first = arriving()
