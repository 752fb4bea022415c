"""What an operator sees. `gapless status`, the console and the metrics all show one report.

    recorder      each worker's notes, written to the store off the request path:
      counters      how many requests it has answered
      checkpoints   how far each key's client has got
      history       samples for the console's plots
    loads         what `gapless load` has noted of its successes and refusals
    collecting    reads those notes, the store and the source into a `report`
    terminal      words the report for `gapless status`
    overview      picks the rows of it that the console shows
    prometheus    words it as metrics

All of it goes through the store, so every worker, server and command gives the same answer.
"""
