"""Hidden states and attention for a policy that has none: those of one fixed, random layer."""

import functools

import numpy as np
import torch
from torch import Tensor

from reinforge.core.protocols import Attention
from reinforge.experiments.audit.policy import MAX_TOKENS, PROMPT_IDS, THINK

_WIDTH = 8
_SOURCES = 32  # as many as the learner gives


@functools.cache
def internals() -> tuple[Tensor, Attention]:
    """A row for each state, in the order of the table."""
    generator = np.random.default_rng(2)

    def random(rows: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal((rows, _WIDTH)))

    ids = torch.tensor([(*prompt, *[THINK] * (MAX_TOKENS - 1)) for prompt in PROMPT_IDS])
    count = ids.shape[1]
    inputs = (random(int(ids.max()) + 1)[ids] + random(count)) / 2**0.5
    queries, keys, values = (inputs @ random(_WIDTH) / _WIDTH**0.5 for _ in range(3))
    back = torch.arange(count)[:, None] + 1 - torch.arange(count)
    weights = (queries @ keys.mT / _WIDTH**0.5).masked_fill(back < 1, -torch.inf).softmax(-1)
    top, columns = weights.sort(descending=True)
    distances = back.expand_as(weights).gather(-1, columns).clamp(min=1)
    pad, padding = torch.nn.functional.pad, (0, _SOURCES - count)
    hidden, *attention = (
        table[:, -MAX_TOKENS:].flatten(0, 1)
        for table in (
            inputs + weights @ values,
            torch.special.entr(weights).sum(-1),
            pad(top, padding),
            pad(distances, padding, value=1),
        )
    )
    return hidden, Attention(*attention)
