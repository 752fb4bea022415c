"""Gapless's calls to its source and its store. Each is a *step*, at which it can be slow, fail or be killed.

Nothing here lists their methods, so one that is added to an interface is a step too.
"""

from contextlib import AbstractContextManager
from functools import cache, partial
from types import GeneratorType, MethodType
from typing import NamedTuple

from simulator.kernel import kernel

_ENGINES = ("gapless.source.sqlite", "gapless.store.sqlite")
_INSTANT = ("now", "bookmark", "listen")  # which neither block nor fail


class Step(NamedTuple):
    side: str  # "source" or "store"
    method: str  # a block's end is "commit", and each item of an iterator is "next"
    table: str | None  # as Gapless names it


def _rows_in(result):
    """Rows and keys come as a list, by itself or first in a tuple."""
    rows = result[0] if isinstance(result, tuple) and result else result
    return len(rows) if isinstance(rows, list) else 0


class Seams:
    def __init__(self):
        self.tampering = {}  # by side and method: what to call in its place, with the real one first. See `faults`.
        self.reset(None, 0)

    def reset(self, rng, hiccups):
        self._rng = rng
        self._hiccups = hiccups  # the share of steps that take much longer than usual
        self.hooks = []  # each is called before every step, and may wait or raise
        self.seconds_per_row = lambda table: 0  # that the source gives
        self.kinds_seen = {}  # of steps, as side and method

    def before(self, step):
        if kernel.task.process.is_dead:
            kernel.pause()
        self.kinds_seen[step[:2]] = True
        for hook in tuple(self.hooks):
            hook(step)

    def after(self):
        """The step's time passes once it has had its effect, so others can act on that before its caller does."""
        luck = self._rng.random()
        kernel.pause(self._rng.uniform(0.005, 0.08) if luck < self._hiccups else luck * 0.0004)

    def take(self, step, work, *args, **kwargs):
        self.before(step)
        try:
            result = work(*args, **kwargs)
            if step.side == "source" and (seconds := self.seconds_per_row(step.table)):
                kernel.pause(seconds * _rows_in(result))
            return result
        finally:
            self.after()


seams = Seams()


@cache
def _wrapper_for(kind):
    if kind is GeneratorType:
        return _iterate
    if kind.__module__.startswith(_ENGINES) and not issubclass(kind, tuple):
        return Proxy
    return _Block if issubclass(kind, AbstractContextManager) else None


def _wrap(value, side, table):
    wrapper = _wrapper_for(type(value))
    return wrapper(value, side, table) if wrapper else value


def _table_in(method, args):
    """A method that is about one table takes its spec first or, in the store, its name."""
    if args and method in ("read", "write") and isinstance(args[0], str):
        return args[0]
    name = getattr(args[0], "table", None) if args else None
    return name if isinstance(name, str) else None


class Proxy:
    """Stands for a source or a store, or for a part that it has handed out."""

    def __init__(self, real, side, table=None):
        vars(self).update(_real=real, _side=side, _table=table)

    def __getattr__(self, name):
        value, side = getattr(self._real, name), self._side
        if type(value) is not MethodType:
            return _wrap(value, side, self._table)
        if tampered := seams.tampering.get((side, name)):
            value = partial(tampered, value)

        def method(*args, **kwargs):
            table = self._table or _table_in(name, args)
            return _wrap(seams.take(Step(side, name, table), value, *args, **kwargs), side, table)

        vars(self)[name] = value if name in _INSTANT else method
        return vars(self)[name]

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


def _iterate(items, side, table):
    try:
        while (item := seams.take(Step(side, "next", table), next, items, None)) is not None:
            yield item
    finally:
        items.close()


class _Block:
    def __init__(self, real, side, table):
        self._real, self._side, self._table = real, side, table

    def __enter__(self):
        entered = seams.take(Step(self._side, "begin", self._table), self._real.__enter__)
        return _wrap(entered, self._side, self._table)

    def __exit__(self, kind, error, traceback):
        try:
            if not kind:
                seams.before(Step(self._side, "commit", self._table))
        except Exception as failure:
            self._real.__exit__(type(failure), failure, failure.__traceback__)
            raise
        else:
            return self._real.__exit__(kind, error, traceback)
        finally:
            seams.after()


def install():
    """Call it before the rest of Gapless is imported, which takes these two functions by name."""
    from gapless import source, store

    open_source, open_store = source.open_source, store.open_store
    # As a guest, Gapless would keep SQLite in a process of its own.
    source.open_source = lambda *args, guest=False, **kwargs: Proxy(open_source(*args, **kwargs), "source")
    store.open_store = lambda *args, **kwargs: Proxy(open_store(*args, **kwargs), "store")
