"""Going through the pages of a list, from the first to the last."""

from collections import Counter
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, urlsplit

from gapless.errors import GaplessError, TryAgainError
from gapless.mirroring.feeds.described.answers import Answer
from gapless.mirroring.feeds.described.endpoint import Endpoint, Step
from gapless.mirroring.feeds.described.places import opened
from gapless.mirroring.http import Http


class Listing:
    """One run's requests for one table."""

    def __init__(self, endpoint: Endpoint, http: Http, *, knows_rows: bool) -> None:
        self.endpoint, self.table, self.http = endpoint, endpoint.table, http
        self.knows_rows = knows_rows  # some answer has had the place of `rows`, so that is no mistake
        pages, own = self.table.pages, dict(parse_qsl(urlsplit(self.table.url).query)) | self.table.json
        # Pages count from 1 and offsets from 0, unless the description's own request starts elsewhere.
        given = str(own.get(pages.counter or ""))
        self._origin = int(given) if given.isdecimal() else 1 if pages.number else 0

    def at(self, step: Step, skipped: int) -> Step:
        """The page after so many pages, or so many rows if it goes by offset."""
        counter = self.table.pages.counter
        return step.plus(counter, self._origin + skipped) if counter else step

    def ask(self, step: Step, skipped: int = 0) -> Answer:
        return self._checked(self.endpoint.ask(self.http, self.at(step, skipped)), is_first=not skipped)

    def start(self, step: Step) -> Callable[[], Answer]:
        """Ask for a first page in the background."""
        arriving = self.endpoint.start(self.http, self.at(step, 0))
        return lambda: self._checked(arriving(), is_first=True)

    def walk(self, step: Step, first: Answer | None = None) -> Iterator[tuple[Answer, Step | None]]:
        """Each answer, and the request for the next page. That is under way while the caller writes this one."""
        counter = self.table.pages.counter
        if first is None and counter in step.params:  # a bookmark's
            first = self._checked(self.endpoint.ask(self.http, step), is_first=False)
        elif first is None:
            first = self.ask(step)
        answer, step = first, step if counter in step.params else self.at(step, 0)
        received, rounds = 0, Rounds()
        while True:
            received += len(answer.entries)
            following = self.next_page(step, answer, received)
            if following is None:
                yield answer, None
                return
            rounds.note(following, answer)
            arriving = self.endpoint.start(self.http, following)
            yield answer, following
            last, answer = answer, self._checked(arriving(), is_first=False)
            if counter:
                self.refuse_repeat(last, answer, step, following)
            step = following

    def next_page(self, step: Step, answer: Answer, received: int) -> Step | None:
        pages = self.table.pages
        if answer.has_more is False:
            return None
        if pages.counter:
            if not answer.has_more and (not answer.entries or (answer.total is not None and received >= answer.total)):
                return None
            position = int(step.params.get(pages.counter, self._origin))
            return step.plus(pages.counter, position + (1 if pages.number else len(answer.entries)))
        if following := self._given_page(step, answer):
            return following
        if answer.has_more and not self.table.token:
            lacking = (
                answer.lacks("pages.from", pages.place).hint if pages.place else "Say how to turn them in `pages`."
            )
            raise answer.error("says that more rows follow, and names no next page", lacking)
        return None

    def _given_page(self, step: Step, answer: Answer) -> Step | None:
        pages = self.table.pages
        if pages.place is None:
            link = answer.response.links.get("next", {}).get("url")
            return self.endpoint.follow(answer, "pages", link) if link else None
        raw = answer.find(pages.place)
        if raw is None or (cursor := opened(raw)) is None or cursor is False or cursor == "":
            return None
        return step.plus(pages.param, raw) if pages.param else self.endpoint.follow(answer, "pages.from", cursor)

    def refuse_repeat(self, one: Answer, other: Answer, *steps: Step) -> None:
        """Two pages can be alike if the list moved by just a page between them, but not again and again."""
        if not one.entries or (keys := self.keys(one)) != self.keys(other):
            return
        if all(self.keys(self.endpoint.ask(self.http, step)) == keys for step in steps * 2):
            raise one.error(
                f"is the same for two values of {self.table.pages.counter!r}", "Check that name in `pages`."
            )

    def keys(self, answer: Answer) -> list[tuple[str, ...]]:
        entries = self.endpoint.entries
        return [entries.key(entry) for entry in entries.live(answer)] or [(str(answer.fingerprint),)]

    def _checked(self, answer: Answer, *, is_first: bool) -> Answer:
        """Refuse an answer whose rows or next page may only seem to be missing, through a mistake or a fault."""
        token, pages = self.table.token, self.table.pages
        if is_first and pages.place:
            answer.optional("pages.from", pages.place)
        if answer.has_list:
            self.knows_rows = True
            return answer
        has_token = token is not None and answer.find(token.place) is not None
        goes_on = has_token or self._given_page(Step(), answer) is not None
        is_empty = answer.has_null_list and (not is_first or self.table.since or answer.total == 0)
        if not (goes_on or is_empty) or (not self.knows_rows and answer.has_other_list):
            raise answer.lacks_rows()
        return answer


class Rounds:
    """Notices a list that goes round. A cursor alone does not show that, since some servers use one for all pages."""

    _MOST_USES = 10_000

    def __init__(self) -> None:
        self._uses = Counter[int]()
        self._seen: set[int] = set()

    def note(self, following: Step, answer: Answer) -> None:
        step = hash(repr(following))
        self._uses[step] += 1
        if self._uses[step] == 1:
            return
        if (both := hash((step, answer.fingerprint))) in self._seen or self._uses[step] > self._MOST_USES:
            hint = "Check the `param` of `token` or `pages`, which the server may be ignoring."
            raise answer.error("leads back to itself, so its pages would never end", hint)
        self._seen.add(both)


def ended_short(answer: Answer, received: int, promised: int) -> GaplessError:
    problem = answer.error(f"ends the list after {received:,} of the {promised:,} rows in its `total`").message
    return TryAgainError(problem, "Check `pages`. If the count is only an estimate, leave `total` out.")
