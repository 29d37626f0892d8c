"""A data set in the form in which an agent learns from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from reinforge.config.settings.control_data import ControlDataSettings
from reinforge.control.datasets.reading import read_dataset, spaces_of
from reinforge.control.records import Transitions
from reinforge.control.spaces import DiscreteActions, Field, Spaces, describe_spaces


@dataclass(frozen=True)
class Data:
    spaces: Spaces
    transitions: Transitions  # in the order of their episodes, with every end marked
    fingerprint: str


def load_data(settings: ControlDataSettings, described: Spaces | None) -> Data:
    """Without an environment's spaces, those of the data set serve."""
    described = described or describe_spaces(*spaces_of(settings.source))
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
    return Data(described, transitions, dataset.fingerprint)


def as_gymnasium(described: Spaces) -> tuple[Space, Space]:
    """The observation and action spaces that it describes. Observations have lost their bounds."""
    observation, action = _nested(described.observation.fields), described.action
    if isinstance(action, DiscreteActions):
        return observation, spaces.Discrete(action.size, start=action.start)
    low, high = (np.array(e, np.float32).reshape(action.shape) for e in (action.low, action.high))
    return observation, spaces.Box(low, high)


def _nested(fields: tuple[Field, ...], depth: int = 0) -> Space:
    if len(fields[0].path) == depth:
        return _space(fields[0])
    parts: dict[Any, Space] = {
        key: _nested(tuple(field for field in fields if field.path[depth] == key), depth + 1)
        for key in dict.fromkeys(field.path[depth] for field in fields)
    }
    is_tuple = isinstance(fields[0].path[depth], int)
    return spaces.Tuple(parts.values()) if is_tuple else spaces.Dict(parts)


def _space(field: Field) -> Space:
    if field.kind == "image":
        return spaces.Box(0, 255, field.shape, np.uint8)
    if field.kind == "vector":
        return spaces.Box(-np.inf, np.inf, field.shape)
    if not field.shape:
        return spaces.Discrete(field.counts[0], start=field.starts[0])
    counts, starts = (np.reshape(values, field.shape) for values in (field.counts, field.starts))
    return spaces.MultiDiscrete(counts, start=starts)
