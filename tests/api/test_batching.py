import asyncio

import pytest

from gapless.api.request.batching import Batcher


def test_requests_of_one_turn_share_a_round_and_later_ones_get_their_own():
    rounds_seen = []

    async def double(subject, numbers):
        rounds_seen.append((subject, numbers))
        await asyncio.sleep(0.01)
        return [2 * number for number in numbers]

    async def story():
        rounds = Batcher(double)
        early = [rounds.join("a", 1), rounds.join("b", 2), rounds.join("a", 3)]
        await asyncio.sleep(0)  # their work has begun, so it may have missed what the next request must see
        return await asyncio.gather(*early, rounds.join("a", 4))

    assert asyncio.run(story()) == [2, 4, 6, 8]
    assert rounds_seen == [("a", [1, 3]), ("b", [2]), ("a", [4])]


def test_a_request_that_is_refused_or_leaves_does_not_disturb_its_round():
    async def echo(subject, asked):
        return asked

    async def story():
        rounds = Batcher(echo)
        leaving, refused, served = (rounds.join("a", asked) for asked in (1, KeyError(), 3))
        leaving.cancel()
        with pytest.raises(KeyError):
            await refused
        return await served

    assert asyncio.run(story()) == 3


def test_a_failure_of_the_work_reaches_every_request():
    async def fail(subject, asked):
        raise OSError

    async def story():
        rounds = Batcher(fail)
        return await asyncio.gather(*(rounds.join("a", n) for n in range(100)), return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(story())] == [OSError] * 100
