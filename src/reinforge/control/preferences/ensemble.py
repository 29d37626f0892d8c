"""Networks that give each step a reward, fitted so that their sums explain the comparisons."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from reinforge.config.settings.control_preferences import PreferenceSettings
from reinforge.control.networks import MLP, Encoder, Normalizer
from reinforge.control.preferences.segments import Comparisons
from reinforge.control.spaces import DiscreteActions, FactoredActions, Spaces

_GUESSES = 0.1  # the share of answers that are taken to be random
_PAIRS = 32  # in an update


class RewardEnsemble(nn.Module):
    def __init__(self, spaces: Spaces, settings: PreferenceSettings, image_features: int) -> None:
        super().__init__()
        self._actions = spaces.action
        self.normalizer = Normalizer(spaces.observation, enabled=True)
        self.encoder = Encoder(spaces.observation, image_features)
        inputs = self.encoder.size + spaces.action.size
        self.mlp = MLP(inputs, settings.hidden, 1, members=settings.members)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        """[members, n], from -1 to 1. It is not centred, as 0 is what follows a true ending."""
        if isinstance(self._actions, DiscreteActions):
            action = functional.one_hot(action, self._actions.size)
        elif isinstance(self._actions, FactoredActions):
            action = torch.cat(list(map(functional.one_hot, action.T, self._actions.counts)), 1)
        elif self._actions.is_bounded:
            action = action.clamp(-1, 1)  # as the environment took it
        features = self.encoder(self.normalizer(observation))
        return self.mlp(torch.cat([features, action], 1))[..., 0].tanh()

    def chances(self, pairs: Comparisons) -> Tensor:
        """[members, n]: that the first is preferred, by Bradley and Terry's model."""
        rewards = self(pairs.observation.flatten(0, 2), pairs.action.flatten(0, 2))
        sums = (rewards.unflatten(1, pairs.present.shape) * pairs.present).sum(-1)
        return (sums[..., 0] - sums[..., 1]).sigmoid()

    def loss(self, known: Comparisons, resample: Tensor, generator: Generator) -> Tensor:
        """On a minibatch. `resample` [n, members] is how often each member has each comparison."""
        rows = torch.randint(len(known), (_PAIRS,), generator=generator, device=resample.device)
        chances = self.chances(known[rows]) * (1 - _GUESSES) + _GUESSES / 2
        answers = known.answer[rows].expand_as(chances)
        return functional.binary_cross_entropy(chances, answers, resample[rows].T)
