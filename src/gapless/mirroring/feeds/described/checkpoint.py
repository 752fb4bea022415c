"""What a described feed keeps between runs. It holds no secret."""

from msgspec import Struct

from gapless.mirroring.feeds.described.endpoint import Step


class Checkpoint(Struct, frozen=True, omit_defaults=True):
    identity: str | None  # a digest
    read_whole_at: float  # when the last whole read began, by our clock
    knows_rows: bool = False  # see Listing

    step: Step | None = None  # with `token`: the next request

    mark: int | None = None  # with `since`: the copy has each row that was last changed before this second
    until_includes: bool | None = None  # whether the server lists a row whose time is just that of `until`
    unread: tuple[int, int] | None = None  # in a bookmark: the next page before `mark`, and the stride of pages
