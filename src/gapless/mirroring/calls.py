"""`gapless.mirror` and `gapless.verify`. Both block, and use no event loop, so they run anywhere."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from gapless.mirroring.feeds import Feed
from gapless.mirroring.job import Job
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
    with Job(**locals()) as job:  # every argument, by its name
        results = job.run(job.agenda())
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
    with Job(
        url, dest, api_key=api_key, headers=headers, feeds=feeds, tenant=tenant, together=together, verifying=True
    ) as job:
        checks = list(verify_tables(job, repair=repair))
    raise_failures(checks)
    return VerifyResult({check.name: check for check in checks})
