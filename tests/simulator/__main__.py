"""Runs seeds, each in a process that is forked from a warm one: `python -m simulator --help`."""

import argparse
import faulthandler
import gc
import importlib
import itertools
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path
from time import monotonic, time  # the real ones, taken before the stand-ins come
from typing import NamedTuple

from simulator import seams, sqlite, standins

_HUNG = 120  # real seconds for one seed


class Outcome(NamedTuple):
    failure: str | None
    journal: list
    digest: str
    tally: Counter


def _options():
    parser = argparse.ArgumentParser(prog="python -m simulator")
    parser.add_argument("--seed", type=int, default=int(time()) * 1000, help="the first seed (default: a new one)")
    parser.add_argument("--seeds", type=int, help="how many to run (default: 1, or as many as --minutes allows)")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run just these seeds")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--events", type=int, default=40, help="how many of a failure's last events to print")
    parser.add_argument("--journal", action="store_true", help="print every event of every seed, in full")
    parser.add_argument("--keep-going", action="store_true", help="print one line for each failure, and go on")
    parser.add_argument("--ignore", default="", metavar="NAME,...", help="guarantees or checkers to look past")
    parser.add_argument("--upsets", default="", metavar="NAME,...", help="pick only from these, of upsets.py")
    parser.add_argument(
        "--rules",
        action=argparse.BooleanOptionalAction,
        help="give every seed chains and rules, or none (default: half of them)",
    )
    parser.add_argument("--fault", help="put in one of the deliberate faults of faults.py")
    return parser.parse_args()


def _play(seed, folder, options):
    from simulator.run import Run

    folder.mkdir()
    with chdir(folder):
        run = Run(seed, options.ignore.split(","), options.upsets.split(","), options.rules)
        failure = run.play()
    return Outcome(failure, run.journal if failure or options.journal else [], run.digest(), run.tally)


def _warm_up(folder, options):
    """Put the stand-ins in place. One run then does the imports and fills the caches for all the others."""
    standins.install()
    sqlite.install()
    seams.install()
    importlib.import_module("simulator.deploys").install()  # it imports Gapless, so it comes last
    gc.disable()  # so that nothing is finalized at a moment that the seed does not decide
    _play(0, folder / "warm", options)
    if options.fault:
        from simulator import faults

        getattr(faults, options.fault)()


def _fork(seed, folder, options):
    if pid := os.fork():
        return pid
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(_HUNG)
        (folder / f"{seed}.outcome").write_bytes(pickle.dumps(_play(seed, folder / str(seed), options)))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _outcomes(seeds, folder, options):
    """Each seed with its outcome, as they end."""
    running = {}
    try:
        while True:
            for seed in itertools.islice(seeds, options.processes - len(running)):
                running[_fork(seed, folder, options)] = seed
            if not running:
                return
            pid, status = os.wait()
            seed = running.pop(pid)
            shutil.rmtree(folder / str(seed), ignore_errors=True)
            if (path := folder / f"{seed}.outcome").exists():
                yield seed, pickle.loads(path.read_bytes())
                path.unlink()
            else:
                yield seed, Outcome(f"Its process hung or died, with status {status}.", [], "", Counter())
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _report(seed, outcome, options):
    if options.keep_going:
        print(f"Seed {seed}: {outcome.failure.splitlines()[0][:200]}", flush=True)
        return
    if not options.journal:
        print(*(event[:240] for event in outcome.journal[-options.events :]), sep="\n")
    flags = "".join(f" --{name} {value}" for name in ("ignore", "upsets", "fault") if (value := getattr(options, name)))
    flags += {None: "", True: " --rules", False: " --no-rules"}[options.rules]
    print(f"\nSeed {seed} fails. {outcome.failure}\n\nTo repeat it, with all its events:")
    print(f'  make simulate SEED={seed} SEEDS=1 ARGS="--journal{flags}"')


def _seeds(options):
    if options.only:
        return iter(options.only)
    seeds = itertools.islice(itertools.count(options.seed), options.seeds or (None if options.minutes else 1))
    if not options.minutes:
        return seeds
    end = monotonic() + 60 * options.minutes
    return itertools.takewhile(lambda _: monotonic() < end, seeds)


def _simulate(folder, options):
    _warm_up(folder, options)
    began, tally = monotonic(), Counter()
    for seed, outcome in _outcomes(_seeds(options), folder, options):
        tally.update(seeds=1, **outcome.tally, failures=bool(outcome.failure))
        if options.journal:
            print(*outcome.journal, f"Seed {seed} has the digest {outcome.digest}.", sep="\n")
        if outcome.failure:
            _report(seed, outcome, options)
            if not options.keep_going:
                break
    counts = ", ".join(f"{count:,} {name}" for name, count in tally.items())
    cpu = os.times().children_user + os.times().children_system
    first = options.only[0] if options.only else options.seed
    print(f"From seed {first}: {counts}, in {monotonic() - began:.0f} s ({cpu / tally['seeds']:.2f} CPU s a seed).")
    return int(tally["failures"] > 0)


def main():
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of strings depends on it
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    options = _options()
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="gapless-simulator-", dir=in_memory) as folder:
        code = _simulate(Path(folder), options)
    sys.stdout.flush()
    os._exit(code)  # or Python would wait for the warm-up's threads


if __name__ == "__main__":
    main()
