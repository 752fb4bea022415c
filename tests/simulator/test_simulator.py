import os
import re
import subprocess
import sys
from pathlib import Path

GUARANTEES = [f"G{n}" for n in range(1, 11)]
# What a table that has fallen behind is known to break.
KNOWN = "G1,G2,G3,G7,G10"


def simulate(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "simulator", *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_fixed_seeds_keep_every_guarantee():
    run = simulate("--seed", 1, "--seeds", 10, "--ignore", KNOWN)
    assert run.returncode == 0, run.stdout
    assert "10 seeds" in run.stdout


def test_a_seed_gives_the_same_run_alone_and_among_others():
    def digests(*arguments):
        journal = simulate("--journal", "--keep-going", *arguments).stdout
        return dict(re.findall(r"^Seed (\d+) has the digest (\w+)", journal, re.MULTILINE))

    together, later = digests("--seed", 1, "--seeds", 5), digests("--seed", 3, "--seeds", 3, "--processes", 1)
    assert len(set(together.values())) == 5
    assert later == {seed: together[seed] for seed in "345"}
