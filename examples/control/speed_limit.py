"""An environment with a cost.

reinforge control train --recipe ppo_lagrangian --env examples/control/speed_limit.py:Road \
    --set constraint.limit=10
"""

import gymnasium
import numpy as np


class Road(gymnasium.Env):
    """A car earns its speed for 50 steps. Each step above the speed limit costs 1."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, speed_limit=0.5):
        self.speed_limit = speed_limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.time = self.np_random.uniform(0, 0.2), 0
        return self._observation(), {}

    def step(self, action):
        self.speed += 0.2 * (float(action[0]) - self.speed)
        self.time += 1
        cost = float(self.speed > self.speed_limit)
        return self._observation(), self.speed, self.time == 50, False, {"cost": cost}

    def _observation(self):
        return np.array([self.speed, self.time / 50], np.float32)
