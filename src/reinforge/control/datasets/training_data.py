"""A data set in the form in which an agent learns from it."""

from dataclasses import dataclass

import torch

from reinforge.config.settings.control import ControlDataSettings
from reinforge.control.datasets.sources import read_dataset, spaces_of
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import Spaces, as_gymnasium


@dataclass(frozen=True)
class TrainingData:
    spaces: Spaces
    transitions: Transitions  # in the order of their episodes, with every end marked
    fingerprint: str


def load_data(settings: ControlDataSettings, described: Spaces | None) -> TrainingData:
    """Without an environment's spaces, those of the data set serve."""
    described = described or spaces_of(settings.source)
    dataset = read_dataset(settings.source, *as_gymnasium(described))
    transitions = Transitions(
        observation=described.observation.pack(dataset.observations),
        action=described.action.from_env(torch.from_numpy(dataset.actions)),
        reward=torch.from_numpy(dataset.rewards),
        next_observation=described.observation.pack(dataset.next_observations),
        terminated=torch.from_numpy(dataset.terminated),
        truncated=torch.from_numpy(dataset.ended & ~dataset.terminated),
        valid=torch.ones(len(dataset), dtype=torch.bool),
    )
    return TrainingData(described, transitions, dataset.fingerprint)
