"""How an agent acts while it learns. Continuous actions are then clipped to their bounds."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from reinforge.control.heads import noise_like
from reinforge.control.replay.inputs import ActionDist

__all__ = ["epsilon_greedy", "noisy_action", "sampled_action"]


Probability = Annotated[float, Field(ge=0, le=1)]


def sampled_action(policy: ActionDist) -> Tensor:
    """An action sampled from the policy."""
    return policy.sample()


def noisy_action(
    policy: ActionDist, generator: Generator, *, noise: Annotated[float, Field(ge=0)] = 0.1
) -> Tensor:
    """The likeliest action plus normal noise, in units of half the action's range."""
    mode = policy.mode
    return mode + noise * noise_like(mode, generator)


def epsilon_greedy(
    policy: ActionDist, uniform_action: Tensor, generator: Generator, *, epsilon: Probability = 0.05
) -> Tensor:
    """A uniform action with probability `epsilon`, and otherwise the likeliest."""
    mode = policy.mode
    shape = (len(mode), 1)[: mode.ndim]
    is_random = torch.rand(shape, generator=generator, device=mode.device) < epsilon
    return torch.where(is_random, uniform_action, mode)
