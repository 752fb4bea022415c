"""Reading PostgreSQL's log, for `by_log`.

    publication, needs   what the source must have
    stream, decoding     a temporary slot, and the keys that come through it
    relay                the workers of one machine share that stream
    follower, journal    each has a thread that puts the keys in its own memory
    instant              which of them one snapshot sees

Nothing here is stored, and nothing need be: whatever the journal cannot vouch for is found by a scan.
"""
