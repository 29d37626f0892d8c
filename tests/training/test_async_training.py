"""The loop with rollouts under way during the update. The sampler has a network of its own."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch
from support import plain, tiny
from support.builders import settings as resolved

from reinforge.core.records import Task
from reinforge.learner.learner import LocalLearner
from reinforge.models.files.source import open_model
from reinforge.models.networks.network import trainable
from reinforge.models.text.chat import Chat
from reinforge.objectives.engine.objective import Objective
from reinforge.runs.interrupts import run_to_end
from reinforge.sampling.sampler import LocalSampler
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.sources.batch_plan import BatchPlan
from reinforge.strategies.sources.rollout_source import RolloutSource
from reinforge.strategies.strategy import load_strategy
from reinforge.training.loop import Loop
from reinforge.training.planning.inputs import load_rewards

TASKS = [Task(str(index), f"{index}?") for index in range(20)]


async def digits(completion):
    return sum(map(str.isdigit, completion))


class Remote(LocalLearner):
    """It publishes copies, and keeps them. `during` is called in each update."""

    def __init__(self, network, *rest):
        super().__init__(network, *rest)
        self.network, self.during = network, lambda: None
        self.published = [self.copies()]

    def copies(self):
        return {name: p.detach().clone() for name, p in trainable(self.network.model).items()}

    def update(self, loss, lr):
        self.during()
        return super().update(loss, lr)

    def publish(self):
        self.published.append(self.copies())
        return replace(super().publish(), tensors=self.published[-1].items())


def loop_of(folder, bound=2, cache=4096):
    shape = {"rollout__prompts": 2, "rollout__group_size": 4, "rollout__max_tokens": 24}
    settings = resolved(
        "mis",
        **shape | {"reward__digits": digits, "grading__in_process": True},
        **{"model": folder, "steps": 6, "cluster__max_staleness": bound},
    )
    method = Objective(settings.objective, settings.optim, 24, max_staleness=bound)
    learner = Remote(tiny.network(folder), settings.optim, 4096, method.aux_spec)
    chat, rewards = Chat(open_model(settings.model), settings.data.chat), load_rewards(settings)
    sampler = LocalSampler(tiny.network(folder), chat.decode, cache)
    rollouts = Rollouts(chat, sampler, settings.rollout.sampling(()), rewards.grade)
    source = RolloutSource(
        TASKS,
        load_strategy(settings.strategy, settings.max_staleness),
        rollouts,
        rewards,
        BatchPlan.of(settings),
    )
    return Loop(source, {"objective": method}, learner, 0.01, overlaps=bound > 0), sampler


def test_weights_change_within_replies_and_each_token_has_its_own_versions_probability(tiny_model):
    (loop, sampler), model = loop_of(tiny_model(), cache=300), plain.load(tiny_model())
    step, drew = sampler._step, threading.Event()

    def one_token_per_update():
        """So that replies are under way at a refresh, however the threads are timed."""
        if loop.at_rest or not drew.is_set():
            step()
            drew.set()

    def sampling_goes_on():
        drew.clear()
        assert drew.wait(30)

    sampler._step, loop.learner.during = one_token_per_update, sampling_goes_on

    async def run():
        return [await loop.step(number) for number in range(1, 5)]

    mixed = 0
    for version, (batch, metrics, _) in enumerate(asyncio.run(run())):
        turns = [e.turns[0] for group in batch.groups for e in group.episodes]
        ages = [version - own for turn in turns for own in turn.draw.versions]
        assert metrics["staleness_max"] == max(ages) <= 2
        assert metrics["staleness_mean"] == pytest.approx(sum(ages) / len(ages))
        assert metrics["logprob_gap"] < 1e-4
        for turn in (turn for turn in turns if len(set(turn.draw.versions)) > 1):
            mixed, versions = mixed + 1, torch.tensor(turn.draw.versions)
            for own in set(turn.draw.versions):
                model.load_state_dict(loop.learner.published[own])
                error = plain.turn_logprobs(model, turn) - torch.tensor(turn.draw.logprobs)
                assert error[versions == own].abs().max() < 1e-4
    assert mixed


@pytest.mark.parametrize("bound", [0, 2])
def test_a_stop_during_the_update_takes_effect_after_the_step(tiny_model, bound):
    (loop, sampler), done = loop_of(tiny_model(), bound), []
    refresh = sampler.refresh

    async def slowly(weights):
        await asyncio.sleep(0.01)
        await refresh(weights)

    async def run():
        events, task = asyncio.get_running_loop(), asyncio.current_task()
        loop.learner.during = lambda: events.call_soon_threadsafe(task.cancel)
        for number in range(1, 4):
            done.append(await loop.step(number))

    sampler.refresh = slowly
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    state = loop.source.state()
    assert len(done) == 1 and loop.at_rest and len(loop.learner.published) == 2
    assert state["strategy"]["strategy.tasks"] == 2 + 2 * bound
    assert len(state["queue"]["jobs"]) == 4 if bound else state["queue"] is None


def test_what_a_rollout_starts_as_it_is_cancelled_ends_with_the_run():
    started = []

    async def rollout():
        try:
            await asyncio.Future()
        finally:
            started.append(asyncio.create_task(asyncio.sleep(60)))

    async def run():
        started.append(asyncio.create_task(rollout()))
        await asyncio.sleep(0)

    run_to_end(run())
    assert [task.cancelled() for task in started] == [True, True]


def test_a_cancelled_rollout_finishes_cleaning_up_before_the_run_ends():
    closed = []

    async def rollout():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            closed.append(True)

    async def run():
        task = asyncio.create_task(rollout())
        await asyncio.sleep(0)
        task.cancel()

    run_to_end(run())
    assert closed


def test_a_failed_update_ends_the_rollouts(tiny_model):
    loop, _ = loop_of(tiny_model(), cache=300)
    loop.learner.during = lambda: 1 / 0

    async def run():
        with pytest.raises(ZeroDivisionError):
            await loop.step(1)
        for _ in range(50):
            await asyncio.sleep(0)
        return asyncio.all_tasks()

    assert len(asyncio.run(run())) == 1 and not loop.at_rest
