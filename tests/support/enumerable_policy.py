"""The audit's policy, whose few replies can be listed, behind the strategies' own interface."""

import asyncio
from dataclasses import replace

from reinforge.core.records import Group, Sampling, Task
from reinforge.experiments.audit.policy import (
    MAX_TOKENS,
    PROMPTS,
    RIGHT,
    THINK,
    standard_policy,
)
from reinforge.experiments.audit.sampler import Outcomes, ScriptedSampler, TabularChat
from reinforge.strategies.rollouts import Rollouts

WORLD = standard_policy()
TASK = Task(PROMPTS[1], "prompt")


async def grade(group):
    rewards = [float(e.paths[-1].ids[-1] == RIGHT) for e in group.episodes]
    return Group(tuple(replace(e, reward=r) for e, r in zip(group.episodes, rewards, strict=True)))


def rollouts(world=WORLD):
    return Rollouts(
        TabularChat(), ScriptedSampler(Outcomes(world)), Sampling(MAX_TOKENS), grade, (0,)
    )


def explore(part, replies, times=1, **settings):
    """The groups of some runs of an explorer."""
    own = rollouts()

    async def run():
        return [await part(TASK, replies, own.under(key), **settings) for key in range(times)]

    return [getattr(result, "value", result) for result in asyncio.run(run())]


def table(world=WORLD):
    """[depth][token]: the probabilities for the task."""
    return world.token_logprobs()[1].exp().tolist()


def value(written):
    """The chance of the right answer after these tokens, by the Bellman equation."""
    if written and (written[-1] != THINK or len(written) == MAX_TOKENS):
        return float(written[-1] == RIGHT)
    return sum(p * value((*written, token)) for token, p in enumerate(table()[len(written)]) if p)
