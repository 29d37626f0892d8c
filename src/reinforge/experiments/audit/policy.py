"""The audited policy: a table of logits over so few replies that expectations are finite sums.

At each of up to four tokens the policy either answers, which ends the reply, or thinks on. So a
state is a prompt and a number of thinking tokens, and the table is [prompts, depth, vocabulary].
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

WORDS = ("1", "2", "3", "4", "so ")
RIGHT, THINK = 0, 4
MAX_TOKENS = 4
OUTSIDE = -1e9  # the logit of a token that cannot be drawn, as in the learner
_PROBABILITIES = {
    "easy": [
        [0.48, 0.05, 0.04, 0.03, 0.40],
        [0.45, 0.10, 0.00, 0.00, 0.45],
        [0.50, 0.10, 0.00, 0.00, 0.40],
        [0.70, 0.00, 0.00, 0.00, 0.30],
    ],
    "medium": [
        [0.18, 0.14, 0.10, 0.08, 0.50],
        [0.25, 0.25, 0.00, 0.00, 0.50],
        [0.35, 0.20, 0.00, 0.00, 0.45],
        [0.55, 0.00, 0.00, 0.00, 0.45],
    ],
    "hard": [
        [0.04, 0.22, 0.11, 0.03, 0.60],
        [0.05, 0.35, 0.00, 0.00, 0.60],
        [0.08, 0.42, 0.00, 0.00, 0.50],
        [0.15, 0.00, 0.00, 0.00, 0.85],
    ],
}
PROMPTS = tuple(_PROBABILITIES)
PROMPT_IDS = tuple((len(WORDS), len(WORDS) + 1 + prompt) for prompt in range(len(PROMPTS)))
_TABLE = torch.tensor(list(_PROBABILITIES.values()), dtype=torch.float64)
POSSIBLE = _TABLE[0] > 0

# A reply is known by its last token, so values of replies have the table's shape too.
ENDS = POSSIBLE.clone()
ENDS[:-1, THINK] = False
LENGTH = torch.arange(1, MAX_TOKENS + 1)[:, None].expand_as(ENDS)
REWARD = (torch.arange(len(WORDS)) == RIGHT).double().expand_as(ENDS)


@dataclass(frozen=True)
class Divergence:
    """A KL term of the target, between whole replies. Reverse is KL(policy || reference)."""

    weight: float
    direction: Literal["reverse", "forward"] = "reverse"


@dataclass(frozen=True)
class TabularPolicy:
    logits: Tensor  # the parameters, before the temperature
    reference: Tensor
    temperature: float = 1.0

    def token_logprobs(self, logits: Tensor | None = None) -> Tensor:
        logits = self.logits if logits is None else logits
        return (logits / self.temperature).masked_fill(~POSSIBLE, OUTSIDE).log_softmax(-1)

    def prefix_probabilities(self, logits: Tensor | None = None) -> Tensor:
        """The chance that a reply holds this token at this depth."""
        return along_paths(self.token_logprobs(logits)).exp()

    @property
    def success(self) -> Tensor:
        """[prompts]: the expected reward."""
        return (self.prefix_probabilities() * ENDS * REWARD).sum((1, 2))

    def gradient(self, divergences: tuple[Divergence, ...] = ()) -> Tensor:
        """Of the mean over prompts of the expected reward less the divergences."""
        logits = self.logits.clone().requires_grad_()
        logprobs, reference = (
            along_paths(self.token_logprobs(table))[:, ENDS] for table in (logits, self.reference)
        )
        value = logprobs.exp() * REWARD[ENDS]
        for term in divergences:
            p, q = (logprobs, reference) if term.direction == "reverse" else (reference, logprobs)
            value = value - term.weight * p.exp() * (p - q)
        return torch.autograd.grad(value.sum(1).mean(), logits)[0]

    def advantages(self, update: Tensor) -> Tensor:
        """The A(reply), with mean 0, whose exact policy gradient is `update`, up to a constant."""
        shift = (update * POSSIBLE).sum(-1, keepdim=True) / POSSIBLE.sum(-1, keepdim=True)
        by_token = (update - shift) / self.prefix_probabilities().clamp(min=1e-300)
        return along_paths(by_token * POSSIBLE) * ENDS

    def drifted(self, drift: float) -> "TabularPolicy":
        """After training has moved it, so that the root mean square of log(p / p_old) is `drift`.

        Half of the move is towards more reward, as a clip expects, and half is arbitrary.
        """
        better = self.gradient() / self.prefix_probabilities().clamp(min=1e-300) * POSSIBLE
        noise = _arbitrary(1) * POSSIBLE
        direction = self.temperature * (better / better.norm() + noise / noise.norm())
        share = self.prefix_probabilities() / self.prefix_probabilities().sum()
        low, high, old = 0.0, 1e3, self.token_logprobs()
        for _ in range(50):
            size = (low + high) / 2
            change = self.token_logprobs(self.logits + size * direction) - old
            low, high = (size, high) if (share * change**2).sum() < drift**2 else (low, size)
        return replace(self, logits=self.logits + low * direction)


def standard_policy(temperature: float = 1.0) -> TabularPolicy:
    logits = _TABLE.where(POSSIBLE, 1.0).log()
    return TabularPolicy(logits, logits + 0.7 * _arbitrary(0), temperature)


def along_paths(by_token: Tensor) -> Tensor:
    """Each token's value plus those of the thinking tokens before it."""
    thought = by_token[..., THINK, None]
    return by_token + thought.cumsum(-2) - thought


def _arbitrary(seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(_TABLE.shape))
