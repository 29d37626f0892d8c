"""The pool, over samplers in this process that are called as actors would be."""

import asyncio
import copy

import pytest
import ray
import torch
from support import tiny

from reinforge.cluster.router import Router
from reinforge.cluster.sampler_service import SamplerService
from reinforge.cluster.samplers import SamplerPool
from reinforge.cluster.worker import Call, Worker
from reinforge.core.errors import ReinforgeError, SamplerLost, UserError
from reinforge.core.protocols import Request, Weights
from reinforge.core.records import Finish, Sampling
from reinforge.sampling.sampler import LocalSampler


class Actor(Worker):
    def __init__(self, index, sampler):
        super().__init__("sampler", index, None)
        self.sampler, self.service, self.calls = sampler, SamplerService(sampler), []
        self.dead, self.hangs_in = asyncio.Event(), ()

    def call(self, method, *args):
        self.calls.append((method, *args))
        return Call(self, asyncio.ensure_future(self._answer(method, copy.deepcopy(args))))

    def kill(self):
        self.dead.set()

    async def _answer(self, method, args):
        work = asyncio.Future() if method in self.hangs_in else getattr(self.service, method)(*args)
        work, death = asyncio.ensure_future(work), asyncio.ensure_future(self.dead.wait())
        await asyncio.wait([work, death], return_when=asyncio.FIRST_COMPLETED)
        death.cancel()
        if self.dead.is_set():
            work.cancel()
            raise ray.exceptions.RayActorError()
        return work.result()


class Bench:
    def __init__(self, folder):
        self.folder, self.actors, self.may_restart = folder, [], asyncio.Event()

    def sampler(self):
        return LocalSampler(tiny.loaded(self.folder), str, 4096)

    def pool(self, count=2, timeout=30):
        workers = [self.start(index) for index in range(count)]
        return SamplerPool(workers, self.restart, timeout, together=4)

    def start(self, index):
        self.actors.append(Actor(index, self.sampler()))
        return self.actors[-1]

    async def restart(self, index):
        await self.may_restart.wait()
        return self.start(index)

    def weights(self, version):
        """Far from the model's own, and from any other version's."""
        named = tiny.loaded(self.folder).model.named_parameters()
        noise = torch.Generator().manual_seed(version)
        return Weights(
            version, [(k, p.data + torch.randn(p.shape, generator=noise)) for k, p in named]
        )

    async def alone(self, asked, weights=None):
        sampler = self.sampler()
        if weights:
            await sampler.refresh(weights)
        return [reply.ids for reply in await all_of(sampler, asked)]


@pytest.fixture
def bench(tiny_model):
    return Bench(tiny_model())


def requests(prompts=4, replies=4, tokens=8):
    sampling = Sampling(tokens)
    return [
        Request((5, 10 + prompt, 7), sampling, seed=replies * prompt + reply)
        for prompt in range(prompts)
        for reply in range(replies)
    ]


def all_of(sampler, asked):
    return asyncio.gather(*map(sampler.sample, asked))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0)


def test_two_samplers_draw_what_one_would_with_each_prompt_on_one_of_them(bench):
    async def main():
        pool, asked = bench.pool(), requests(prompts=5)
        replies = await all_of(pool, asked)
        assert [reply.ids for reply in replies] == await bench.alone(asked)
        assert len({reply.ids for reply in replies}) == 20 and pool.tokens_generated == 160
        sent = [[call[1] for call in actor.calls if call[0] == "take"] for actor in bench.actors]
        assert [[len(orders) for orders in own] for own in sent] == [[12], [8]]
        first, second = ({order.request.ids for order in own[0]} for own in sent)
        assert not first & second
        scored = await pool.score(asked[0], replies[0].ids)
        assert scored.logprobs == pytest.approx(replies[0].draw.logprobs, abs=1e-5)

    asyncio.run(main())


def test_later_turns_follow_their_episode_and_equal_prompts_spread():
    router = Router(together=2)
    assert [router.choose((1, 2), {"a": n, "b": 1}) for n in (0, 9, 9, 0)] == ["a", "a", "b", "b"]
    router.remember((1, 2, 3), "a")
    assert router.choose((1, 2, 3, 4, 5), {"a": 9, "b": 0}) == "a"
    assert router.choose((1, 2, 3, 4, 5, 6), {"b": 1, "c": 0}) == "b"  # a is gone
    assert router.choose((1, 9, 3), {"a": 9, "b": 9, "c": 0}) == "c"


def test_new_weights_reach_every_sampler_after_a_sleep_and_between_tokens(bench):
    async def main():
        pool, asked = bench.pool(), requests()
        await pool.release()
        await pool.refresh(weights := bench.weights(1))
        drawn = [reply.ids for reply in await all_of(pool, asked)]
        assert drawn == await bench.alone(asked, weights) != await bench.alone(asked)
        before, running = (
            bench.actors[1].sampler.tokens_generated,
            all_of(pool, requests(tokens=30)),
        )
        await until(lambda: bench.actors[1].sampler.tokens_generated > before + 16)
        await pool.refresh(bench.weights(2))
        for reply in await running:
            assert len(reply.ids) == 30 and reply.draw.versions[::29] == (1, 2)

    asyncio.run(main())


def test_a_sampler_that_keeps_its_old_weights_is_found_out(bench):
    async def main():
        pool = bench.pool()
        bench.actors[1].sampler.refresh = lambda weights: asyncio.sleep(0)
        await pool.refresh(bench.weights(3))
        with pytest.raises(ReinforgeError, match="sampler 1 drew from the weights of step 0"):
            await all_of(pool, requests())

    asyncio.run(main())


def test_requests_can_be_interrupted_and_cancelled(bench):
    async def main():
        pool, asked = bench.pool(count=1), requests(prompts=1, replies=3, tokens=400)
        sampler = bench.actors[0].sampler
        calls = [asyncio.ensure_future(pool.sample(request)) for request in asked]
        await asyncio.sleep(0)
        await pool.interrupt(asked[:1])  # before it has left
        await until(lambda: sampler.tokens_generated > 6)
        await pool.interrupt(asked[1:2])
        calls[2].cancel()
        early, late = await asyncio.gather(*calls[:2])
        assert early.ids == () and 3 <= len(late.ids) < 20 and late.finish is Finish.LENGTH
        await asyncio.sleep(0.1)
        assert sampler.tokens_generated < 40

    asyncio.run(main())


@pytest.mark.parametrize("fate", ["dies", "hangs", "loses its server"])
def test_a_lost_samplers_requests_are_answered_once_and_its_successor_has_the_weights(bench, fate):
    async def lost(request):
        raise SamplerLost("The server is gone.")

    async def main():
        pool, asked = bench.pool(timeout=0.2), requests()
        await pool.refresh(first := bench.weights(1))
        victim, expected = bench.actors[0], await bench.alone(asked, first)
        if fate == "loses its server":
            victim.sampler.sample = lost
        victim.hangs_in = ("take",) * (fate == "hangs")
        running = all_of(pool, asked)
        if fate == "dies":
            await until(lambda: victim.sampler.tokens_generated > 16)
            victim.kill()
        assert [reply.ids for reply in await running] == expected  # with no successor yet
        assert pool.tokens_generated == 16 * 8 and pool.workers == bench.actors[1:]
        await pool.refresh(second := bench.weights(2))
        bench.may_restart.set()
        await until(lambda: len(pool.workers) == 2)
        assert [r.ids for r in await all_of(pool, asked)] == await bench.alone(asked, second)
        assert bench.actors[2].sampler.tokens_generated == 8 * 8

    asyncio.run(main())


def test_requests_wait_for_the_only_samplers_successor(bench):
    async def main():
        pool, asked = bench.pool(count=1), requests()
        bench.actors[0].kill()
        running = all_of(pool, asked)
        await until(lambda: not pool.workers)
        await pool.interrupt(asked[:1])
        bench.may_restart.set()
        assert [reply.ids for reply in await running] == [(), *await bench.alone(asked[1:])]

    asyncio.run(main())


def test_a_successor_on_the_learners_devices_is_asleep_before_the_update(bench):
    async def main():
        pool = SamplerPool([bench.start(0), bench.start(1)], bench.restart, 30, 4, colocated=True)
        bench.actors[0].kill()
        await all_of(pool, requests())
        asyncio.get_running_loop().call_later(0.05, bench.may_restart.set)
        await pool.release()
        assert ("release",) in bench.actors[2].calls

    asyncio.run(main())


def test_with_no_sampler_and_no_room_for_one_every_request_fails(bench):
    async def no_room(index):
        raise UserError("no room")

    async def main():
        pool = SamplerPool([bench.start(0)], no_room, 30, together=4)
        bench.actors[0].kill()
        for _ in range(2):
            with pytest.raises(UserError, match="no room"):
                await pool.sample(requests()[0])

    asyncio.run(main())


def test_a_request_that_kills_every_sampler_is_given_up(bench):
    async def restart(index):
        (actor := bench.start(index)).sampler.sample = lambda _: actor.kill() or asyncio.Future()
        return actor

    async def main():
        pool = SamplerPool([await restart(0)], restart, 30, together=4)
        with pytest.raises(ReinforgeError, match="4 samplers were lost in turn"):
            await pool.sample(requests()[0])

    asyncio.run(main())


def test_a_stuck_transfer_of_weights_fails_with_its_cause(bench, monkeypatch):
    async def main():
        pool = bench.pool(timeout=0.2)
        bench.actors[1].hangs_in = ("refresh",)
        with pytest.raises(ReinforgeError, match=r"sampler 1 did not take the weights .* 0.2 s"):
            await pool.refresh(bench.weights(1))

    monkeypatch.setattr("reinforge.cluster.samplers._GRACE", 0)
    asyncio.run(main())


def test_one_requests_error_leaves_the_others(bench):
    async def main():
        pool, (fitting, *_) = bench.pool(), requests()
        with pytest.raises(ReinforgeError, match="does not fit the sampler's cache"):
            await pool.sample(Request((5, 6), Sampling(5000), 0))
        assert len((await pool.sample(fitting)).ids) == 8

    asyncio.run(main())
