"""When passes run, and how far each table is known to be complete. docs/code-map.md explains the design.

runner.py      the one thread, whose steps start everything else
rounds.py      a round: one snapshot, its passes, and the cuts that it leaves
decide.py      the choices, as pure functions
state.py       what is known of each table between rounds
freshness.py   the cuts, and the one rule of which answers are fresh
pools.py       the threads that make passes
"""
