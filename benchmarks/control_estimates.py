"""Fitted Q beside the true returns of four policies, from a recording of mixed quality.

    python benchmarks/control_estimates.py

The policies are written by hand, so that nothing has to be trained.
"""

import gymnasium
import numpy as np

from reinforge.control.datasets.dataset import Dataset
from reinforge.control.evaluation.actors import Actor, Choose, actor_for
from reinforge.control.evaluation.estimates import estimate_actors
from reinforge.control.evaluation.single_episode import play_episode

EPISODES = 30  # of each policy


def swing_up(gain: float) -> Choose:
    def choose(seen: np.ndarray) -> np.ndarray:
        cos, sin, speed = seen.T
        hold, pump = -10 * np.arctan2(sin, cos) - 2 * speed, 15 * (1 - cos) - speed**2 / 2
        return gain * np.where(cos > 0.85, hold, pump * np.sign(speed)).clip(-2, 2)[:, None]

    return choose


def lean(*weights: float) -> Choose:
    return lambda seen: (seen @ np.array(weights) > 0).astype(int)


# The policies that record, each with its noise, and those that are judged.
CASES = {
    "CartPole-v1": (
        [(lean(0.1, 0.3, 3, 1), 0.5), (lean(0, 0, 0, 1), 0.3), (None, 0.0)],
        [lean(0.1, 0.3, 3, 1), lean(0, 0, 0, 1), lean(0, 0, 1, 0), lean(0, 1, 0, 0)],
    ),
    "Pendulum-v1": (
        [(swing_up(1), 0.3), (swing_up(0.4), 0.5), (None, 0.0)],
        [swing_up(gain) for gain in (1, 0.5, 0.2, 0)],
    ),
}


def played(env: gymnasium.Env, actor: Actor, first_seed: int) -> Dataset:
    return Dataset.joined([play_episode(env, actor, first_seed + i) for i in range(EPISODES)])


if __name__ == "__main__":
    for name, (recording, judged) in CASES.items():
        env = gymnasium.make(name)
        noisy = [actor_for(choose, env.action_space, noise) for choose, noise in recording]
        data = Dataset.joined([played(env, actor, 100 * i) for i, actor in enumerate(noisy, 1)])
        actors = {
            str(i): actor_for(choose, env.action_space, 0.0) for i, choose in enumerate(judged)
        }
        found = estimate_actors(data, actors, 1.0, env.spec.max_episode_steps)
        print(f"{name}: {len(data):,} recorded steps, mean return {found.behaviour:.0f}")
        for key, own in found.policies.items():
            true = played(env, actors[key], 0).returns().mean()
            print(f"  true {true:.0f}, fitted Q {own.fitted_q:.0f}", flush=True)
