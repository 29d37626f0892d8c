"""The parts that a replay recipe names, loaded, and checked against one another."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated

from pydantic import Field

from reinforge.config.lookup import built_in
from reinforge.config.parts import Part, checked, load_part
from reinforge.config.schedules import Schedule
from reinforge.config.settings.base import PartSpec
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.heads import HEADS, Greedy
from reinforge.control.replay import actor_terms, bootstraps, critic_terms, exploration
from reinforge.control.replay.inputs import OFFERED
from reinforge.control.replay.networks import READS_Q, READS_VALUE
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
    method = Method(
        _fitting_head(replay.policy, spaces),
        load_part("replay.explore", replay.explore, built_in(exploration), exploration.OFFERED),
        replay.bootstrap
        and load_part("replay.bootstrap", replay.bootstrap, built_in(bootstraps), OFFERED),
        _terms("critic", replay.critic_terms, critic_terms),
        _terms("actor", replay.actor_terms, actor_terms),
    )
    _check(method, replay)
    return method


def _fitting_head(names: list[str], spaces: Spaces) -> str:
    """Where none fits, the first, which the policy then refuses with the reason."""
    for name in (name for name in names if name not in HEADS):
        raise UserError(f"replay.policy: there is no kind named {name!r}. {suggest(name, HEADS)}")
    actions = spaces.action
    is_discrete = isinstance(actions, DiscreteActions)
    is_bounded = isinstance(actions, DiscreteActions) or actions.is_bounded
    alike = [name for name in names if HEADS[name].is_discrete == is_discrete]
    return [*(name for name in alike if is_bounded or not HEADS[name].is_squashed), *names][0]


def _terms(role: str, specs: Mapping[str, PartSpec], home: ModuleType) -> tuple[Term, ...]:
    terms = []
    for label, spec in specs.items():
        key = f"replay.{role}_terms.{label}"
        part = load_part(key, spec, built_in(home), OFFERED | {"target"}, reserved=["weight"])
        kind = Annotated[float, Field(allow_inf_nan=False)]
        weight = checked(f"{key}.weight", spec.options.get("weight", 1.0), kind)
        terms.append(Term(f"{role}/{label}", part, weight))
    return tuple(terms)


def _check(method: Method, replay: ReplaySettings) -> None:
    head, named = HEADS[method.head], method.named
    if "target" in named and not method.bootstrap:
        raise UserError("A term reads `target`, which needs a part in replay.bootstrap. Name one.")
    if method.bootstrap and "target" not in named:
        raise UserError("No term reads the `target` that replay.bootstrap makes. Remove it.")
    if (head is Greedy or named & (READS_Q | READS_VALUE)) and not method.critic_terms:
        raise UserError("Nothing trains the critics. Add a part to replay.critic_terms.")
    if head is not Greedy and not method.actor_terms:
        raise UserError("Nothing trains the policy. Add a part to replay.actor_terms.")
    if "temperature" in named and (head.is_discrete or not head.is_stochastic):
        raise UserError(
            f"A part reads `temperature`, which needs a Gaussian policy, and this one is "
            f"{method.head}. Change replay.policy, or choose another recipe."
        )
    unused = {}
    if "temperature" not in named:
        unused["temperature"] = "no part reads the temperature"
    if "target" not in named:
        unused["n_step"] = "no term reads a target"
    if not named & {"target_policy", "target_critic", "trailing_q"}:
        unused |= dict.fromkeys(["target_rate", "target_every"], "there is no target network")
    of_critics = ["critics", "critic_layer_norm", "critic_lr", "actor_every"]
    if head is Greedy:
        unused |= dict.fromkeys([*of_critics, "actor_terms"], "a greedy policy is its own critic")
    elif not named & (READS_Q | READS_VALUE):
        unused |= dict.fromkeys([*of_critics, "critic_terms"], "no part reads a critic")
    refuse_changed(replay, unused)


def refuse_changed(replay: ReplaySettings, unused: Mapping[str, str]) -> None:
    """`unused` gives the reason for each setting that could have no effect."""
    for key, reason in unused.items():
        if getattr(replay, key) != ReplaySettings.model_fields[key].default:
            raise UserError(f"replay.{key} has no use here: {reason}. Remove it.")
