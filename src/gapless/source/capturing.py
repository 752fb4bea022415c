"""Installs and removes whichever kind of capture each table has, so that nothing above the source need ask."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from gapless.config.spec import Spec


class Capture(Protocol):
    """One way of learning which rows may have changed, on one engine. It is given only the specs of its own kind.

    The methods are as in `interface.Capturing`. As they stand here, they are those of a kind that installs nothing.
    """

    def claim(self, store_id: str, *, take_over: bool) -> None:
        return

    def is_installed(self, spec: Spec) -> bool:
        return True

    def install(self, spec: Spec, store_id: str | None) -> None:
        return

    def repair(self, spec: Spec, store_id: str) -> None:
        self.install(spec, store_id)

    def uninstall(self, keep: Sequence[Spec]) -> int:
        return 0

    def backlog(self, spec: Spec, bookmark: str) -> int | None:
        return None


class NothingToInstall(Capture):
    """For polls, which only read."""


class Captures:
    """The part of a source that passes each call on to the right kind."""

    _captures: Mapping[str, Capture]  # by `Spec.capture`

    def claim(self, specs: Collection[Spec], store_id: str, *, take_over: bool) -> None:
        for kind in sorted({spec.capture for spec in specs}):
            self._captures[kind].claim(store_id, take_over=take_over)

    def is_installed(self, spec: Spec) -> bool:
        return self._captures[spec.capture].is_installed(spec)

    def install(self, spec: Spec, store_id: str | None) -> None:
        self._captures[spec.capture].install(spec, store_id)

    def repair(self, spec: Spec, store_id: str) -> None:
        self._captures[spec.capture].repair(spec, store_id)

    def keep_only(self, specs: Collection[Spec], earlier: Collection[Spec], store_id: str | None) -> None:
        for kind in sorted({spec.capture for spec in (*specs, *earlier)}):
            if store_id:  # it is not ours once another store has taken over
                self._captures[kind].claim(store_id, take_over=False)
            self._captures[kind].uninstall([spec for spec in specs if spec.capture == kind])

    def uninstall(self) -> int:
        return sum(capture.uninstall([]) for capture in self._captures.values())

    def backlog(self, spec: Spec, bookmark: str) -> int | None:
        return self._captures[spec.capture].backlog(spec, bookmark)
