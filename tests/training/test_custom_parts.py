"""What later methods need, from parts that exist only here and with no change to the loop."""

import asyncio

import pytest
import torch
from support import builders, plain, tiny

import reinforge
from reinforge import Author, Episode, Group, Role, Segment
from reinforge.learner.learner import LocalLearner
from reinforge.training.loop import Loop

BUDGETS = pytest.mark.parametrize("budget", [1, 4096])


def train_one_step(job, budget, explore, **more):
    """The gradient that `train` applies with this explorer, and the groups that it made."""
    groups, gradients = [], []

    async def recording(task, replies, rollouts):
        groups.append(await explore(task, replies, rollouts))
        return groups[-1]

    def record(optimizer, *_):
        gradients.extend(p.grad.clone() for p in optimizer.param_groups[0]["params"])

    own = {"strategy.explore": recording, "learner.micro_batch_tokens": budget} | more
    job |= {"steps": 1, "recipe": "rloo", "set": [*job["set"], "optim.max_grad_norm=0", own]}
    with builders.register_optimizer_step_pre_hook(record):
        reinforge.train(**job)
    model = plain.load(job["model"])
    return model, dict(zip(dict(model.named_parameters()), gradients, strict=True)), groups


def rloo_gradient(model, groups, contexts_and_replies):
    count, loss = sum(len(group.episodes) for group in groups), 0
    for group in groups:
        for episode in group.episodes:
            others = [e.reward for e in group.episodes if e is not episode]
            advantage = episode.reward - sum(others) / len(others) if others else 0
            for context, reply in contexts_and_replies(episode):
                loss -= advantage * plain.logprobs(model, context, reply).sum() / count
    return plain.gradient(model, loss)


@BUDGETS
def test_a_two_turn_episode_with_rewritten_history(job, budget):
    seen = {}

    async def two_turns(task, replies, rollouts):
        prompt, episodes = rollouts.prompt(task), []
        for index in range(replies):
            first, _ = await rollouts.turn(prompt, f"{index}a")
            summary = Segment(first.ids[-1:], Author.PROMPT, prompt)  # the rest is forgotten
            observation = Segment((20, 21), Author.ENVIRONMENT, summary)
            second, finish = await rollouts.turn(observation, f"{index}b")
            text = rollouts.chat.decode(first.ids + second.ids)
            episodes.append(Episode(task, (first, second), finish, text))
            later = (*prompt.ids, first.ids[-1], 20, 21)
            seen[first] = [(prompt.ids, first.ids), (later, second.ids)]
        return await rollouts.grade(episodes)

    model, gradient, groups = train_one_step(job, budget, two_turns)
    plain.assert_same_gradient(gradient, rloo_gradient(model, groups, lambda e: seen[e.paths[0]]))


@BUDGETS
def test_a_fork_trains_its_shared_segment_with_the_weight_of_every_branch(job, budget):
    async def forked(task, replies, rollouts):
        prompt, episodes = rollouts.prompt(task), []
        for trunk_index, branches in enumerate((3, 1)):
            trunk, _ = await rollouts.using(max_tokens=3).turn(prompt, trunk_index)
            for index in range(branches):
                leaf, finish = await rollouts.turn(trunk, f"{trunk_index}.{index}")
                text = rollouts.chat.decode(trunk.ids + leaf.ids)
                episodes.append(Episode(task, (leaf,), finish, text))
        return await rollouts.grade(episodes)

    def as_one_reply(episode):
        prompt, trunk, leaf = episode.paths[0].path
        return [(prompt.ids, trunk.ids + leaf.ids)]

    model, gradient, groups = train_one_step(job, budget, forked)
    plain.assert_same_gradient(gradient, rloo_gradient(model, groups, as_one_reply))


@BUDGETS
def test_groups_of_unequal_size(job, budget):
    def uneven(tasks):
        return list(zip(tasks, (5, 1, 2, 8), strict=False))

    async def sample(task, replies, rollouts):
        prompt = rollouts.prompt(task)
        return await rollouts.grade(
            [await rollouts.episode(task, prompt, i) for i in range(replies)]
        )

    model, gradient, groups = train_one_step(job, budget, sample, **{"strategy.tasks": uneven})
    assert sorted(len(group.episodes) for group in groups) == [1, 2, 5, 8]
    expected = rloo_gradient(model, groups, lambda e: [(e.turns[0].parent.ids, e.turns[0].ids)])
    plain.assert_same_gradient(gradient, expected)


class FixedPairs:
    def __init__(self, groups):
        self.batch = builders.Batch(tuple(groups), objective="preferences")

    async def next(self, step):
        return self.batch

    async def published(self, weights):
        pass

    def state(self):
        return None


def pairwise(logprob, ref_logprob, chosen, group, *, beta: float = 0.1):
    ratio = (logprob - ref_logprob).sum(1, keepdim=True)
    return -torch.nn.functional.logsigmoid(beta * group.sum(torch.where(chosen, ratio, -ratio)))


@pytest.mark.parametrize("budget", [1, 22, 4096])
def test_a_pairwise_loss_on_fixed_data(tiny_model, budget):
    pairs = []
    for group in builders.random_batch((2, 2, 2)).groups:
        turns = [
            Segment(e.turns[0].ids, Author.DEMONSTRATION, e.turns[0].parent) for e in group.episodes
        ]
        sides = zip(turns, (Role.CHOSEN, Role.REJECTED), strict=True)
        pairs.append(
            Group(tuple(Episode(builders.TASK, (turn,), role=role) for turn, role in sides))
        )
    term = {"name": pairwise, "beta": 0.5, "aggregate": "group_token_mean"}
    method = builders.objective(
        objective={"advantage": "none", "surrogate": "none", "terms": {"a": term}}
    )
    network = tiny.network(tiny_model())
    learner = LocalLearner(network, builders.settings().optim, budget, method.aux_spec)
    loop = Loop(FixedPairs(pairs), {"preferences": method}, learner, lr=0.001)
    asyncio.run(loop.step(1))  # so that the policy is no longer the reference
    model, reference = plain.load(tiny_model(), network), plain.load(tiny_model())
    with builders.gradients_applied(network.model) as gradients:
        _, metrics, _ = asyncio.run(loop.step(2))

    loss = 0
    for pair in pairs:
        better, worse = (
            (plain.turn_logprobs(model, turn) - plain.turn_logprobs(reference, turn).detach()).sum()
            for turn in (episode.turns[0] for episode in pair.episodes)
        )
        loss -= torch.sigmoid(0.5 * (better - worse)).log() / 3
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["reward"] is None
    plain.assert_same_gradient(gradients[0], plain.gradient(model, loss))
