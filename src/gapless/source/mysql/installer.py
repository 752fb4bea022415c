"""When, and how gently, capture is installed in a MySQL source."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import pymysql

from gapless.config.spec import Spec
from gapless.db.mysql import DENIED, LOCKED, Connection, code, reason
from gapless.db.pool import Pool
from gapless.errors import GaplessError, TryAgainError
from gapless.source.mysql import capture, catalog, locks, progress
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.definer import LOCKED_ACCOUNT, DefinerError

_CALM = 0.3  # seconds for which the tables must stand still before we repair their triggers
_NEEDS_SUPER = 1419
_OUR_LOCK = "CONCAT('gapless ', SHA2(DATABASE(), 224))"  # such names are the whole server's, and must be short


class MayNotInstallError(GaplessError):
    def __init__(self, table: str, error: pymysql.Error) -> None:
        needs = "Grant it CREATE, DROP and TRIGGER"
        why = reason(error)
        if code(error) == _NEEDS_SUPER:
            needs = "Set log_bin_trust_function_creators = 1"
            why = "with the binary log on, only an administrator may"
        super().__init__(
            f"The triggers on table {table!r} are missing or out of date, and this user may not make them: {why}.",
            hint=f"{needs}, or have an administrator run the script from `gapless install --sql`. "
            'Or do without triggers, with poll = "5m".',
        )


class Installer:
    def __init__(self, db: Connection, others: Pool[Connection]) -> None:
        self._db = db
        self._others = others

    def claim(self, store_id: str, *, take_over: bool) -> None:
        """If there is no queue yet, installing it will claim it."""
        if catalog.all_names(self._db) >= {progress.READER, progress.RECEIPTS}:
            progress.claim(self._db, store_id, take_over=take_over)

    def install(self, spec: Spec, store_id: str | None, *, may_wait: bool) -> None:
        db = self._db
        if store_id:
            self.claim(store_id, take_over=False)
        with self._alone():
            wanted, failure = TableCapture.of(db, spec), None
            try:
                if wanted.is_sound(db) and (store_id or not _needs_taking_over(db, wanted)):
                    return
            except DefinerError as error:
                failure = error
            try:
                run = partial(locks.run_ddl, db, others=self._others, may_wait=may_wait)
                capture.install(db, wanted, run, keeping=not failure)
            except pymysql.Error as error:
                if code(error) in (*DENIED, _NEEDS_SUPER):
                    raise failure or MayNotInstallError(spec.table, error) from None
                if code(error) in LOCKED:
                    raise TryAgainError(
                        f"Cannot install the triggers of table {spec.table!r}, since another session holds a lock.",
                        hint="If its tables are never idle, run the script from `gapless install --sql`.",
                    ) from None
                raise
        if store_id:
            self.claim(store_id, take_over=False)

    def repair(self, spec: Spec, store_id: str) -> None:
        """A restore makes a table, locks it to fill it, and then makes our triggers. It fails if we have been first."""
        before = TableCapture.of(self._db, spec)
        with suppress(DefinerError):  # which fails the application's writes, and so cannot wait
            if not before.is_sound(self._db):
                time.sleep(_CALM)
                if locks.are_wanted(self._db, before.tables) or not before.is_current(self._db):
                    raise TryAgainError(
                        f"Table {spec.table!r} seems to be in the middle of a migration or a restore, "
                        "so Gapless leaves it alone."
                    )
        self.install(spec, store_id, may_wait=False)

    def uninstall(self, keep: Collection[str]) -> int:
        with self._alone():
            run = partial(locks.run_ddl, self._db, others=self._others, may_wait=True)
            return capture.uninstall(self._db, keep, run)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Among all workers and servers."""
        if self._db.query(f"SELECT GET_LOCK({_OUR_LOCK}, 5)") != [(1,)]:
            raise TryAgainError("Another Gapless process is installing triggers in the source.")
        try:
            yield
        finally:
            self._db.attempt(f"DO RELEASE_LOCK({_OUR_LOCK})")


def _needs_taking_over(db: Connection, sound: TableCapture) -> bool:
    """An operator's install frees the triggers from another person's account, so that it can be dropped."""
    return not {trigger.definer for trigger in sound.found} <= {db.account, LOCKED_ACCOUNT}
