"""What the parts of an update may name. Each is computed when it is first asked for."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from reinforge.control.heads import Head
from reinforge.control.replay.buffer import Minibatch
from reinforge.control.replay.critics import Critic
from reinforge.control.replay.networks import Networks
from reinforge.control.spaces import DiscreteActions


@dataclass
class ActionDist:
    """A policy at some observations."""

    head: Head
    outputs: Tensor
    generator: Generator

    @property
    def mode(self) -> Tensor:
        return self.head.mode(self.outputs)

    @cached_property
    def drawn(self) -> tuple[Tensor, Tensor]:
        """An action at each and its log-probability: the same draw for every part."""
        return self.head.draw(self.outputs, self.generator)

    def sample(self) -> Tensor:
        return self.head.sample(self.outputs, self.generator)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.head.log_prob(self.outputs, action)

    def repeated(self, count: int) -> "ActionDist":
        """For [count, n] actions, without gradients."""
        return ActionDist(self.head, self.outputs.detach().expand(count, -1, -1), self.generator)


class Inputs:
    """`policy`, `critic`, `q` and `value` carry gradients, whichever part asks first."""

    def __init__(self, batch: Minibatch, networks: Networks, generator: Generator) -> None:
        self._batch, self._networks, self.generator = batch, networks, generator
        self.target: Tensor | None = None  # reward + discount * bootstrap

    def __call__(self, name: str) -> Any:
        return getattr(self._batch if name in _RECORDED else self, name)

    def forget_critics(self) -> None:
        """Call this after the critics' update, so that their outputs are computed again."""
        for name in ("critic", "q", "value"):
            vars(self).pop(name, None)

    @cached_property
    @torch.enable_grad()
    def policy(self) -> ActionDist:
        return self._choice(self._networks.policy, self._batch.observation)

    @cached_property
    @torch.no_grad()
    def next_policy(self) -> ActionDist:
        return self._choice(self._networks.policy, self._batch.next_observation)

    @cached_property
    def target_policy(self) -> ActionDist:
        """The target policy, at the next observations."""
        return self._choice(self._networks.targets["policy"].network, self._batch.next_observation)

    @cached_property
    @torch.enable_grad()
    def critic(self) -> Critic:
        return self._networks.critics["q"](self._batch.observation)

    @cached_property
    def target_critic(self) -> Critic:
        """The target critics, at the next observations."""
        return self._networks.targets["q"].network(self._batch.next_observation)

    @cached_property
    @torch.enable_grad()
    def q(self) -> Tensor:
        """[members, n], of the actions taken."""
        return self.critic(self._batch.action)

    @cached_property
    def trailing_q(self) -> Tensor:
        """[members, n]: the target critics' values of the actions taken."""
        return self._networks.targets["q"].network(self._batch.observation)(self._batch.action)

    @cached_property
    @torch.enable_grad()
    def value(self) -> Tensor:
        return self._networks.critics["value"](self._batch.observation)

    @cached_property
    @torch.no_grad()
    def next_value(self) -> Tensor:
        return self._networks.critics["value"](self._batch.next_observation)

    @cached_property
    def temperature(self) -> Tensor:
        return self._networks.temperature["log"].detach().exp()

    @property
    def members(self) -> int:
        return self._networks.members

    @cached_property
    def every_action(self) -> Tensor | None:
        """[actions, n] if they are discrete."""
        actions, reward = self._networks.policy.spaces.action, self._batch.reward
        if not isinstance(actions, DiscreteActions):
            return None
        return torch.arange(actions.size, device=reward.device)[:, None].expand(-1, len(reward))

    def _choice(self, policy: Any, observation: Tensor) -> ActionDist:
        return ActionDist(policy.head, policy.outputs(observation), self.generator)


_RECORDED = frozenset(field.name for field in fields(Minibatch))
OFFERED = _RECORDED | {
    *(name for name, attr in vars(Inputs).items() if isinstance(attr, cached_property | property)),
    "generator",
    "state",
}
