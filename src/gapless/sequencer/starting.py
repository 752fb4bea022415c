"""What a server does to the source outside its passes: it checks that it may start, and installs or removes capture."""

import logging
import time
from contextlib import suppress

from gapless.config.members import followed
from gapless.config.shared import Shared
from gapless.config.spec import Spec
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.sequencer import restarts
from gapless.sequencer.roll import Roll
from gapless.site import Site
from gapless.source.interface import persistently, require_writable
from gapless.store.model import State

log = logging.getLogger("gapless")

_REMOVAL_PAUSE = 10.0  # seconds between attempts, each of which can hold up the application for a moment


def check(site: Site, *, take_over: bool = False) -> None:
    """Refuse settings that do not fit the source, before any other server hears of them."""
    restarts.refuse_copy(site.store, take_over=take_over)
    shared = Shared.of(site.config)
    roll = Roll(site.store, shared)
    states = {spec.table: site.state(spec.table) for spec in shared.specs}
    try:
        site.source.pulse()
    except TryAgainError as error:
        if not any(state.layout for state in states.values()):
            raise
        if roll.outranks_all():
            raise TryAgainError(
                f"{error.message} So these new settings cannot be checked, and the running servers keep theirs.",
                hint="Start this server again when the source is back.",
            ) from None
        log.warning("%s Until then, each table is served as it last was.", error)
        return
    if not roll.is_outranked():  # or the source may have been migrated for the newer settings
        for spec in shared.specs:
            _check_table(site, states[spec.table].fitted(spec), states[spec.table])
    persistently(lambda: site.source.claim(shared.specs, site.store.id, take_over=take_over))


def _check_table(site: Site, spec: Spec, state: State) -> None:
    try:
        layout = site.source.describe(spec)
        for warning in site.source.index_warnings(spec) if spec.has_joins else ():
            log.warning("%s", warning)
    except ConfigError:
        if spec != state.spec:
            raise
        return  # these settings have worked, so it is the table that changed: that must not stop the others
    except GaplessError:  # not there yet, or locked
        return
    served = site.config.tables.get(spec.table)  # a table of memberships is not
    if served and (feed := served.watermark):
        require_writable(site.source, spec, layout, feed.writable)


def install_capture(site: Site) -> None:
    """Where that fails, the table's passes try again, and report it."""
    with suppress(GaplessError):
        site.source.pulse()  # so that a source which is down costs one timeout, and not one for each table
        for own, _ in followed(site.config).values():
            with suppress(GaplessError):
                spec = site.state(own.table).fitted(own)
                site.source.describe(spec)  # a table that cannot be read gets none
                site.source.install(spec, site.store.id)


class CaptureRemover:
    """Removes the capture of the tables that no server on the roll has."""

    def __init__(self, roll: Roll) -> None:
        self._roll = roll
        self._done_for: list[str] = []  # the roll's digests
        self._earlier: dict[str, Spec] = {}  # one of each kind of capture that this store is known to have used
        self._retry_at = 0.0

    @property
    def is_due(self) -> bool:
        return self._roll.digests() != self._done_for and time.monotonic() >= self._retry_at

    def note_stored(self, site: Site) -> None:
        """Call it before passes replace the stored settings."""
        with suppress(GaplessError):
            self._earlier |= {spec.capture: spec for name in followed(site.config) if (spec := site.state(name).spec)}

    def remove(self, site: Site) -> None:
        digests = self._roll.digests()
        try:
            keep = [spec for digest in digests for spec in self._roll.settings(digest).specs]
            self._earlier |= {spec.capture: spec for spec in keep}
            site.source.keep_only(keep, [*self._earlier.values()], site.store.id)
        except TryAgainError:
            self._retry_at = time.monotonic() + _REMOVAL_PAUSE
            return
        except GaplessError as error:
            log.warning("Could not remove the capture of tables that are no longer served: %s", error)
        self._done_for = digests
