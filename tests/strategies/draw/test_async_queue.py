"""The source running ahead, on a scripted policy."""

import asyncio
import json
from dataclasses import replace

import pytest
from support import builders, scripted_policy

from reinforge import Result, UserError
from reinforge.core.protocols import Weights
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.sources.batch_plan import BatchPlan
from reinforge.strategies.sources.rollout_source import RolloutSource
from reinforge.strategies.strategy import load_strategy
from reinforge.training.plan import checked_method
from reinforge.training.planning.inputs import load_rewards

TASKS = [scripted_policy.task(f"t{index}") for index in range(60)]
NAMES = [task.id for task in TASKS]


def sometimes(text, request):
    """Every third task is always got wrong."""
    return "right" if int(text[1:-1]) % 3 and request.seed % 2 else "wrong"


class Policy(scripted_policy.Policy):
    """A task in `gates` takes until its gate opens."""

    def __init__(self, say):
        super().__init__(say)
        self.version, self.gates, self.requests, self.open = 0, {}, [], 0

    async def sample(self, request):
        version = self.version
        self.requests.append(request)
        reply = await super().sample(request)
        self.open += 1
        try:
            if gate := self.gates.get(scripted_policy.text_of(request.ids)[:-1]):
                await gate.wait()
        finally:
            self.open -= 1
        return replace(reply, draw=replace(reply.draw, versions=(version,) * len(reply.ids)))

    async def refresh(self, weights):
        self.version = weights.version

    @property
    def begun(self):
        return list(dict.fromkeys(text[:-1] for text in self.asked))


class Ahead:
    def __init__(self, bound, steps=8, say=sometimes, reward=scripted_policy.is_right, **overrides):
        shape = {"rollout__prompts": 2, "rollout__group_size": 4, "rollout__max_tokens": 40}
        shape |= {"data__shuffle": False, "grading__in_process": True, "reward__own": reward}
        settings = builders.settings(steps=steps, cluster__max_staleness=bound, **shape | overrides)
        self.policy, rewards, self.step = Policy(say), load_rewards(settings), 0
        sampling = settings.rollout.sampling(scripted_policy.chat().stop_ids)
        rollouts = Rollouts(scripted_policy.chat(), self.policy, sampling, rewards.grade, (0,))
        strategy = load_strategy(settings.strategy, settings.max_staleness)
        self.source = RolloutSource(TASKS, strategy, rollouts, rewards, BatchPlan.of(settings))

    async def batches(self, count):
        found = []
        for self.step in range(self.step + 1, self.step + count + 1):  # noqa: B020
            found.append(await self.source.next(self.step))
            await settle()
            await self.source.published(Weights(self.step))
        return found

    def run(self, count):
        return asyncio.run(self.batches(count))


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def column(batches, name):
    return [batch.metrics[name] for batch in batches]


def drawn(batches):
    groups = (group for batch in batches for group in (*batch.groups, *batch.dropped))
    return sorted((group.episodes[0].task.id for group in groups), key=NAMES.index)


def test_each_step_has_the_tasks_random_keys_and_schedules_of_a_synchronous_run():
    def paid(*, price: float = 0.0):
        return price

    heat = {"steps": [1, 5], "values": [1, 0.2]}
    reward = {"name": paid, "price": {"steps": [1, 5], "values": [1, 5]}}
    runs = [Ahead(bound, 5, reward=reward, rollout__temperature=heat) for bound in (0, 2)]
    synchronous, ahead = (run.run(5) for run in runs)
    assert runs[0].policy.requests == runs[1].policy.requests
    assert list(map(scripted_policy.names, ahead)) == list(map(scripted_policy.names, synchronous))
    assert column(ahead, "reward") == [1, 2, 3, 4, 5]
    assert column(ahead, "staleness_max") == column(ahead, "staleness_mean") == [0, 1, 2, 2, 2]
    assert [batch.on_policy for batch in ahead] == [True, False, False, False, False]
    lengths = [sum(e.length for g in batch.groups for e in g.episodes) for batch in ahead]
    assert column(ahead, "tokens_generated") == lengths


def test_a_slow_group_is_waited_for_and_holds_the_queue_at_its_bound():
    async def run():
        ahead = Ahead(2)
        ahead.policy.gates["t2"] = gate = asyncio.Event()
        work = asyncio.create_task(ahead.batches(4))
        await asyncio.sleep(0.2)
        assert ahead.step == 2 and not work.done()
        assert ahead.policy.begun == NAMES[:8]  # those of step 2 and of the next two
        gate.set()
        return await work

    batches = asyncio.run(run())
    assert [name for batch in batches for name in scripted_policy.names(batch)] == NAMES[:8]
    assert batches[2].metrics["seconds_queued"] > 0


def test_refills_come_from_the_queue_within_the_bound():
    ahead = Ahead(2, strategy__batch__refill="refill_flat_groups")
    batches = ahead.run(8)
    assert all(len(batch.groups) == 2 for batch in batches)
    assert max(column(batches, "refill_rounds")) > 1
    assert drawn(batches) == ahead.policy.begun == NAMES[: len(ahead.policy.begun)]
    assert 0 < max(column(batches, "staleness_max")) <= 2
    assert not any(column(batches, "groups_redrawn"))
    assert len({request.seed for request in ahead.policy.requests}) == len(ahead.policy.requests)


@pytest.mark.parametrize("bound", [1, 3])
def test_a_resume_loses_and_repeats_no_task_and_no_memory(bound):
    def counted(reward, state):
        return Result(reward, {"seen": (state or 0) + 1}, state=(state or 0) + 1)

    async def noting(task, replies, rollouts, memory):
        memory[task.id] = memory.get(task.id, 0) + 1
        prompt = rollouts.prompt(task)
        episodes = [await rollouts.episode(task, prompt, key) for key in range(replies)]
        return await rollouts.grade(episodes)

    parts = {"strategy__batch__refill": "refill_flat_groups", "strategy__explore": noting}
    first, second = (Ahead(bound, shaping__counted=counted, **parts) for _ in range(2))
    batches = first.run(3)
    assert len(first.policy.begun) > len(drawn(batches))
    second.source.restore(json.loads(json.dumps(first.source.state())))
    asyncio.run(second.source.published(Weights(3)))
    second.step = 3
    batches += (later := second.run(5))
    state, names = second.source.state(), drawn(batches)
    assert names == NAMES[: len(names)] and state["queue"] is None
    assert state["shaping"] == {"shaping.counted": len(names)}
    assert state["memory"]["strategy.explore"] == dict.fromkeys(names, 1)
    assert max(column(later, "staleness_max")) <= bound


def test_groups_that_a_step_without_a_draw_would_leave_too_old_are_drawn_again():
    async def resting(draw, count, step):
        return [] if step == 4 else await draw(count)

    batches = Ahead(2, 9, strategy__batch__rest=resting).run(7)
    assert drawn(batches) == NAMES[:12]
    assert max(column(batches, "staleness_max")) == 2
    assert batches[4].metrics["groups_redrawn"] == 4


def test_a_restore_ends_what_is_under_way_and_keeps_its_tasks():
    async def run():
        ahead = Ahead(2)
        ahead.policy.gates["t3"] = asyncio.Event()
        await ahead.batches(1)
        assert ahead.policy.open == 4
        ahead.source.restore(ahead.source.state())
        await settle()
        assert ahead.policy.open == 0
        ahead.policy.gates.clear()
        return await ahead.batches(2)

    assert drawn(asyncio.run(run())) == NAMES[2:6]


def test_an_error_ahead_is_raised_in_its_own_step():
    ahead = Ahead(2, say=lambda text, _: 1 / 0 if text == "t4|" else "right")
    with pytest.raises(ZeroDivisionError):
        ahead.run(4)
    assert ahead.step == 3


def test_a_users_part_that_brings_back_an_old_token_is_named():
    kept = []

    def hoard(groups, memory):
        kept.extend(groups)
        return kept

    ahead = Ahead(1, strategy__batch__hoard=hoard)
    with pytest.raises(UserError, match=r"2 steps ago.*strategy\.batch\.hoard"):
        ahead.run(4)


def test_an_explorer_that_asks_the_learner_is_named():
    def asking(rollouts):
        return rollouts.signals([], {})

    with pytest.raises(UserError, match=r"strategy\.explore \(asking\) calls `rollouts.signals`"):
        Ahead(1, strategy__explore=asking).run(1)


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        ("april", "first_to_finish"),
        ("spec_rl", "strategy.draw"),
        ("rollout_replay", "strategy.batch.replay"),
        ("rorecomp", "recompose_by_length"),
        ("dpo", "offline.examples"),
    ],
)
def test_what_cannot_run_ahead_is_refused_by_name(recipe, named):
    settings = builders.settings(recipe, cluster__max_staleness=1)
    with pytest.raises(UserError, match=f"{named}.*cluster.max_staleness=0"):
        checked_method(settings, load_rewards(settings))
    settings = builders.settings(recipe, cluster__max_staleness=0, reward="exact")
    checked_method(settings, load_rewards(settings))
