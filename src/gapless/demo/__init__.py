"""`gapless demo`: a busy database, copied by Gapless and by an `updated_at` poller, and both copies checked.

    shop      the sample database and its writers
    poller    the usual way to follow a table, done with care
    server    `gapless serve` as a child that cannot outlive us
    stage     sets all of these up in a temporary folder
    score     compares a copy with the source
    show      what the user sees

Nothing is staged but the workload: the numbers printed are whatever the comparison finds.
"""
