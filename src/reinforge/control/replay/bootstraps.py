"""The value [n] of the observation s' at which a target's rewards end.

The agent adds the rewards and the discount, so every part treats endings and time limits alike.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from reinforge.config.settings.base import Count
from reinforge.control.heads import noise_like
from reinforge.control.replay.critics import Critic
from reinforge.control.replay.inputs import ActionDist
from reinforge.core.errors import UserError

__all__ = [
    "double_greedy_value",
    "greedy_value",
    "smoothed_value",
    "soft_value",
    "state_value",
    "trailing_policy_value",
]

Size = Annotated[float, Field(ge=0)]


def greedy_value(target_critic: Critic, every_action: Tensor | None) -> Tensor:
    """max_a Q'(s', a), where Q' is the target network."""
    if every_action is None:
        raise UserError("greedy_value needs discrete actions. Choose another replay.bootstrap.")
    return target_critic(every_action).amin(0).amax(0)


def double_greedy_value(target_critic: Critic, next_policy: ActionDist) -> Tensor:
    """Q'(s', argmax_a Q(s', a)): one network chooses and the other values (arXiv:1509.06461)."""
    return target_critic(next_policy.mode).amin(0)


def soft_value(
    target_critic: Critic,
    next_policy: ActionDist,
    temperature: Tensor,
    members: int,
    generator: Generator,
    *,
    entropy: bool = True,
    subset: Count | None = None,
) -> Tensor:
    """min_i Q'_i(s', a') - temperature * log pi(a' | s'), with a' drawn from the policy.

    Without `entropy` the last term is left out. `subset` critics are drawn for each minibatch.
    """
    chosen = None
    if subset is not None:
        if subset > members:
            raise UserError(
                f"replay.bootstrap.subset = {subset} is more than replay.critics = {members}. "
                "Lower the one or raise the other."
            )
        chosen = torch.randperm(members, generator=generator, device=generator.device)[:subset]
    action, log_prob = next_policy.drawn
    value = target_critic(action, chosen).amin(0)
    return value - temperature * log_prob if entropy else value


def trailing_policy_value(target_critic: Critic, target_policy: ActionDist) -> Tensor:
    """min_i Q'_i(s', a'), with a' drawn from the target policy."""
    return target_critic(target_policy.sample()).amin(0)


def smoothed_value(
    target_critic: Critic,
    target_policy: ActionDist,
    next_action: Tensor,
    has_next_action: Tensor,
    generator: Generator,
    *,
    noise: Size = 0.2,
    clip: Size = 0.5,
    penalty: Size = 0.0,
) -> Tensor:
    """min_i Q'_i(s', a') - penalty * |a' - the recorded next action|^2.

    a' is the target policy's action plus clipped normal noise, kept within the bounds. Where an
    episode was cut short there is no recorded action, and no penalty.
    """
    mode = target_policy.mode
    action = (mode + (noise * noise_like(mode, generator)).clamp(-clip, clip)).clamp(-1, 1)
    value = target_critic(action).amin(0)
    if not penalty:
        return value
    return value - penalty * has_next_action * (action - next_action).square().sum(-1)


def state_value(next_value: Tensor) -> Tensor:
    """V(s'), so that the critics never have to value an action that is outside the data."""
    return next_value
