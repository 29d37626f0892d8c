"""Families of environments: a grid of parameters, and the environment at each of its points."""

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from reinforge.config.settings import PartSpec
from reinforge.config.settings.control import ControlSettings
from reinforge.config.tables import parse_override
from reinforge.control.envs.factory import factory_of, make_env
from reinforge.core.errors import UserError, suggest

Point = dict[str, Any]
Vary = Mapping[str, Sequence[Any]] | Iterable[str]

_STEPS, _MOST_POINTS = 5, 10_000
_RANGE = re.compile(r"([^:]+):([^:]+)(?::(\d+))?")
_FORM = "Write NAME=LOW:HIGH, NAME=LOW:HIGH:COUNT or NAME=A,B,C."


def grid_of(vary: Vary) -> list[Point]:
    """Every combination of the values."""
    texts = [vary] if isinstance(vary, str) else vary
    pairs = list(texts.items() if isinstance(texts, Mapping) else map(_parsed, texts))
    if len(values := dict(pairs)) < len(pairs):
        raise UserError("--vary names a parameter twice. Give all its values at once.")
    if not 0 < (count := math.prod(map(len, values.values()))) <= _MOST_POINTS:
        raise UserError(f"--vary gives {count:,} combinations. Give from 1 to {_MOST_POINTS:,}.")
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def _parsed(text: str) -> tuple[str, list[Any]]:
    name, _, given = (part.strip() for part in text.partition("="))
    if not name or not all(map(str.strip, given.split(","))):
        raise UserError(f"--vary {text}: {_FORM}")
    if not (match := _RANGE.fullmatch(given)):
        return name, [_value(word) for word in given.split(",")]
    low, high, count = _value(match[1]), _value(match[2]), int(match[3] or _STEPS)
    is_numeric = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
    if not is_numeric or not 2 <= count <= _MOST_POINTS:
        raise UserError(f"--vary {text}: a range has two numbers, and a count from 2. {_FORM}")
    values = [float(f"{value:.12g}") for value in np.linspace(low, high, count)]
    is_whole = type(low) is type(high) is int and all(value.is_integer() for value in values)
    return name, list(map(int, values)) if is_whole else values


def _value(word: str) -> Any:
    return parse_override(f"value={word.strip()}")["value"]


def varied(settings: ControlSettings, point: Point) -> ControlSettings:
    """A parameter is an argument of the environment if it has one so named, else an attribute."""
    spec = settings.env
    assert spec is not None
    taken = {*_arguments_of(spec), *spec.options, "max_episode_steps"}
    arguments = {name: value for name, value in point.items() if name in taken}
    attributes = {name: value for name, value in point.items() if name not in taken}
    changed = PartSpec(name=spec.name, **spec.options | arguments)
    if not attributes:
        return settings.model_copy(update={"env": changed})

    def environment() -> gymnasium.Env:
        env = make_env(changed)
        for name in attributes:
            _place(env, name, taken)
        return _WithAttributes(env, attributes)

    control = settings.control.model_copy(update={"vector": "loop"})
    return settings.model_copy(update={"env": PartSpec(name=environment), "control": control})


def _arguments_of(spec: PartSpec) -> Iterable[str]:
    if factory := factory_of(spec):
        return inspect.signature(factory.function).parameters
    with contextlib.closing(make_env(spec)) as env:
        return inspect.signature(type(env.unwrapped)).parameters


class _WithAttributes(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, attributes: Point) -> None:
        super().__init__(env)
        self._attributes = attributes

    def reset(self, **arguments: Any) -> Any:
        self._set()
        first = self.env.reset(**arguments)
        self._set()  # a reset may draw its own
        return first

    def _set(self) -> None:
        for name, value in self._attributes.items():
            owner, key = _place(self.env, name)
            if isinstance(key, str):
                setattr(owner, key, value)
            else:
                owner[key] = value
        inner: Any = self.env.unwrapped
        if type(inner).__name__ == "CartPoleEnv":  # it works these out only once
            inner.total_mass = inner.masspole + inner.masscart
            inner.polemass_length = inner.masspole * inner.length


def _place(env: Any, name: str, arguments: Iterable[str] = ()) -> tuple[Any, str | int]:
    """What holds a dotted name's value, such as `model.body_mass.1`, and its key there."""
    value = env.unwrapped
    for word in name.split("."):
        owner = value
        if word.isdecimal() and hasattr(owner, "__setitem__") and int(word) < len(owner):
            key: str | int = int(word)
            value = owner[key]
        elif hasattr(owner, word):
            key, value = word, getattr(owner, word)
        else:
            attributes = getattr(owner, "__dict__", {}).items()
            numeric = [k for k, x in attributes if isinstance(x, int | float)]
            known = {*arguments, *numeric} if numeric else dir(owner)
            raise UserError(
                f"--vary {name}: the environment has no argument or attribute {word!r}. "
                f"{suggest(word, (k for k in known if not k.startswith('_'))):.400}"
            )
    return owner, key
