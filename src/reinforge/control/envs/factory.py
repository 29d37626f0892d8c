"""From the `env` setting to environments."""

import copy
import functools
import inspect
import os
import signal
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch

from reinforge.config.lookup import file_of, find, label_of
from reinforge.config.parts import Part
from reinforge.config.settings import PartSpec
from reinforge.config.settings.control import Vector
from reinforge.control.envs.sequential import SequentialEnvs
from reinforge.control.envs.vector import VectorEnvs
from reinforge.control.protocols import Envs
from reinforge.core.errors import ReinforgeError, UserError, suggest
from reinforge.core.extras import require_extra


def factory_of(spec: PartSpec) -> Part | None:
    """The user's function or class, unless `spec` names an id, as `Ant-v5` or `module:Own-v0`."""
    name = spec.name
    if isinstance(name, str) and not (file_of(name) or name.endswith(".py")):
        if ":" not in name or not label_of(name).isidentifier():
            return None
    elif isinstance(name, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise UserError(
            "env is an environment, but several are needed. Pass a function that makes one."
        )
    return Part("env", name, find(name, {}, "env"), (), spec.options)


def make_env(spec: PartSpec, **arguments: Any) -> Any:
    """One plain environment, with further arguments such as `render_mode`."""
    env = _make(spec, 1, arguments)
    if _is_vector(env):
        env.close()
        name = label_of(spec.name)
        raise UserError(f"{name} makes a vector environment, but this needs a plain one.")
    return env


def open_envs(
    spec: PartSpec, count: int, vector: Vector = "loop", device: torch.device | str = "cpu"
) -> Envs:
    """`count` environments, unless a factory makes a vector of its own size."""
    device = torch.device(device)
    if vector in ("native", "envpool"):
        if factory_of(spec):
            raise UserError(
                f"control.vector = {vector!r} takes an id. Remove it, and let the factory name "
                "`num_envs` and return the vector environment itself."
            )
        if vector == "envpool":
            pool = functools.partial(_pool, spec, count)
            return VectorEnvs(pool(0), device, pool)
        make = functools.partial(gymnasium.make_vec, spec.name, count, "vector_entry_point")
        return VectorEnvs(_call_factory(spec, make, spec.options), device)
    first = _make(spec, count, {})
    if _is_vector(first):
        if vector == "processes":
            raise UserError(f"{label_of(spec.name)} makes its own vector. Remove control.vector.")
        if isinstance(inner := getattr(first, "unwrapped", None), gymnasium.vector.SyncVectorEnv):
            inner.envs = [_VectorSafe(env) for env in inner.envs]
        return VectorEnvs(first, device)
    if vector == "processes":
        first.close()
        workers = [functools.partial(_worker_env, spec, os.getpid())] * count
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        return VectorEnvs(gymnasium.vector.AsyncVectorEnv(workers, autoreset_mode=mode), device)
    envs = [first, *(make_env(spec) for _ in range(count - 1))]
    if len({id(env.unwrapped) for env in envs}) < count:
        raise UserError(
            f"{label_of(spec.name)} returns the same environment each time. Make a new one in each "
            "call: several are stepped side by side."
        )
    return SequentialEnvs(envs, device)


def _make(spec: PartSpec, count: int, further: dict[str, Any]) -> Any:
    arguments, factory = spec.options | further, factory_of(spec)
    if factory is None:
        return _call_factory(spec, functools.partial(gymnasium.make, spec.name), arguments)
    parameters = inspect.signature(factory.function).parameters
    if "num_envs" in parameters:
        arguments = {"num_envs": count} | arguments
    limit = None if "max_episode_steps" in parameters else arguments.pop("max_episode_steps", None)
    env = _call_factory(spec, factory.function, arguments)
    if not (_is_vector(env) or isinstance(env, gymnasium.Env)):
        raise UserError(
            f"{factory} returned {type(env).__name__}. Return a gymnasium.Env, or a vector of them."
        )
    if limit is None:
        return env
    if _is_vector(env) or type(limit) is not int or limit < 1:
        raise UserError(
            f"env.max_episode_steps = {limit!r}: give a count of steps. A factory of vector "
            "environments must name this argument itself."
        )
    return gymnasium.wrappers.TimeLimit(env, limit)


def _call_factory(spec: PartSpec, make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return make(**arguments)
    except ReinforgeError:
        raise
    except gymnasium.error.UnregisteredEnv as error:
        near = suggest(str(spec.name), gymnasium.registry)
        raise UserError(
            f"There is no environment {spec.name!r}. {near if near.startswith('Did') else error} "
            "Write package:Id-v0 for another package's environment, or file.py:factory for yours."
        ) from error
    except Exception as error:
        raise UserError(
            f"Could not make the environment {label_of(spec.name)}: {type(error).__name__}: {error}"
        ) from error


def _pool(spec: PartSpec, count: int, seed: int) -> Any:
    require_extra("control.vector", "envpool")
    import envpool

    if spec.name not in (known := envpool.list_all_envs()):
        near = suggest(spec.name, known)
        hint = near if near.startswith("Did") else "envpool.list_all_envs() names them."
        raise UserError(f"EnvPool has no environment {spec.name!r}. {hint}")
    make = functools.partial(envpool.make, spec.name, "gymnasium", num_envs=count, seed=seed)
    return _call_factory(spec, make, spec.options)


def _is_vector(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "single_observation_space"))


def _worker_env(spec: PartSpec, parent: int) -> Any:
    if os.getpid() != parent:  # Ctrl-C reaches the whole group, and the parent has yet to save
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return _VectorSafe(make_env(spec))


class _VectorSafe(gymnasium.Wrapper):
    """Guards against two habits of Gymnasium's vectors.

    They keep an episode's last observation without copying it, so a reset may overwrite it. And
    they stack an entry of `info` in the first one's type, so that after a 0, 0.5 becomes 0.
    """

    def reset(self, **options: Any) -> Any:
        seen, info = self.env.reset(**options)
        return seen, _in_floats(info)

    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            seen = copy.deepcopy(seen)
        return seen, reward, terminated, truncated, _in_floats(info)


def _in_floats(info: dict[str, Any]) -> dict[str, Any]:
    whole = int | np.integer | np.bool_
    return {key: float(value) if isinstance(value, whole) else value for key, value in info.items()}
