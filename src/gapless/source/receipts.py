"""What the sources share whose queue is emptied by its one reader.

Once the store has some entries, the source is given a receipt: the store's horizon. Comparing the newest receipt with
the store's own record shows which of the two was restored.
"""

from gapless.errors import ConfigError


def another_store() -> ConfigError:
    return ConfigError(
        "Another Gapless store reads this source's queue, and two would take changes from each other.",
        hint="Point `store` at that one or, if it is gone for good or this source is a copy, "
        "run `gapless serve --take-over`.",
    )


def newer_format(format_: int) -> ConfigError:
    return ConfigError(f"The source's queue has format {format_}, which is newer than ours.", "Upgrade Gapless.")


def mismatch(receipt: int, *, given: int, seen_before: int, same_server: bool) -> str | None:
    """Why the queue may not hold all that has changed since a pass, given the newest receipt.

    That pass had found the receipt `seen_before`, and afterwards sent the one `given`, which may never have arrived.
    """
    if receipt > given:
        return "the store is behind what it had acknowledged"
    # A server that has run all along has lost no commit, so its receipt is merely late. Any other server has
    # all that we read only if it has the receipt, which was committed afterwards.
    if receipt < (seen_before if same_server else given):
        return "the source may have lost commits in a restore, crash or failover"
    return None
