"""Feeds that a TOML file describes.

    reading     the file, by way of `model` and `variables`, becomes one `feed` for each table
    feed        decides between a whole read and going on from the checkpoint, then runs one of:
    whole       a list that is read whole each time
    by_token    a server that gives tokens
    by_time     a list by time of change: `windows` reads it without skipping, and `counting` finds its deletions
    listing     turns pages
    endpoint    makes each request, with `oauth`
    answers     reads the `places` in a body, and `entries` makes rows of them
    probe       tries a description against its server

This file is imported by every mirror, and the others only if there is a description.
"""

import os
from collections.abc import Mapping

from gapless.errors import ConfigError
from gapless.mirroring.feeds import Feed


def is_description(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, os.PathLike) or ("://" not in source and source.lower().endswith(".toml"))


def resolve(
    source: str | os.PathLike[str], feeds: Mapping[str, Feed] | None, headers: Mapping[str, str] | None, style: object
) -> tuple[str, Mapping[str, Feed], Mapping[str, str] | None]:
    """The URL, the feeds and the headers. A description supplies all three, and a URL is passed through."""
    are_feeds = isinstance(feeds, Mapping) and feeds and all(isinstance(feed, Feed) for feed in feeds.values())
    if feeds is not None and not are_feeds:
        raise ConfigError("`feeds` must give a Feed for each table.", 'Write it like {"name": gapless.Feed(read)}.')
    if feeds and style:
        raise ConfigError("`feeds` and `style` are two ways to say the same.", hint="Leave one out.")
    if not is_description(source):
        return str(source), feeds or {}, headers
    if feeds or style:
        raise ConfigError("A description says how to read its tables.", hint="Leave out the style or the feeds.")
    from gapless.mirroring.feeds.described.reading import read_description

    described = read_description(source)
    return described.url, described.feeds, {**described.headers, **(headers or {})}
