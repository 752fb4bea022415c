"""Makes the report. It only reads, and asks the source itself, so it is as true with no server running."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from urllib.parse import urlsplit

from gapless.access.keys.api_keys import key_state
from gapless.access.rules.owners import find_lookalikes
from gapless.clock import SECOND, micros, to_datetime
from gapless.config.members import followed
from gapless.config.spec import Spec
from gapless.errors import ConfigError, GaplessError
from gapless.sequencer.cuts import CutHistory
from gapless.site import Site
from gapless.source.interface import Source
from gapless.source.plan import MissingTableError
from gapless.status.lag import Lags
from gapless.status.loads import add_loads, overdue_loads, refused_loads
from gapless.status.report import BadRowStatus, CheckpointStatus, KeyStatus, Report, Rescan, TableStatus, WebhookStatus
from gapless.status.terminal import span
from gapless.store.model import ApiKey, BadRow, State, Usage, Webhook
from gapless.webhooks.outbox import Delivery, Outbox

STALLED_AFTER = 300  # seconds. A running server records a round at least every minute.


def collect(site: Site) -> Report:
    store = site.store
    lags, tables, outage = Lags(store, site.config), [], None
    specs = followed(site.config)
    cuts = CutHistory(specs)
    with suppress(GaplessError):  # each table then reports the store's fault
        cuts.add(store.cuts.after(0))
    for name, (spec, poll) in specs.items():
        try:
            state = site.state(name)
            table = _as_stored(name, state, cuts)
            if outage:  # each attempt could take as long as a timeout
                table.state, table.fault = "fault", outage
            else:
                _check(site, table, state, state.spec or spec, poll)
                outage = _outage(site.source) if table.state == "fault" else None
                table.fault = outage or table.fault
            lags.survey(name, state, is_stale=table.state != "ok" or bool(table.awaits_rescan))
        except GaplessError as error:  # the store's
            table = TableStatus(name=name, state="fault", fault=str(error))
        tables.append(table)

    add_loads(store, tables)
    now, usage = store.now(), store.keys.usage([key.id for key in lags.keys])
    outbox = Outbox(store)
    keys = [_key(key, usage.get(key.id), lags.by_key[key.id], outbox, now) for key in lags.keys]
    problems = [outage] if outage else []
    try:
        store.check_writable()
    except GaplessError as error:
        problems.append(f"{error} Until then, each table is served as it last was.")
    problems += [_about(table) for table in tables if table.state in ("fault", "stalled") and table.fault != outage]
    problems += find_lookalikes(site.config, site.source) if not outage else []
    problems += overdue_loads(site.config, tables, now)
    return Report(
        ok=not problems,
        time=to_datetime(now),
        problems=problems,
        warnings=[*refused_loads(tables, now), *_table_warnings(tables, now), *_key_warnings(keys, now)],
        source_reachable=not outage,
        store_bytes=store.size(),
        tables=tables,
        keys=keys,
    )


def _as_stored(name: str, state: State, cuts: CutHistory) -> TableStatus:
    last_round = cuts.newest_with([name])  # which vouches for an idle table without writing to it
    last_pass = max(state.clock, last_round.time if last_round else 0)
    if last_round and last_round.poll:  # between polls, its clock moves with no look at the source
        last_pass = last_round.time
    return TableStatus(
        name=name,
        state="ok",
        rows=state.rows,
        changes=state.changes,
        bad_rows=list(map(_bad_row, state.bad_rows)),
        last_change=_moment(state.changed),
        last_pass=_moment(last_pass),
        last_rescan=Rescan(to_datetime(state.rescanned), state.rescan_reason) if state.rescanned else None,
        awaits_rescan=cuts.last.rescans.get(name) if state.rescanned < cuts.last.time and state.layout else None,
    )


def _check(site: Site, table: TableStatus, state: State, spec: Spec, poll: float | None) -> None:
    """Add what the source says of the table now."""
    now = site.store.now()
    try:
        site.source.describe(spec)
        if spec.known is not None and (relation := site.source.relation(spec.relation)):
            table.private_columns = list(filter(spec.is_later, relation.columns))
        table.backlog = site.source.backlog(spec, state.bookmark)
        table.capture, table.scanned_because, table.log_behind_bytes = site.source.method(spec, state.bookmark)
    except GaplessError as error:
        awaited = isinstance(error, MissingTableError) and not state.layout
        table.state, table.fault = "pending" if awaited else "fault", str(error)
        if isinstance(error, ConfigError | MissingTableError) and state.layout:  # these settings have worked
            table.fault = (
                f"{error} If the table was changed on purpose, correct {site.config.file} and restart the server."
            )
        return
    if poll:
        overdue = (now - state.rescanned - micros(poll)) / SECOND
    elif table.last_pass and site.config.poll:
        overdue = (to_datetime(now) - table.last_pass).total_seconds() - site.config.poll
    elif table.last_pass and (table.backlog or table.awaits_rescan):
        overdue = (to_datetime(now) - table.last_pass).total_seconds()
    else:
        overdue = 0
    if state.fault and not state.missing:
        table.state, table.fault = "fault", state.fault
    elif not state.layout:
        table.state, table.fault = "pending", "It has not been read in yet. `gapless serve` does that as it starts."
    elif overdue > STALLED_AFTER:
        table.state = "stalled"
        table.fault = (
            f"It is due for a pass, and none has ended for {span(overdue)}. "
            "Start `gapless serve`; if that is running, look in its log."
        )
    elif state.bad_rows:
        table.state, table.fault = "fault", about_bad_rows(state.bad_rows)


def about_bad_rows(rows: list[BadRow]) -> str:
    others = f" {len(rows) - 1} more cannot be published, which `gapless status --json` names." if rows[1:] else ""
    return f"{rows[0].problem}{others} Meanwhile, answers are stale for those who may see such a row."


def _bad_row(row: BadRow) -> BadRowStatus:
    owners = [owner.decode(errors="replace") for owner in row.owners]
    return BadRowStatus(row.key, owners, to_datetime(row.since), row.problem)


def _outage(source: Source) -> str | None:
    try:
        source.pulse()
    except GaplessError as error:
        return str(error)
    return None


def _key(key: ApiKey, usage: Usage | None, checkpoints: list[CheckpointStatus], outbox: Outbox, now: int) -> KeyStatus:
    times_left = (c.expires_in_seconds for c in checkpoints if c.expires_in_seconds is not None)
    return KeyStatus(
        name=key.name,
        state=key_state(key, now),
        owners=key.owners,
        last_request=_moment(usage.last_request) if usage else None,
        rate_used=usage.used if usage and now < usage.resets else 0,
        rate_limit=key.rate_limit,
        lag_seconds=max((checkpoint.lag_seconds for checkpoint in checkpoints), default=None),
        expires_in_seconds=min(times_left, default=None),
        checkpoints=checkpoints,
        webhook=_webhook(key.webhook, outbox.get(key)) if key.webhook else None,
    )


def _webhook(webhook: Webhook, delivery: Delivery) -> WebhookStatus:
    return WebhookStatus(
        host=urlsplit(webhook.url).hostname or "",
        state="paused" if webhook.paused else delivery.state,
        last_success=_moment(delivery.succeeded),
        failures=delivery.failures,
        failing_since=_moment(delivery.failing_since),
        error=webhook.paused or delivery.error,
    )


def _key_warnings(keys: list[KeyStatus], now: int) -> Iterator[str]:
    """The most urgent first."""
    for key in sorted((key for key in keys if key.state == "active"), key=lambda key: key.expires_in_seconds or 0):
        if running_out := [checkpoint for checkpoint in key.checkpoints if checkpoint.state != "ok"]:
            yield _about_expiry(key, running_out)
        if key.rate_limit is not None and key.rate_used > key.rate_limit:
            yield f"Key {key.name!r} is over its rate limit. `gapless key update --rate-limit` raises it."
        if (webhook := key.webhook) and webhook.state == "paused":
            yield (
                f"Key {key.name!r}: its webhook at {webhook.host} is paused. {webhook.error} "
                "Run `gapless key resume-webhooks`, or remove it with `gapless key webhook --remove`."
            )
        elif webhook and webhook.failing_since:
            failing_for = span((to_datetime(now) - webhook.failing_since).total_seconds())
            yield (
                f"Key {key.name!r}: its webhook at {webhook.host} has been failing for {failing_for}. {webhook.error} "
                "Have its receiver mended, or change it with `gapless key webhook`."
            )


def _about_expiry(key: KeyStatus, running_out: list[CheckpointStatus]) -> str:
    """One warning for all of them, so that a key with many tables does not hide the other keys."""
    first = min(running_out, key=lambda checkpoint: checkpoint.expires_in_seconds or 0)
    whose = f"Key {key.name!r}: its checkpoint in table {first.table!r}"
    others = f" Of its other checkpoints, {len(running_out) - 1:,} expired or will soon." if running_out[1:] else ""
    if first.state == "expired":
        return f"{whose} has expired. Its client will have to read the table again.{others}"
    left = span(first.expires_in_seconds or 0)
    return f"{whose} expires in {left}. Have its client sync, or raise the table's retention.{others}"


def _table_warnings(tables: list[TableStatus], now: int) -> Iterator[str]:
    yield from (_about(table) for table in tables if table.state == "pending")
    for table in tables:
        if table.awaits_rescan and table.state == "ok":
            yield f"Table {table.name!r} is stale until a rescan has ended, because {table.awaits_rescan}."
        if table.scanned_because and table.state == "ok":
            yield f"Table {table.name!r} is scanned, because {table.scanned_because}."
        if table.private_columns:
            yield (
                f"Table {table.name!r} has gained columns, which stay private: "
                f"{', '.join(map(repr, table.private_columns))}. To publish any, list all that you want in `columns`, "
                'or set columns = "all". To keep them private and end this warning, add them to `hidden`.'
            )
    # With nothing queued, no table is stalled. But only a pass would notice that its triggers are gone.
    passes = [table.last_pass for table in tables if table.state == "ok" and table.last_pass]
    if passes and (idle := (to_datetime(now) - max(passes)).total_seconds()) > STALLED_AFTER:
        yield f"No server seems to be running: the last pass was {span(idle)} ago. Start `gapless serve`."


def _about(table: TableStatus) -> str:
    fault = table.fault or ""
    return fault if f"table {table.name!r}".lower() in fault.lower() else f"Table {table.name!r}: {fault}"


def _moment(instant: int) -> datetime | None:
    return to_datetime(instant) if instant else None
