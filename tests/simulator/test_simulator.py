import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = {
    "miss_deletions": "G1",
    "notice_commits_late": "G2",
    "read_each_table_at_its_own_instant": "G3",
    "take_every_write_for_a_change": "G4",
    "never_repair_triggers": "G5",
    "write_to_the_source": "G6",
    "mix_up_two_owners": "G7",
    "ignore_conditions": "G7",
    "inherit_for_ever": "G7",
    "keep_own_settings": "G7",
    "commit_when_killed": "G8",
    "erase_nothing": "G9",
    "never_prune": "G10",
}
FAULTS_IN_RULES = ("ignore_conditions", "inherit_for_ever")
# The upsets that bring a fault to light, where it takes one. Other seeds would only cost time.
UPSETS = {"G5": "lose_trigger", "G8": "crash", "G9": "erase", "G10": "overload", "keep_own_settings": "deploy"}
FINDINGS = [
    19,  # a pass that had failed at once, but was taken note of late, was paused as long as a slow one
    1053,  # just after the first start, a member got no rows in an answer that claimed to have all earlier writes
    2166,  # a sync run that stayed at its checkpoints was dated by later passes
    4192,  # a stale run went on after a leaving, and kept a row that its first page had counted on replacing
    4241,  # a member read an older poll than its answer's date implied
    4307,  # a late pass showed a leaving from after its snapshot, in an answer that was called one instant
    4379,  # a joining that was found on a request's second try had no poll made for it
]
FINDINGS_WITH_RULES = [
    60028,  # a server that deploys kept opening again never came to prune
    62012,  # a deletion was left to a later leaving, whose old stay was pruned before the next page
]
FINDINGS_OF_EITHER_KIND = [
    100135,  # /v1/changes was dated by a cut whose changes had no sync time yet
    100347,  # a quick table sat out some polls, for having once stood behind a slow one
    101007,  # a quick table stayed behind a newly slow one until that one's pass had ended
    103321,  # a member read on past a poll's instant, into another worker's pass alone
    103795,  # a member's list was refused in the middle of a poll
    104990,  # a run that had left out an owner's rows ended at an instant from before the leaving
    110179,  # a request gave up on quick tables that had stood behind two slow ones
    112239,  # a member was stale between a joining and its poll's cut
    120108,  # a member's stale answer was dated by a pass that it could not read yet
    121101,  # the late round of a closed scheduler put off the poll that new settings needed
    122727,  # a request that had woken a server went on waiting for a scheduler that a deploy had stopped
]


def simulate(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "simulator", *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("flags", "seeds"),
    [
        (["--no-rules"], [*range(1, 6), *FINDINGS]),
        (["--rules"], [*range(11, 19), *FINDINGS_WITH_RULES]),
        ([], FINDINGS_OF_EITHER_KIND),
    ],
)
def test_fixed_seeds_keep_every_guarantee(flags, seeds):
    run = simulate(*flags, "--only", *seeds)
    assert run.returncode == 0, run.stdout
    assert f"{len(seeds)} seeds" in run.stdout


@pytest.mark.parametrize(("fault", "guarantee"), FAULTS.items())
def test_a_deliberate_fault_is_caught(fault, guarantee):
    """By that guarantee's own checkers. G8 has none: it says that the others hold through a crash."""
    others = [] if guarantee == "G8" else [other for other in FAULTS.values() if other != guarantee]
    options = ("--fault", fault, "--ignore", ",".join(others), "--upsets", UPSETS.get(guarantee, UPSETS.get(fault, "")))
    options += ("--rules" if fault in FAULTS_IN_RULES else "--no-rules",)
    run = simulate("--seed", 1, "--seeds", 100, "--processes", 1, *options)  # it ends at the first catch

    assert run.returncode == 1
    assert re.search(r"^Seed \d+ fails\. G\d+ ", run.stdout, re.MULTILINE), run.stdout
    assert re.search(rf"make simulate SEED=\d+ SEEDS=1 .*--fault {fault}", run.stdout)


def test_a_seed_gives_the_same_run_alone_and_among_others():
    def digests(*arguments):
        journal = simulate("--journal", "--keep-going", *arguments).stdout
        return dict(re.findall(r"^Seed (\d+) has the digest (\w+)", journal, re.MULTILINE))

    together, later = digests("--seed", 1, "--seeds", 4), digests("--seed", 3, "--seeds", 2, "--processes", 1)
    assert len(set(together.values())) == 4
    assert later == {seed: together[seed] for seed in "34"}
