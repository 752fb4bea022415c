"""`gapless mirror` and `gapless verify`."""

import json
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from gapless.cli.common import FILE_OR_URL, say
from gapless.errors import ConfigError, GaplessError
from gapless.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from gapless.mirroring.results import TableCheck, TableResult

_DEST = "A SQLite file, a .duckdb file or a postgresql:// URL."
_tenant_option = click.option("--tenant", metavar="NAME", help="Whose rows these are, in tables that many keys share.")
_together_option = click.option(
    "--together/--no-together",
    default=None,
    help="Change all the tables or, if one fails or is stale, none. That is the default with a Gapless server.",
)

_NOTES = {
    "pending": "not ready on the server yet",
    "gone": "no longer offered by the server; the copy stays as it was",
    "exact": "exact",
}
_COLUMN_NOTES = {
    "added": "added ({type})",
    "removed": "is no longer sent, and stays as nulls",
    "retyped": "changed from {old_type} to {type}",
}


@click.command(epilog="Example: GAPLESS_API_KEY=gl_… gapless mirror https://api.example.com copy.db")
@click.argument("url", help="A Gapless server's root URL, the URL for --style, or a .toml file that describes an API.")
@click.argument("dest", type=FILE_OR_URL, required=False, help=f"{_DEST} Only --probe does without it.")
@click.option(
    "--style",
    metavar="STYLE",
    help="For any server: tables (URL is its root), watermark (the list) or position (…/changes).",
)
@click.option(
    "--table",
    "tables",
    metavar="TABLE",
    multiple=True,
    help="Copy only this table. With a row style, the name to give it.",
)
@click.option("--pk", metavar="COL", multiple=True, help="With a row style, a key field. Default: id.")
@click.option("--list-url", metavar="URL", help="With --style position, the list of all rows.")
@click.option("--filter", "filters", metavar="COL=VALUE", multiple=True, help="Keep only the rows that match.")
@click.option("--follow", is_flag=True, help="Keep the copy up to date until interrupted.")
@_together_option
@click.option("--replace", is_flag=True, help="Let another server's or owner's rows, or far fewer, replace the copy.")
@click.option("--changelog", is_flag=True, help="From now on, also list each changed row in _gapless_changes.")
@_tenant_option
@click.option("--history", is_flag=True, help="From now on, also keep each state of a row in TABLE_history.")
@click.option(
    "--synced-at", is_flag=True, help="From now on, give each row the time of its last change, in _synced_at."
)
@click.option(
    "--probe", is_flag=True, help="Copy nothing. Try a description's filters, paging and count on the server."
)
@click.option("--json", "as_json", is_flag=True, help="Print each run's summary as a line of JSON.")
def mirror(
    url: str, dest: str | None, filters: Sequence[str], follow: bool, probe: bool, as_json: bool, **options: Any
) -> None:
    """Bring a copy of a server's tables up to date.

    The secret comes from GAPLESS_API_KEY. --table, --pk and --filter can be repeated.
    """
    from gapless.mirroring.job import Job
    from gapless.mirroring.results import raise_failures

    if probe:
        _probe(url, options["tables"], as_json)
        return
    if dest is None:
        raise click.UsageError("Missing argument 'DEST'.")
    wanted = _parse_filters(filters)
    with _Bar() as bar, Job(url, dest, filters=wanted, patient=follow, progress=bar.show, **options) as job:
        if not follow:
            results = job.run(job.agenda())
            bar.clear()
            _print_run(results, as_json)
            raise_failures(results)
            return
        from gapless.mirroring import following

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        for number, outcome in enumerate(following.follow(job)):
            bar.clear()
            if isinstance(outcome, GaplessError):
                say(f"Warning: {outcome}")
                continue
            if news := [table for table in outcome if number == 0 or table.has_news]:
                _print_run(news, as_json)
            for table in outcome:
                if table.error:
                    say(f"Warning: Table {table.name!r}: {table.error}")
                elif table.status == "gone" and number:
                    say(f"Warning: Table {table.name!r} is {_NOTES['gone']}.")


@click.command(epilog="Example: GAPLESS_API_KEY=gl_… gapless verify https://api.example.com copy.db --repair")
@click.argument("url", help="The URL or the description that was given to `gapless mirror`.")
@click.argument("dest", type=FILE_OR_URL, help=_DEST)
@click.option("--repair", is_flag=True, help="Put right whatever differs.")
@_together_option
@_tenant_option
def verify(url: str, dest: str, repair: bool, **options: Any) -> None:
    """Check a copy against a fresh read of every row.

    Catches up first, then prints the keys that still differ, and exits with 1 if any are left.
    """
    from gapless.mirroring.job import Job
    from gapless.mirroring.results import raise_failures
    from gapless.mirroring.verifying import verify_tables

    checks = []
    with _Bar() as bar, Job(url, dest, verifying=True, progress=bar.show, **options) as job:
        for check in verify_tables(job, repair=repair):
            bar.clear()
            _print_check(check)
            checks.append(check)
    raise_failures(checks)
    if any(check.status == "differs" for check in checks):
        say("Run again with --repair to put the copy right.")
        sys.exit(1)


def _probe(description: str, tables: Sequence[str], as_json: bool) -> None:
    from gapless.mirroring.feeds.described import is_description
    from gapless.mirroring.feeds.described.probe import probe
    from gapless.mirroring.feeds.described.reading import read_description

    if not is_description(description):
        raise ConfigError("--probe tries a description.", hint="Give its .toml file in place of the URL.")
    has_fault = False
    for table, finding in probe(read_description(description), tables):
        print(json.dumps({"table": table, **finding._asdict()}) if as_json else printable(f"{table}: {finding}"))
        has_fault |= finding.is_fault
    if has_fault:
        sys.exit(1)


def _parse_filters(filters: Sequence[str]) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for text in filters:
        field, equals, value = text.partition("=")
        if not (field and equals):
            raise ConfigError(f"The filter {text!r} is not COL=VALUE.", hint="Write it like --filter status=open.")
        if parsed.setdefault(field, value) != value:
            raise ConfigError(f"No row can match two filters on {field!r}.", hint="Give each column one value.")
    return parsed


def _print_run(results: "list[TableResult]", as_json: bool) -> None:
    if as_json:
        totals = {count: sum(getattr(table, count) for table in results) for count in ("added", "changed", "removed")}
        tables = [vars(t) | {"error": t.error and str(t.error), "columns": list(map(vars, t.columns))} for t in results]
        print(json.dumps({**totals, "tables": tables}), flush=True)
        return
    for table in results:
        counts = f"{table.added:,} added, {table.changed:,} changed, {table.removed:,} removed"
        summary = _NOTES.get(table.status, counts if table.status == "current" else f"{counts} ({table.status})")
        print(printable(f"{table.name}: {summary}"), flush=True)
        for column in table.columns:
            note = _COLUMN_NOTES[column.change].format_map(vars(column))
            print(printable(f"{table.name}: column {column.name} {note}"), flush=True)


def _print_check(check: "TableCheck") -> None:
    for difference in check.differences:
        key = " ".join(f"{field}={_as_json(value)}" for field, value in difference.key.items())
        print(printable(f"{check.name}: {difference.problem} {key}"))
    rows = "1 row" if check.count == 1 else f"{check.count:,} rows"
    notes = {"differs": f"{rows} wrong", "repaired": f"{rows} repaired", **_NOTES}
    notes |= {"failed": "not checked", "stale": "not checked (stale)"}
    listed = f" (the first {len(check.differences):,} are listed)" if check.count > len(check.differences) else ""
    print(printable(f"{check.name}: {notes[check.status]}{listed}"), flush=True)


def _as_json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda other: other.hex() if isinstance(other, bytes) else str(other)
    )


class _Bar:
    """A progress bar on a terminal. It appears, and Rich is imported, only once a run proves to be long."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def show(self, table: str, received: int, total: int | None) -> None:
        if received < 1000 or not sys.stderr.isatty():
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

            name, rows = TextColumn("{task.description}", markup=False), TextColumn("{task.completed:,} rows")
            self._bar = Progress(
                name, BarColumn(), rows, TimeElapsedColumn(), console=Console(stderr=True), transient=True
            )
            self._bar.add_task("", total=None)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=printable(table), completed=received, total=total)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
