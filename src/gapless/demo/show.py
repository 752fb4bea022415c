"""The demo as the user sees it: progress on stderr, results on stdout."""

import shlex
import threading
import time
from collections import Counter
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gapless.clock import system_clock, to_datetime
from gapless.demo.poller import OVERLAP
from gapless.demo.score import Score, Wrong
from gapless.demo.shop import SLOWEST
from gapless.demo.stage import STEADY, STOPPED, Stage, set_up

_SECONDS = 15  # of writing
_GENTLE = 0.3  # seconds between a writer's writes, once the comparison is over

_OPENING = f"""\
Writers are changing a sample shop: some commit slowly, some delete, and one rewrites a single row all the time.
Each order is committed together with its lines.
Two copies follow it, each once a second:
  Gapless     over HTTP, all the tables in one request, and each order with its lines inside it
  updated_at  a poller with keyset paging, soft deletes and an overlap of {OVERLAP:g} s for late commits
"""


def run(*, keep: bool) -> bool:
    """Returns whether our copy was exact, and never had a line without its order."""
    messages = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    results = Console(highlight=False, markup=False, soft_wrap=True)
    messages.print(_OPENING)
    with set_up() as stage:
        for customer in (STEADY, STOPPED) if keep else ():
            stage.mirror_as(customer)
        stage.mirror()
        stage.poll()
        with stage.busy() as failed:
            _show_progress(messages, stage, failed)
        # The last writer has committed, and each copy gets one more turn.
        stage.mirror()
        stage.poll()
        scores = list(stage.scores())
        _show_scores(results, stage.writers.counts(), scores)
        results.print(
            f"Lines with no order, after any turn: {len(stage.poller_orphans):,} in the poller's copy, "
            f"{len(stage.mirror_orphans):,} in Gapless's."
        )
        if keep:
            with suppress(KeyboardInterrupt), stage.busy(_GENTLE, with_customer=True) as failed:
                results.print(_things_to_try(stage))
                failed.wait()
    return not (stage.mirror_orphans or any(sum(score.gapless) for score in scores))


def _show_progress(console: Console, stage: Stage, failed: threading.Event) -> None:
    """A bar on a terminal, and otherwise a line every three seconds."""
    began, next_line = time.monotonic(), 3
    bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=console, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("", total=_SECONDS)
        while not (bar.finished or failed.wait(0.1)):
            elapsed = time.monotonic() - began
            line = f"{elapsed:2.0f} s: {stage.writers.counts().total():,} commits, {stage.mirrored:,} rows mirrored"
            bar.update(task, completed=elapsed, description=line)
            if bar.disable and elapsed >= next_line:
                next_line += 3
                console.print(line)
    console.print("Waiting for the slow commits, then comparing each copy with the source.\n")


def _show_scores(console: Console, commits: Counter[str], scores: list[Score]) -> None:
    console.print(
        f"{commits.total():,} commits: {commits['slow']:,} slow (up to {SLOWEST:g} s), {commits['hot']:,} to the hot "
        f"row, {commits['soft delete']:,} soft deletes and {commits['hard delete']:,} hard ones.\n"
    )
    row = "{:10}{:>6}{:>19}{:>22}".format
    console.print(row("TABLE", "ROWS", "WRONG IN GAPLESS", "WRONG IN THE POLLER"), style="bold")
    for table, rows, ours, theirs in scores:
        console.print(row(table, f"{rows:,}", f"{sum(ours):,}", f"{sum(theirs):,}"))
    console.print()
    _show_verdict(console, "updated_at poller", [score.poller for score in scores])
    _show_verdict(console, "Gapless", [score.gapless for score in scores])


def _show_verdict(console: Console, name: str, tables: list[Wrong]) -> None:
    wrong = Wrong(*map(sum, zip(*tables, strict=True)))
    if total := sum(wrong):
        kinds = f"{wrong.missing:,} missing, {wrong.stale:,} stale, {wrong.undeleted:,} deleted but still there"
        console.print(f"{name}: {total:,} {'row' if total == 1 else 'rows'} wrong ({kinds}).", style="bold red")
    else:
        console.print(f"{name}: 0 rows wrong. The copy is exact.", style="bold green")


def _things_to_try(stage: Stage) -> str:
    curl = f"curl -H 'X-API-Key: {stage.secrets['acme']}' '{stage.url}"
    since = f"{to_datetime(system_clock()):%Y-%m-%dT00:00:00Z}"
    return f"""
The server stays up, and the writers go on gently. Ask what changed, as the customer acme:

  {curl}/orders?updated_after=0&limit=2'
  {curl}/v1/me/messages/changes?since={since}&limit=2'
  {curl}/v1/changes?since={since}'

Watch it at {stage.url}/_gapless/console with the key {stage.secrets["console"]}
or with: gapless status --config {shlex.quote(str(stage.folder / "gapless.toml"))}
The customer {STOPPED} has stopped syncing, so you will see it fall behind.

Press Ctrl-C to stop it and remove its files."""
