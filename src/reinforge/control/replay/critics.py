"""Networks that value observations and actions, and their target networks."""

import copy
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.control.networks import MLP, Encoder
from reinforge.control.policy import Policy


class Critic(Protocol):
    """Q at a minibatch's observations."""

    def __call__(self, action: Tensor, members: slice | Tensor | None = None) -> Tensor:
        """[members, n] for an action at each, or [members, k, n] for k at each."""


class _ValueNetwork(nn.Module):
    """An ensemble of the policy's shape, over observations as the policy normalises them."""

    def __init__(self, policy: Policy, extra_inputs: int, members: int, layer_norm: bool) -> None:
        super().__init__()
        network = policy.policy_spec.network
        self.normalizer = policy.normalizer
        self.encoder = Encoder(policy.spaces.observation, network.image_features)
        inputs = self.encoder.size + extra_inputs
        self.mlp = MLP.of(network, inputs, 1, members=members, layer_norm=layer_norm)

    def features(self, observation: Tensor) -> Tensor:
        return self.encoder(self.normalizer(observation))


class StateValue(_ValueNetwork):
    def __init__(self, policy: Policy, layer_norm: bool) -> None:
        super().__init__(policy, 0, 1, layer_norm)

    def forward(self, observation: Tensor) -> Tensor:
        return self.mlp(self.features(observation)).reshape(-1)


class QEnsemble(_ValueNetwork):
    """Critics that take the action as an input. They share one encoder of images."""

    def __init__(self, policy: Policy, members: int, layer_norm: bool) -> None:
        super().__init__(policy, policy.spaces.action.size, members, layer_norm)
        self._actions = policy.spaces.action.size

    def forward(self, observation: Tensor) -> Critic:
        features = self.features(observation)

        def critic(action: Tensor, members: slice | Tensor | None = None) -> Tensor:
            if not action.is_floating_point():
                action = functional.one_hot(action, self._actions).float()
            if action.ndim == 2:
                return self.mlp(torch.cat([features, action], 1), members).squeeze(2)
            shape = action.shape[:-1]
            inputs = torch.cat([features.expand(*shape, -1), action], -1).flatten(0, -2)
            return self.mlp(inputs, members).reshape(-1, *shape)

        return critic


class PolicyValues(nn.Module):
    """A greedy policy's outputs, as an ensemble of one."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensor) -> Critic:
        values = self.policy.outputs(observation).T

        def critic(action: Tensor, members: slice | Tensor | None = None) -> Tensor:
            return values.gather(0, action.reshape(-1, values.shape[1])).view(1, *action.shape)

        return critic


class TargetNetwork:
    """A slowly updated copy of a network, which shares the original's normaliser."""

    def __init__(self, online: nn.Module, normalizer: nn.Module) -> None:
        self.network = copy.deepcopy(online, {id(normalizer): normalizer}).requires_grad_(False)
        self._target: list[Tensor] = list(self.network.parameters())
        self._online: list[Tensor] = list(online.parameters())

    @torch.no_grad()
    def soft_update(self, rate: float) -> None:
        torch._foreach_lerp_(self._target, self._online, rate)
