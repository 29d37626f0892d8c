"""The policy of every agent, and its two files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Generator, Tensor, nn

from reinforge.config.settings.control import NetworkSettings
from reinforge.control.heads import HEADS, Factored, Head
from reinforge.control.networks import MLP, Encoder, Normalizer
from reinforge.control.observations import ObservationError
from reinforge.control.spaces import (
    RETRAIN,
    UNBOUNDED,
    Actions,
    ContinuousActions,
    FactoredActions,
    Spaces,
    is_compatible,
    translated,
)
from reinforge.control.state import read_state, write_state
from reinforge.core.errors import UserError
from reinforge.runs.files import read_json, write_json


@dataclass(frozen=True)
class PolicySpec:
    spaces: Spaces
    network: NetworkSettings
    head: str  # a key of HEADS


class Policy(nn.Module):
    """Normaliser, encoder, MLP and head. It takes packed rows as the environment gave them."""

    def __init__(self, spaces: Spaces, network: NetworkSettings, head: str) -> None:
        super().__init__()
        self.spaces = spaces
        self.env_actions = spaces.action  # those that it is played in: see `fit_to`
        self.policy_spec = PolicySpec(spaces, network.model_copy(update={"checkpoint": None}), head)
        self.normalizer = Normalizer(spaces.observation, network.normalize)
        self.encoder = Encoder(spaces.observation, network.image_features)
        self.head = _head_for(spaces.action, head)
        self.mlp = MLP.of(network, self.encoder.size, self.head.width)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def fit_to(self, spaces: Spaces, place: str, name: str = "The policy") -> None:
        """Act in these spaces from now on. They must be its own, unless its own were guessed."""
        if self.spaces == spaces:
            self.env_actions = self.spaces.action
        elif self.spaces.is_guessed and is_compatible(self.spaces, spaces):
            self.env_actions = spaces.action
        else:
            advice = RETRAIN if self.spaces.is_guessed else "Choose one with the same spaces."
            raise UserError(
                f"{name} does not fit {place}. It was trained for {self.spaces}, and that has "
                f"{spaces}. {advice}"
            )

    def outputs(self, observation: Tensor) -> Tensor:
        """[n, head.width], for the head to read."""
        return self.mlp(self.encoder(self.normalizer(observation))).squeeze(0)

    @torch.no_grad()
    def act(
        self, observation: Tensor, deterministic: bool = True, generator: Generator | None = None
    ) -> Tensor:
        """Actions in the agent's units, as `Envs.step` takes them."""
        outputs = self.outputs(observation)
        action = self.head.mode(outputs) if deterministic else self.head.sample(outputs, generator)
        return self._for_env(action)

    def _for_env(self, action: Tensor) -> Tensor:
        learned, played = self.spaces.action, self.env_actions
        return action if played is learned else translated(action, learned, played)

    def forward(self, observation: Tensor) -> Tensor:
        """The likeliest action, in the environment's units."""
        return self.env_actions.to_env(self._for_env(self.head.mode(self.outputs(observation))))

    @torch.no_grad()
    def predict(self, observation: Any) -> Any:
        """The likeliest action for one observation from Gymnasium, as `env.step` takes it."""
        try:
            row = self.spaces.observation.stack([observation])
        except ObservationError as error:
            raise UserError(
                f"{error.finding}. predict takes one observation at a time, in the space that the "
                f"policy was trained for: {self.spaces.observation}."
            ) from error
        action = self(row.to(self.device))[0]
        is_array = action.ndim or action.is_floating_point()
        return action.numpy(force=True) if is_array else int(action)

    def save(self, folder: Path) -> None:
        write_json(folder / "policy.json", TypeAdapter(PolicySpec).dump_python(self.policy_spec))
        write_state(folder / "policy.safetensors", self.state_dict())


def read_policy_spec(folder: Path) -> PolicySpec:
    try:
        return TypeAdapter(PolicySpec).validate_python(read_json(folder / "policy.json"))
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"{folder / 'policy.json'} is damaged ({reason}). Restore it.") from None


def read_policy(folder: Path) -> Policy:
    """`folder` is a run's `model` folder, or a checkpoint's."""
    plan = read_policy_spec(folder)
    with torch.random.fork_rng([]):
        policy = Policy(plan.spaces, plan.network, plan.head)
    try:
        policy.load_state_dict(read_state(folder / "policy.safetensors"))
    except RuntimeError:
        raise UserError(
            f"In {folder}, policy.safetensors does not fit policy.json. Restore both from one run."
        ) from None
    return policy


def _head_for(actions: Actions, head: str) -> Head:
    kind = HEADS[head]
    if kind.is_discrete == isinstance(actions, ContinuousActions):
        needed = "discrete" if kind.is_discrete else "continuous"
        raise UserError(
            f"This recipe's policy ({head}) needs {needed} actions, and the environment takes "
            f"{actions}. Choose another recipe: ppo takes both."
        )
    if kind.is_squashed and isinstance(actions, ContinuousActions) and not actions.is_bounded:
        raise UserError(
            f"This recipe's policy ({head}) needs bounded actions, and the environment takes "
            f"{actions}. A bound of {UNBOUNDED:g} or more counts as none. Narrow its Box to the "
            "range in which good actions lie, or choose ppo, which needs no bounds."
        )
    return Factored(actions.counts) if isinstance(actions, FactoredActions) else kind(actions.size)
