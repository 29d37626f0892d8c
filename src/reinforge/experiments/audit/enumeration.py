"""The exact moments, as a sum over every group that can be drawn.

That is sound when a batch's update is the mean, or the sum, of one fixed function of each group's
prompt and multiset of replies. Parts that name memory or randomness are ruled out by their inputs,
and the rest is tested: groups must get the same update among other neighbours and in another order.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from reinforge.core.records import Batch
from reinforge.experiments.audit.batches import Batches, Script
from reinforge.experiments.audit.estimate import Estimate, Moments
from reinforge.experiments.audit.policy import PROMPTS
from reinforge.experiments.audit.updates import Updates

MOST_GROUPS = 7000
_PROBED_GROUPS = 96
_BEYOND_THE_GROUP = {
    "state": "has memory",
    "noise": "draws random numbers",
    "seed": "draws random numbers",
    "batch": "reads the whole batch",
}
_NOT_LOCAL = (
    "a group's update depends on the rest of the batch, as under a token mean, or on chance"
)

Case = tuple[int, tuple[int, ...]]  # a prompt, and its replies' indices in rising order


class NotEnumerable(Exception):
    """Its arguments say why."""


async def enumerated(batches: Batches, updates: Updates, prompts: int, size: int) -> Estimate:
    """The moments for `prompts` independent groups of `size` replies."""
    if reasons := list(_declared_obstacles(batches, updates, size)):
        raise NotEnumerable(*reasons)
    chances = dict(_cases(batches, size))
    rng, keys = random.Random(0), itertools.count()

    async def run(cases: Sequence[Case], shuffled: bool = False) -> Tensor:
        scripts = []
        for prompt, replies in cases:
            order = rng.sample(replies, size) if shuffled else replies
            scripts.append(Script(prompt, tuple(map(batches.replies[prompt].uniform_for, order))))
        key = next(keys)
        batch, _ = await batches.draw(iter(scripts), len(scripts), key)
        shares = _by_group(updates(batch, key), batch)
        if not batches.independent:
            raise NotEnumerable(f"{batches.explore} does not draw plain, independent replies")
        if updates.read_internals:
            raise NotEnumerable("it reads hidden states or attention")
        return shares

    # Batches of the stated size: half are typical, and half are rich in rare groups.
    probes = [
        rng.choices(list(chances), list(chances.values()) if index % 2 else None, k=prompts)
        for index in range(max(_PROBED_GROUPS // prompts, 2))
    ]
    probed = [case for probe in probes for case in probe]
    found = torch.cat([await run(probe, shuffled=True) for probe in probes])
    _scale(found, await run(probed), len(probed) / prompts)  # fail early, where that is cheap
    table, rows = await run(list(chances)), {case: row for row, case in enumerate(chances)}
    table *= _scale(found, table[[rows[case] for case in probed]], len(chances) / prompts)

    weights = torch.tensor(list(chances.values()), dtype=torch.float64)
    mean = torch.tensordot(weights, table, 1)
    variance = weights @ (table - mean).flatten(2).square().sum(2)
    return Estimate(Moments(prompts * mean, prompts * variance), len(chances))


def _declared_obstacles(batches: Batches, updates: Updates, size: int) -> Iterator[str]:
    for part in batches.filters:
        yield f"{part} acts on the whole batch"
    for part in (batches.explore, *batches.shapers, *updates.objective().pipeline.parts):
        yield from (f"{part} {_BEYOND_THE_GROUP[n]}" for n in part.inputs if n in _BEYOND_THE_GROUP)
    count = sum(math.comb(len(choices.replies) + size - 1, size) for choices in batches.replies)
    if count > MOST_GROUPS:
        yield f"there are {count:,} different groups of {size}, too many to list"


def _cases(batches: Batches, size: int) -> Iterator[tuple[Case, float]]:
    for prompt, choices in enumerate(batches.replies):
        for replies in itertools.combinations_with_replacement(range(len(choices.replies)), size):
            repeats = math.prod(map(math.factorial, Counter(replies).values()))
            chance = math.prod(choices.probabilities[reply] for reply in replies)
            yield (prompt, replies), math.factorial(size) / repeats * chance / len(PROMPTS)


def _by_group(shares: Tensor, batch: Batch) -> Tensor:
    sizes = torch.tensor([len(group.episodes) for group in batch.groups])
    total = shares.new_zeros(len(sizes), *shares.shape[1:])
    return total.index_add_(0, torch.repeat_interleave(sizes), shares)


def _scale(in_batches: Tensor, together: Tensor, ratio: float) -> float:
    """`ratio` for a mean over groups, and 1 for a sum.

    It is never fitted: one rare group that changed a denominator would then go unseen.
    """
    for scale in (ratio, 1.0):
        if (in_batches - scale * together).abs().max() <= 1e-9 * in_batches.abs().max():
            return scale
    raise NotEnumerable(_NOT_LOCAL)
