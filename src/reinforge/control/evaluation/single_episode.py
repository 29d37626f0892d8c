"""One episode of a plain environment, kept step by step or as a video."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from reinforge.config.settings import PartSpec
from reinforge.control.datasets.dataset import Dataset, concatenate, map_arrays
from reinforge.control.envs.errors import raise_env_error
from reinforge.control.evaluation.actors import Actor
from reinforge.control.evaluation.video import VideoWriter

_LONGEST = 10_000  # steps of an episode that has no limit of its own


def time_limit(env: Any) -> int | None:
    name = "_max_episode_steps"  # of Gymnasium's TimeLimit, which a factory may use without a spec
    return int(env.get_wrapper_attr(name)) if env.has_wrapper_attr(name) else None


def play_episode(
    env: Any, actor: Actor, seed: int, watch: Callable[[], None] | None = None
) -> Dataset:
    """The seed decides the noise too, so an episode can be played again."""

    def batch_of(observation: Any) -> Any:  # a copy: the environment may write to its array again
        return map_arrays(lambda value: np.array([value]), observation)

    generator, actions, rewards = np.random.default_rng([seed, 1]), [], []
    try:
        seen = [batch_of(env.reset(seed=seed)[0])]
        for _ in range(time_limit(env) or _LONGEST):
            if watch:
                watch()
            actions.append(action := actor.act(seen[-1], generator).astype(env.action_space.dtype))
            move = int(action[0]) if isinstance(env.action_space, Discrete) else np.array(action[0])
            observation, reward, terminated, truncated, _ = env.step(move)
            seen.append(batch_of(observation))
            rewards.append(np.asarray(reward, float).item())
            if terminated or truncated:
                break
    except Exception as error:
        raise_env_error(error)
    taken, observations = np.concatenate(actions), concatenate(seen)
    log_probs = actor.log_probs(concatenate(seen[:-1]), taken)
    return Dataset.of_episode(observations, taken, np.array(rewards), bool(terminated), log_probs)


def record_video(spec: PartSpec, actor: Actor, seed: int, path: Path) -> Dataset:
    with contextlib.closing(VideoWriter(spec, path)) as writer:
        episode = play_episode(writer.env, actor, seed, writer.add_frame)
        writer.save()
    return episode
