"""Webhooks: calls that tell a key's client that it is worth syncing.

    sender    each worker's thread, which does the steps below while it holds the `lease`
    news      which keys may see something that has changed
    outbox    what each key has yet to be told, kept in the store
    courier   signs a call and makes it, on an event loop of its own

A call carries no rows, so one that is repeated does no harm. Where in doubt, it is sent again.
"""
