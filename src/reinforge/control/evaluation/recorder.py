"""`control record`: policies' episodes as a Minari set."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.config.resolve import Overrides, flag_layers, validate
from reinforge.config.settings import PartSpec
from reinforge.config.tables import merge
from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.minari_sets import check_free, require_minari, write_dataset
from reinforge.control.datasets.validation import validated
from reinforge.control.envs.factory import factory_of, make_env
from reinforge.control.evaluation.actors import Actor, actor_for
from reinforge.control.evaluation.candidates import (
    RANDOM,
    Candidate,
    Checkpoints,
    Names,
    candidates,
)
from reinforge.control.evaluation.single_episode import play_episode, record_video, time_limit
from reinforge.control.saved_runs import settings_of
from reinforge.control.spaces import describe_spaces
from reinforge.core.errors import UserError

BEHAVIOURS = "behaviours"  # in a set's metadata
_WITHOUT_NOISE = 10  # episodes, which are scored and not kept


@dataclass(frozen=True)
class Behaviour:
    """One policy's share of a set."""

    policy: str
    noise: float | None  # none for the random policy
    episodes: int
    steps: int
    mean_return: float
    mean_return_without_noise: float | None


def record(
    policies: Names,
    out: str | os.PathLike[str],
    *,
    episodes: int = 100,
    noise: float | Sequence[float] = 0.0,
    checkpoint: Checkpoints = "last",
    env: Any = None,
    seed: int = 0,
    videos: bool = False,
    set: Overrides = None,
) -> list[Behaviour]:
    """Save policies' episodes as a Minari data set, as `reinforge control record` does.

    :param policies: One or more run folders. The name "random" is the uniform policy.
    :param out: The data set's folder, which must be new or empty.
    :param episodes: The total, which is divided evenly among the policies and levels of noise.
    :param noise: One or more levels from 0 to 1. For discrete actions, it is the chance of a
        random action. For continuous ones, it is the deviation as a share of half their range.
    :param checkpoint: "last", "best", "all", a checkpoint's number, or a list of these.
    :param env: The environment, given as for `train`. The default is the first run's.
    :param seed: The seed from which every random choice derives.
    :param videos: Whether to save a GIF of each episode too, in the folder's videos/.
    :param set: Arguments of the environment, such as `{"env.g": 9.8}`.
    :return: For each policy and level of noise, its `episodes`, `steps` and `mean_return`.
    """
    folder, levels = Path(out).expanduser(), np.ravel(noise).tolist()
    require_minari()
    check_free(folder)
    if seed < 0:
        raise UserError(f"--seed {seed}: give a whole number from 0.")
    found, has_random = candidates(policies, checkpoint)
    spec, generator = _environment(found, env, set), np.random.default_rng(seed)
    with contextlib.closing(make_env(spec)) as live_env:
        spaces = live_env.observation_space, live_env.action_space
        described = describe_spaces(*spaces)
        for candidate in found:
            candidate.policy.fit_to(described, "the environment", candidate.name)
        plan: list[tuple[Candidate | None, float]] = [(c, n) for c in found for n in levels]
        plan += [(None, 0.0)] * has_random
        actors = [actor_for(c.choose if c else None, spaces[1], level) for c, level in plan]
        if episodes < len(plan):
            raise UserError(f"--episodes {episodes} cannot cover {len(plan)} policies. Raise it.")

        def played(actor: Actor, seeds: np.ndarray) -> Dataset:
            parts = [play_episode(live_env, actor, seed) for seed in seeds.tolist()]
            return validated(Dataset.joined(parts), "The recording", *spaces)

        shares = np.array_split(generator.integers(2**31, size=episodes), len(plan))
        parts = list(map(played, actors, shares))
        by_plan = list(zip(plan, parts, strict=True))
        noiseless = {c.name: part for (c, level), part in by_plan if c and not level}
        for candidate in (c for c in found if c.name not in noiseless):
            actor = actor_for(candidate.choose, live_env.action_space, 0.0)
            noiseless[candidate.name] = played(actor, shares[0][:_WITHOUT_NOISE])
        registered, limit = None if factory_of(spec) else live_env.spec, time_limit(live_env)
    behaviours = [
        Behaviour(
            Path(c.name).name if c else RANDOM,
            level if c else None,
            len(part.episodes),
            len(part),
            float(part.returns().mean()),
            float(noiseless[c.name].returns().mean()) if c else None,
        )
        for (c, level), part in by_plan
    ]
    about = {BEHAVIOURS: list(map(asdict, behaviours)), "max_episode_steps": limit}
    write_dataset(Dataset.joined(parts), folder, *spaces, registered, about)
    if videos:
        starts = [(a, start) for a, seeds in zip(actors, shares, strict=True) for start in seeds]
        for number, (actor, start) in enumerate(starts):
            record_video(spec, actor, int(start), folder / "videos" / f"episode-{number}.gif")
    return behaviours


def _environment(found: Sequence[Candidate], env: Any, overrides: Overrides) -> PartSpec:
    spec = settings_of(found[0].run).env if found and found[0].run.exists else None
    tables = {"env": {"name": spec.name, **spec.options}} if spec else {}
    for layer in flag_layers({"env": env}, overrides):
        if (key := min(layer.keys() - {"env"}, default=None)) is not None:
            raise UserError(f"--set {key}: only the environment can be set here, as in env.g=9.8.")
        tables = merge(tables, layer)
    if "name" not in tables.get("env", {}):
        raise UserError("There is no environment to record in. Give --env.")
    return validate(PartSpec, tables["env"], ("env",))
