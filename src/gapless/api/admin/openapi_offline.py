"""The description that `gapless openapi` prints. It needs the source's schema, and no server."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import get_args

from msgspec.structs import replace

from gapless.access.keys import api_keys
from gapless.access.rules import permissions
from gapless.api.admin.discovery import Offer, ways_for
from gapless.api.admin.openapi import document, not_null_in
from gapless.api.admin.openapi_schemas import Json
from gapless.api.styles.served import Served
from gapless.config import Config
from gapless.config.checks import check_scopes
from gapless.config.spec import Spec
from gapless.errors import ConfigError, GaplessError
from gapless.source import open_source
from gapless.store import open_store, store_exists
from gapless.store.model import ApiKey

log = logging.getLogger("gapless")


def for_customers(config: Config, scopes: Sequence[str], categories: Sequence[str]) -> Json:
    """With no grants given, it is for a key that is granted all that can be read."""
    if not (scopes or categories):
        scopes, categories = [permissions.READ_ALL], [t.category for t in config.tables.values() if t.category]
    key = ApiKey(id="", name="", scopes=[*scopes], categories=[*categories])
    check_scopes(key.scopes)
    for mistake in api_keys.unknown_grants(key, config):
        raise ConfigError(mistake)

    tables = [Served(config, name) for name in config.tables]
    granted = [served for served in tables if _is_granted(key, served)]
    key = replace(key, owners={owner: "" for served in granted for owner in served.table.owner_names})
    offered, fixed = [], _with_fixed_columns(config, [served.spec for served in granted if served.spec.fixes_columns])
    with closing(open_source(config.source)) as source:
        for served in granted:
            if ways := ways_for(key, served):
                offered.append(Offer(served, ways, source.describe(fixed.get(served.name, served.spec))))
            else:
                log.warning("Table %r is left out: it is not `shared` with keys that have an owner.", served.name)
        not_null = {offer.served.name: not_null_in(source, offer.served.spec.relation) for offer in offered}
    return document(config, key, offered, not_null)


def _with_fixed_columns(config: Config, specs: Sequence[Spec]) -> dict[str, Spec]:
    """Only the store knows which columns came later. With no store yet, a server would publish them all."""
    fixed = {}
    try:
        if specs and store_exists(config.store):
            with closing(open_store(config.store)) as store:
                for spec in specs:
                    with store.read(spec.table) as view:
                        fixed[spec.table] = view.state.fitted(spec)
    except GaplessError as error:
        log.warning("%s Without the store, this may name columns that were added later, and are private.", error)
    return fixed


def _is_granted(key: ApiKey, served: Served) -> bool:
    """Whatever its owners."""
    return any(permissions.denial(key, served.name, served.table, way) != "grant" for way in get_args(permissions.Way))
