"""`gapless.mirror` and `gapless.verify`. Both block, and use no event loop, so they run anywhere."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from gapless.errors import ConfigError
from gapless.mirroring.feeds import Feed
from gapless.mirroring.feeds.described import resolve
from gapless.mirroring.job import Job
from gapless.mirroring.offers import OWN_FEEDS, Recipe
from gapless.mirroring.replacing import Replacing
from gapless.mirroring.results import MirrorResult, VerifyResult, raise_failures
from gapless.mirroring.verifying import verify_tables


def mirror(
    url: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    feeds: Mapping[str, Feed] | None = None,
    style: Literal["watermark", "position", "tables"] | None = None,
    tables: str | Sequence[str] = (),
    pk: str | Sequence[str] = (),
    list_url: str | None = None,
    filters: Mapping[str, str | int | bool | None] | None = None,
    together: bool | None = None,
    replace: bool = False,
    changelog: bool = False,
    tenant: str | None = None,
    history: bool = False,
    synced_at: bool = False,
) -> MirrorResult:
    """Bring the copy in `dest` up to date: a SQLite file, a `.duckdb` file or a `postgresql://` URL.

    The arguments are those of `gapless mirror`. `api_key` defaults to GAPLESS_API_KEY in the environment.
    For any other API, `url` is the path of a description, or `feeds` says how to read each table. Then `api_key` has
    no default.

    Every table is tried. If any failed or is stale, this then raises a GaplessError that names them, which is a
    TryAgainError if the same call may succeed later.
    """
    conditions = sorted((field, _as_text(value)) for field, value in (filters or {}).items())
    _check_feeds(feeds, style)
    url, feeds, headers = resolve(url, feeds, headers, style)
    recipe = Recipe(url, OWN_FEEDS if feeds else style, _as_tuple(pk), list_url, tuple(conditions))
    replacing = Replacing.ALLOWED if replace else Replacing.GUARDED
    with Job(
        url,
        dest,
        api_key,
        feeds=feeds,
        headers=headers,
        together=together,
        replacing=replacing,
        changelog=changelog,
        tenant=tenant,
        history=history,
        synced_at=synced_at,
    ) as job:
        results = job.run(job.plan(recipe, _as_tuple(tables)))
    raise_failures(results)
    return MirrorResult({result.name: result for result in results})


def verify(
    url: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    feeds: Mapping[str, Feed] | None = None,
    tenant: str | None = None,
    repair: bool = False,
    together: bool | None = None,
) -> VerifyResult:
    """Catch up, then compare each table that `dest` mirrors from `url` with a fresh read of all its rows.

    Differences are a result, not an error. With `repair` they are also put right. Failures raise as in `mirror`.
    """
    _check_feeds(feeds, None)
    url, feeds, headers = resolve(url, feeds, headers)
    with Job(
        url,
        dest,
        api_key,
        feeds=feeds,
        headers=headers,
        tenant=tenant,
        create=False,
        together=together,
        replacing=Replacing.NEVER,
    ) as job:
        checks = list(verify_tables(job, url, repair=repair))
    raise_failures(checks)
    return VerifyResult({check.name: check for check in checks})


def _check_feeds(feeds: object, style: str | None) -> None:
    if feeds is None:
        return
    if not (isinstance(feeds, Mapping) and feeds and all(isinstance(feed, Feed) for feed in feeds.values())):
        raise ConfigError(
            "`feeds` must give a Feed for each table.", hint='Write it like {"name": gapless.Feed(read)}.'
        )
    if style:
        raise ConfigError("`feeds` and `style` are two ways to say the same.", hint="Leave one out.")


def _as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _as_text(value: str | int | bool | None) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
