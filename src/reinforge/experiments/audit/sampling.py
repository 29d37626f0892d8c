"""The moments from seeded batches, for a recipe that cannot be enumerated.

Most of a batch's noise is which replies it happened to draw, and the chance of each is known. So
the mean is corrected for that luck with a control variate. A reply's stratum is its prompt, the
reply, and how many others in its group are right. For each stratum, a batch's update loses
(times drawn - times expected) x its mean share of the update. The first factor has mean 0
whatever the recipe does, and the second comes from other batches, so no bias is added.
"""

import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from reinforge.core.records import Batch, Role
from reinforge.experiments.audit.batches import Batches, Script
from reinforge.experiments.audit.estimate import Estimate, Moments
from reinforge.experiments.audit.policy import PROMPTS, RIGHT
from reinforge.experiments.audit.updates import Updates

BLOCKS = 16  # of consecutive batches, as memory ties a batch to those just before it
_WARM_UP = 8  # batches that only fill the memory of the parts that have one


async def sampled(
    batches: Batches, updates: Updates, prompts: int, size: int, seed: int, count: int
) -> Estimate:
    """The moments over at least `count` batches."""
    scripts, strata = _scripts(seed, size), _Strata(batches, size)
    per_block, shape = -(-count // BLOCKS), updates.policies[0].logits.shape
    totals = torch.zeros(BLOCKS, per_block, len(updates.policies), *shape, dtype=torch.float64)
    by_stratum = totals.new_zeros(BLOCKS, len(strata.expected) + 1, *totals.shape[2:])
    drawn = totals.new_zeros(BLOCKS, len(strata.expected))
    for index in range(-_WARM_UP, BLOCKS * per_block):
        batch, used = await batches.draw(scripts, prompts, index)
        shares = updates(batch, index)
        if index >= 0:
            block, place = divmod(index, per_block)
            totals[block, place] = shares.sum(0)
            by_stratum[block].index_add_(0, strata.in_batch(batch), shares)
            drawn[block] += strata.in_scripts(used).bincount(minlength=len(strata.expected))

    luck = drawn - drawn.sum(1, keepdim=True) * strata.expected
    elsewhere = (by_stratum.sum(0) - by_stratum)[:, :-1]
    weights = luck / (drawn.sum(0) - drawn).clamp(min=1) / per_block
    means = totals.mean(1) - torch.einsum("bk,bk...->b...", weights, elsewhere)

    def moments(blocks: Tensor) -> Moments:
        spread = totals[blocks].flatten(0, 1).var(0)
        return Moments(means[blocks].mean(0), spread.flatten(1).sum(1))

    every = torch.arange(BLOCKS)
    jackknife = tuple(moments(every[every != block]) for block in every)
    return Estimate(moments(every), BLOCKS * per_block, jackknife)


def _scripts(seed: int, size: int) -> Iterator[Script]:
    rng = random.Random(seed)
    while True:
        yield Script(rng.randrange(len(PROMPTS)), tuple(rng.random() for _ in range(size)))


class _Strata:
    def __init__(self, batches: Batches, size: int) -> None:
        self._replies = batches.replies
        chances = {}
        for name, choices in zip(PROMPTS, batches.replies, strict=True):
            pairs = list(zip(choices.replies, choices.probabilities, strict=True))
            p = sum(chance for reply, chance in pairs if reply.ids[-1] == RIGHT)
            for reply, chance in pairs:
                for k in range(size):
                    others = math.comb(size - 1, k) * p**k * (1 - p) ** (size - 1 - k)
                    chances[name, reply.ids, k] = chance * others / len(PROMPTS)
        self._index = {kind: index for index, kind in enumerate(chances)}
        self.expected = torch.tensor(list(chances.values()), dtype=torch.float64)

    def in_scripts(self, scripts: Sequence[Script]) -> Tensor:
        """The strata that plain draws would give with this luck, whatever the strategy drew."""
        keys = []
        for prompt, uniforms in scripts:
            choices = self._replies[prompt]
            replies = [choices.replies[choices.index_at(uniform)].ids for uniform in uniforms]
            right = sum(ids[-1] == RIGHT for ids in replies)
            keys += [(PROMPTS[prompt], ids, right - (ids[-1] == RIGHT)) for ids in replies]
        return torch.tensor([self._index[kind] for kind in keys])

    def in_batch(self, batch: Batch) -> Tensor:
        """Each episode's stratum, or one past the last where it has none."""
        keys = []
        for group in batch.groups:
            right = sum(e.reward == 1 for e in group.episodes if e.role is not Role.BASELINE)
            keys += [(e.task.id, e.paths[-1].ids, right - (e.reward == 1)) for e in group.episodes]
        indices = [self._index.get(kind, len(self._index)) for kind in keys]
        return torch.tensor(indices, dtype=torch.long)
