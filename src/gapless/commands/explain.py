"""`gapless explain`: whether a caller sees a row, and why. It only reads.

The verdict is the server's own, from the store. The source says what each rule makes of the row.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gapless.access.rules import permissions
from gapless.access.rules.chains import Named
from gapless.access.rules.grants import Access, AccessReader, TooManyOwnersError, grant_of, spellings
from gapless.access.rules.memberships import fixed
from gapless.access.rules.owners import MAX_OWNERS
from gapless.access.rules.routes import ChainLink, ShortestRoutes
from gapless.config import Config
from gapless.config.members import caller_names, followed
from gapless.config.model import Rule
from gapless.config.spec import Spec
from gapless.errors import ConfigError, GaplessError, nearest
from gapless.reading.rows import rows_for
from gapless.sequencer.ledger_writer import has_recorded, ledger_spec
from gapless.site import Site
from gapless.source.interface import RejectedChangeError, persistently
from gapless.store.model import ApiKey
from gapless.store.row_keys import keys_meant, source_values

PATIENCE = 3.0  # seconds for a running server to take in the latest commits


@dataclass
class Step:
    """One link of a chain."""

    member: str  # such as user_id=5
    owner: str
    tables: list[str]  # whose [[members]] can make such a link


@dataclass
class RuleOutcome:
    rule: str
    lets_in: str | None = None  # an owner, or "everyone"; None if the rule does not hold
    why_not: str | None = None
    chain: list[Step] | None = None  # from the caller to that owner. It is None if there is none, or no caller.
    members: list[Step] = field(default_factory=list)  # with no caller: each one's first link towards that owner


@dataclass
class Explanation:
    sees: bool | None = None  # None if no caller was named
    reason: str | None = None  # if that does not depend on the rules
    rules: list[RuleOutcome] = field(default_factory=list)
    belongs_to: list[str] = field(default_factory=list)  # all that the caller is a member of, for this table
    warnings: list[str] = field(default_factory=list)


def explain(config: Config, table: str, row_id: str, owners: Sequence[str] = ()) -> Explanation:
    """For a key that has these owners, like user_id=5, and is granted the table. With none, it lists the readers."""
    config.select([table])
    key = _key_for(config, table, owners)
    with closing(Site(config, install=False)) as site:
        return _Explainer(site, table).explain(row_id, key if owners else None)


def _key_for(config: Config, name: str, owners: Sequence[str]) -> ApiKey:
    known = caller_names(config)
    values: dict[str, list[str]] = {}
    for owner, _, value in (text.partition("=") for text in owners):
        if not value:
            raise ConfigError(f"The owner {owner!r} has no value.", hint="Write it like user_id=5.")
        if owner not in known:
            raise ConfigError(f"No owner or member is called {owner!r}.", hint=nearest(owner, known))
        values.setdefault(owner, []).append(value)
    return ApiKey(id="", name="", owners=dict(values), tables=[name], scopes=[permissions.READ_ALL])


class _Explainer:
    def __init__(self, site: Site, name: str) -> None:
        self._site = site
        self._name = name
        self._table = table = site.config.tables[name]
        specs = followed(site.config)
        self._specs = {one: specs[one][0] for one in (name, *(members.name for members in table.members))}
        self._routes = ShortestRoutes(site.store, table)
        self._result = Explanation()

    def explain(self, row_id: str, key: ApiKey | None) -> Explanation:
        result = self._result
        self._wait_for_server()
        row_key, values = self._find(row_id)
        owners = self._apply_rules(values) if values else []
        if key:
            self._judge(key, row_key)
            self._trace(key, owners)
            by_rules = bool(values) and (not owners or any(outcome.chain is not None for outcome in result.rules))
            if by_rules != result.sees and not (result.reason or result.warnings):
                result.warnings.append("The store lacks the row's present state. Try `gapless rescan`.")
        else:
            members = self._routes.to_owners(filter(None, owners))
            for outcome, owner in zip(result.rules, owners, strict=True):
                outcome.members = [self._step(link) for link in members[owner].values()] if owner else []
            if values and not owners:
                whom = "" if self._table.shared else " by its name, and has no owner"
                result.reason = f"The table has no rules. Each caller that is granted it{whom} sees every row."
        return result

    def _wait_for_server(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while (behind := next(self._behind(), None)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if isinstance(behind, GaplessError):
            raise behind
        if behind:
            self._result.warnings.append(
                f"The store is behind the source in {behind!r}, so the answer may change. "
                "Start `gapless serve`; if that is running, see `gapless status`."
            )
        if polled := sorted({repr(spec.relation) for spec in self._specs.values() if spec.polled}):
            self._result.warnings.append(f"The answer is as of the last poll of {', '.join(polled)}.")

    def _behind(self) -> Iterator[str | GaplessError]:
        """The tables that lack some commits. It gives an error for one that can tell nothing."""
        site, table = self._site, self._table
        states = {name: site.state(name) for name in self._specs}
        ledger = site.state(table.ledger) if table.ledger else None
        unread = [name for name, state in states.items() if not state.layout or state.spec != self._specs[name]]
        if unread or (ledger and ledger.spec != ledger_spec(table)):
            message = f"The store does not have {(unread or [table.ledger])[0]!r} under these settings."
            yield GaplessError(message, hint="`gapless serve` reads it in as it starts.")
        for name, spec in self._specs.items():
            state = states[name]
            is_unrecorded = ledger and spec.is_memberships and not has_recorded(ledger, name, state)
            if state.fault or is_unrecorded or (not spec.polled and site.source.backlog(spec, state.bookmark)):
                yield spec.relation

    def _find(self, row_id: str) -> tuple[bytes | None, list[Any] | None]:
        """The row's key in the store, and in the source if it is live there."""
        state = self._site.state(self._name)
        assert state.layout
        if not state.layout.key:
            raise ConfigError(f"Table {self._name!r} has no key, so no id names a row of it.", hint="Give it a `pk`.")
        if not (keys := keys_meant(state.layout, row_id)):
            fields = ", ".join(column.field for column in state.layout.key)
            raise ConfigError(f"{row_id!r} is not an id of table {self._name!r}.", f"Give a JSON array of {fields}.")
        with self._site.store.read(self._name) as view:
            stored = next((key for key in keys if (version := view.find(key, None)) and not version.deleted), None)
        spec, self._result.reason = self._specs[self._name], "The source has no row with that id."
        for key in [stored] if stored else keys:
            with suppress(ValueError, RejectedChangeError):  # it is no value of that column
                values = source_values(state.layout, key)
                if self._readers(spec, values):
                    self._result.reason = None
                    return key, values
                for setting in ("deleted_when", "deleted_with"):
                    if getattr(spec, setting) and self._readers(spec := replace(spec, **{setting: None}), values):
                        self._result.reason = f"The row counts as deleted, by the table's {setting}."
                        return key, None
                spec = self._specs[self._name]
        return stored, None

    def _readers(self, spec: Spec, values: list[Any]) -> list[bytes | None]:
        return persistently(lambda: self._site.source.owners(spec, values))

    def _by_rule(self, spec: Spec, values: list[Any]) -> list[bytes | None]:
        found = self._readers(spec, values)  # the row may have gone just now
        return spec.readers.by_rule(found[0]) if found else [None] * len(self._table.rules)

    def _apply_rules(self, values: list[Any]) -> list[Named | None]:
        """Each rule's owner, if it lets one in."""
        spec = self._specs[self._name]
        unconditional = replace(spec, rules=[replace(rule, when=None) for rule in spec.rules])
        held, anyway = (self._by_rule(one, values) for one in (spec, unconditional))
        owners: list[Named | None] = []
        for rule, value, without_when in zip(self._table.rules, held, anyway, strict=True):
            self._result.rules.append(outcome := RuleOutcome(_described(rule)))
            owners.append(None if value is None or rule.everyone else (rule.owner_name, value))
            if value is None:
                is_null = without_when is None
                outcome.why_not = f"{rule.owner_column} is null" if is_null else "its condition is not true"
            else:
                outcome.lets_in = "everyone" if rule.everyone else _text((rule.owner_name, value))
        return owners

    def _judge(self, key: ApiKey, row_key: bytes | None) -> None:
        result, table = self._result, self._table
        result.sees = False
        if denial := permissions.denial(key, self._name, table, "sync"):
            reason, more = permissions.explain(denial, key, table)
            if denial == "grant":
                more = "Only raw keys read a table that has no category and no feed"
            result.reason = f"It gets 403. {more or reason[0].upper() + reason[1:]}."
            return
        try:
            access = AccessReader(self._site.store).read(grant_of(key, table))
        except TooManyOwnersError:
            result.reason = f"It gets 403, since it has more than {MAX_OWNERS:,} owners."
            return
        if access.awaited:
            result.warnings.append("The caller has a new link, which counts once its chain has been polled.")
        if access.memberships:  # a request would first bring the table up to the last joining
            access = Access(access.grant, fixed(tuple(access.owners)))
        with self._site.store.read(self._name) as view:
            result.sees = bool(row_key and (version := rows_for(view, access).find(row_key)) and not version.deleted)

    def _trace(self, key: ApiKey, owners: Sequence[Named | None]) -> None:
        caller = [(name, one) for name in key.owners for value in key.values_of(name) for one in spellings(value)]
        last = self._routes.of_caller(caller)
        distinct: dict[Named, str] = {}  # of a UUID's spellings, the first is the source's
        for name, value in filter(last.get, last):
            distinct.setdefault((name, min(spellings(_value(value)))), _text((name, value)))
        self._result.belongs_to = sorted(distinct.values())
        for outcome, owner in zip(self._result.rules, owners, strict=True):
            if owner in last:
                outcome.chain = [self._step(link) for link in _route(last, owner)]
            elif outcome.lets_in and not owner:
                outcome.chain = []

    def _step(self, link: ChainLink) -> Step:
        kind = link.member[0], link.owner[0], link.inherit
        tables = {one.table for one in self._table.members if (one.member_name, one.owner_name, one.inherit) == kind}
        return Step(_text(link.member), _text(link.owner), sorted(tables))


def _route(last: Mapping[Named, ChainLink | None], owner: Named) -> list[ChainLink]:
    route = []
    while link := last[owner]:
        route.append(link)
        owner = link.member
    return route[::-1]


def _described(rule: Rule) -> str:
    who = "everyone" if rule.everyone else f"{rule.owner_column}{f' as {rule.owner}' if rule.owner else ''}"
    return f"{who}, when {rule.when}" if rule.when else who


def _value(value: bytes) -> str:
    return value.decode(errors="backslashreplace")


def _text(named: Named) -> str:
    return f"{named[0]}={_value(named[1])}"
