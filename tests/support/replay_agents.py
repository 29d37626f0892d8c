"""Replay agents without a job around them."""

import torch

from reinforge.config.resolve import resolve_control
from reinforge.config.tables import expand
from reinforge.control.observations import Field, ObservationSpace
from reinforge.control.protocols import Transitions
from reinforge.control.replay.agent import ReplayAgent
from reinforge.control.spaces import ContinuousActions, DiscreteActions, Spaces

VECTOR = ObservationSpace((Field((), "vector", (3,)),))
CONTINUOUS = Spaces(VECTOR, ContinuousActions((2,), (-1.0, -1.0), (1.0, 1.0)))
DISCRETE = Spaces(VECTOR, DiscreteActions(3))


def make_agent(recipe, spaces=CONTINUOUS, data=None, reward=None, seed=0, **settings):
    """Settings are written as in replay__n_step=3."""
    small = {"recipe": recipe, "env": "Any-v0", "network.hidden": [8, 8], "control.minibatch": 16}
    chosen = {key.replace("__", "."): value for key, value in settings.items()}
    if data is not None:
        small["data"] = "in memory"
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    resolved = resolve_control([expand(small), expand(chosen)])
    return ReplayAgent(resolved, spaces, generator, data, reward), generator


def steps(observation, action, reward, next_observation, terminated, truncated, valid=None):
    flags = [torch.as_tensor(flag, dtype=torch.bool) for flag in (terminated, truncated)]
    return Transitions(
        torch.as_tensor(observation, dtype=torch.float32),
        torch.as_tensor(action),
        torch.as_tensor(reward, dtype=torch.float32),
        torch.as_tensor(next_observation, dtype=torch.float32),
        *flags,
        torch.ones_like(flags[0]) if valid is None else torch.as_tensor(valid),
    )


def random_episodes(spaces, episodes=8, length=4, seed=0):
    """Every second one is cut short, and the others truly end."""
    generator, count = torch.Generator().manual_seed(seed), episodes * length
    seen = 1 + 2 * torch.randn(episodes, length + 1, spaces.observation.size, generator=generator)
    if isinstance(spaces.action, DiscreteActions):
        action = torch.randint(spaces.action.size, (count,), generator=generator)
    else:
        action = 1.8 * torch.rand(count, spaces.action.size, generator=generator) - 0.9
    place = (torch.arange(count) + 1) % (2 * length)
    reward = torch.randn(count, generator=generator)
    observation, following = seen[:, :-1].flatten(0, 1), seen[:, 1:].flatten(0, 1)
    return steps(observation, action, reward, following, place == 0, place == length)
