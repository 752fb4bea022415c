"""Runs the real server in one thread, on virtual time, from a seed. docs/torture.md says how to use it.

kernel, standins, sqlite   the machine: threads, processes, clocks and locks
seams, deployment          Gapless on that machine, and where it is made slow, made to fail and killed
world, workload, upsets    what a seed decides: the settings, the application's writes, and what goes wrong
deploys                    the upset in which servers with different settings meet
rules                      chains and `visible_to`, as settings and as plain SQL
clients, sync_clients      each protocol, written from the manual
history, troubles          what really happened
checkers                   whether the answers fit that
run, __main__              one seed, and many
faults                     deliberate ones, which the checkers must catch
"""
