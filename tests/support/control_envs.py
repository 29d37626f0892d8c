"""Environments small enough to follow on paper."""

from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


class Counter(gymnasium.Env):
    """Counts from `offset` in one array, which it returns every time. A step pays 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, ending="terminated", offset=0.0, bad=None, bad_at=0):
        self.length, self.ending, self.offset = length, ending, offset
        self.bad, self.bad_at, self.total = bad, bad_at, 0
        self.array = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.array[0] = 0, self.offset
        return self.array, {"cost": 100}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.total = self.time + 1, self.total + 1
        self.array += 1
        bad, over = self.total == self.bad_at and self.bad, self.time == self.length
        if bad == "raises":
            raise OSError("the arm is stuck")
        if bad == "observation":
            self.array[0] = np.nan
        ends = over and self.ending != "truncated", over and self.ending != "terminated"
        info = {"cost": 0.5 if over else 0}
        return self.array, np.inf if bad == "reward" else 1.0, *ends, info


def counters(num_envs, mode, lengths=None, ending="terminated"):
    makers = [lambda n=n: Counter(n, ending) for n in lengths or [2] * num_envs]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode[mode])


class TensorCounters(VectorEnv):
    """The same in tensors, which it also reuses. It takes nothing but tensors."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs, lengths=None, ending="terminated", final=True, device="cpu"):
        self.num_envs, self.ending, self.final = num_envs, ending, final
        self.lengths = torch.tensor(lengths or [2] * num_envs, device=device)
        self.counts = torch.zeros(num_envs, 1, device=device)

    def reset(self, *, seed=None, options=None):
        return self.counts.zero_(), {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.device == self.counts.device
        over = self.counts.add_(1)[:, 0] == self.lengths
        info = {"cost": 0.5 * over} | ({"final_obs": self.counts.clone()} if self.final else {})
        self.counts[over] = 0
        ends = over & (self.ending != "truncated"), over & (self.ending != "terminated")
        return self.counts, torch.ones_like(self.counts[:, 0]), *ends, info


class Target(gymnasium.Env):
    """One step, which pays for being near 6, or near 18. It refuses what is outside its space."""

    observation_space = spaces.Discrete(1)

    def __init__(self, discrete=False):
        self.aim = 6 if discrete else 18
        self.action_space = spaces.Discrete(2, start=5) if discrete else spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, -abs(np.sum(action) - self.aim), True, False, {}


class Dials(gymnasium.Env):
    """One step, which pays for each dial that is set as the observation, 1 or 2, asks."""

    observation_space = spaces.Discrete(2, start=1)

    def __init__(self, binary=False):
        dials = spaces.MultiDiscrete([3, 2], start=[-1, 5])
        self.action_space = spaces.MultiBinary((2, 1)) if binary else dials
        self.asked = {1: [[0], [1]], 2: [[1], [1]]} if binary else {1: [-1, 6], 2: [1, 5]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = int(self.np_random.integers(1, 3))
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.seen, float((action == self.asked[self.seen]).sum()), True, False, {}


class Lamp(gymnasium.Env):
    """One step. A picture shows the lit side, and a large number says whether to choose it."""

    action_space = spaces.Discrete(2)

    def __init__(self, with_rule=True):
        self.with_rule, picture = with_rule, spaces.Box(0, 255, (8, 8, 3), np.uint8)
        both = spaces.Dict({"picture": picture, "rule": spaces.Box(1000, 1001, (1,))})
        self.observation_space = both if with_rule else picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        side, rule = self.np_random.integers(2, size=2)
        picture = np.zeros((8, 8, 3), np.uint8)
        picture[:, 4 * side : 4 * side + 4] = 255
        both = {"picture": picture, "rule": np.float32([1000 + rule])}
        self.right, self.seen = (side ^ rule, both) if self.with_rule else (side, picture)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.right), True, False, {}


class Toll(gymnasium.Env):
    """One step. The second road pays 1 and costs 1; the first does neither."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {"cost": action}


def odd_spaces(observation=False):
    env = Counter()
    if observation:
        env.observation_space = spaces.Dict({"note": spaces.Text(5)})
    else:
        env.action_space = spaces.Box(0, 3, (2,), int)
    return env
