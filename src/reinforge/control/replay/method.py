"""The parts that a replay recipe names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from reinforge.config.parts import Part, checked
from reinforge.config.schedules import Schedule
from reinforge.config.settings.base import PartSpec
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.config.slots import SLOTS
from reinforge.control.heads import HEADS
from reinforge.control.replay.inputs import OFFERED
from reinforge.control.spaces import DiscreteActions, Spaces
from reinforge.core.errors import UserError, suggest


@dataclass(frozen=True)
class Term:
    metric: str
    part: Part
    weight: float | Schedule


@dataclass(frozen=True)
class Method:
    head: str
    explore: Part
    bootstrap: Part | None
    critic_terms: tuple[Term, ...]
    actor_terms: tuple[Term, ...]

    @property
    def learning_parts(self) -> list[Part]:
        terms = [term.part for term in self.critic_terms + self.actor_terms]
        return [self.bootstrap, *terms] if self.bootstrap else terms

    @property
    def named(self) -> set[str]:
        """The inputs of an update that some part reads."""
        return {name for part in self.learning_parts for name in part.inputs}


def load_method(replay: ReplaySettings, spaces: Spaces) -> Method:
    bootstrap = replay.bootstrap
    return Method(
        _fitting_head(replay.policy, spaces),
        SLOTS["replay.explore"].load(replay.explore),
        SLOTS["replay.bootstrap"].load(bootstrap, more=OFFERED) if bootstrap else None,
        _terms("critic", replay.critic_terms),
        _terms("actor", replay.actor_terms),
    )


def _fitting_head(names: list[str], spaces: Spaces) -> str:
    """The first head that fits the actions. Failing that, the first, which `Policy` refuses."""
    if (name := next((name for name in names if name not in HEADS), None)) is not None:
        raise UserError(f"replay.policy: there is no kind named {name!r}. {suggest(name, HEADS)}")
    actions = spaces.action
    is_discrete = isinstance(actions, DiscreteActions)
    is_bounded = isinstance(actions, DiscreteActions) or actions.is_bounded
    alike = [name for name in names if HEADS[name].is_discrete == is_discrete]
    return [*(name for name in alike if is_bounded or not HEADS[name].is_squashed), *names][0]


def _terms(role: str, specs: Mapping[str, PartSpec]) -> tuple[Term, ...]:
    terms = []
    for label, spec in specs.items():
        key = f"replay.{role}_terms.{label}"
        part = SLOTS[f"replay.{role}_terms"].load(spec, key, OFFERED)
        kind = Annotated[float, Field(allow_inf_nan=False)]
        weight = checked(f"{key}.weight", spec.options.get("weight", 1.0), kind)
        terms.append(Term(f"{role}/{label}", part, weight))
    return tuple(terms)
