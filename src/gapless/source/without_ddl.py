"""A source whose capture someone else installs, for `serve --no-install`."""

from collections.abc import Collection
from typing import Any

from gapless.config.spec import Spec
from gapless.source.interface import CaptureBrokenError, Source


class SourceWithoutDdl:
    """Passes every call on, but for those that would change the schema."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, method: str) -> Any:
        return getattr(self._source, method)

    def install(self, spec: Spec, store_id: str | None) -> None:
        if not self._source.is_installed(spec):
            raise CaptureBrokenError(spec.table)
        if store_id:  # the script that installs the queue does not know who will read it
            self._source.claim([spec], store_id, take_over=False)

    repair = install

    def keep_only(self, specs: Collection[Spec], earlier: Collection[Spec], store_id: str | None) -> None:
        return
