"""Installs and removes whichever kind of capture each table has, so that nothing above the source need ask."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from gapless.config.spec import Spec
from gapless.source.interface import Method, Review


class Capture(Protocol):
    """One way of learning which rows may have changed, on one engine. It is given only the specs of its own kind.

    The methods are as in `interface.Capturing`. As they stand here, they are those of a kind that installs nothing.
    """

    def require_usable(self) -> None:
        """Raise ConfigError if the database, or this role, lacks something that it needs."""
        return

    def claim(self, store_id: str, *, take_over: bool) -> None:
        return

    def is_installed(self, spec: Spec) -> bool:
        return True

    def review(self, specs: Collection[Spec]) -> Review:
        if not (lacking := [repr(spec.table) for spec in specs if not self.is_installed(spec)]):
            return Review([], [])
        warning = (
            f"The triggers on {', '.join(lacking)} are missing or out of date. "
            "`gapless install` makes them, and so does `gapless serve` unless it has --no-install."
        )
        return Review([], [warning])

    def install(self, spec: Spec, store_id: str | None) -> None:
        return

    def repair(self, spec: Spec, store_id: str) -> None:
        self.install(spec, store_id)

    def uninstall(self, keep: Sequence[Spec]) -> int:
        return 0

    def backlog(self, spec: Spec, bookmark: str) -> int | None:
        return None

    def method(self, spec: Spec, bookmark: str) -> Method:
        return Method("scan" if spec.polled else "triggers")

    def listen(self, wake: Callable[[], None]) -> bool:
        return False


class NothingToInstall(Capture):
    """For polls, which only read."""


class Captures:
    """The part of a source that passes each call on to the right kind."""

    _captures: Mapping[str, Capture]  # by `Spec.capture`

    def claim(self, specs: Collection[Spec], store_id: str, *, take_over: bool) -> None:
        for kind in sorted({spec.capture for spec in specs}):
            self._captures[kind].require_usable()
            self._captures[kind].claim(store_id, take_over=take_over)

    def is_installed(self, spec: Spec) -> bool:
        return self._captures[spec.capture].is_installed(spec)

    def review(self, specs: Collection[Spec]) -> Review:
        review = Review([], [])
        for kind in sorted({spec.capture for spec in specs}):
            misfits, warnings = self._captures[kind].review([spec for spec in specs if spec.capture == kind])
            review.misfits.extend(misfits)
            review.warnings.extend(warnings)
        return review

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

    def method(self, spec: Spec, bookmark: str) -> Method:
        return self._captures[spec.capture].method(spec, bookmark)

    def listen(self, specs: Collection[Spec], wake: Callable[[], None]) -> bool:
        return {self._captures[kind].listen(wake) for kind in {spec.capture for spec in specs}} == {True}
