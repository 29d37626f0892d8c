"""Every setting of `reinforge control`. Steps, in schedules too, are environment steps in all."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from reinforge.config.settings.base import (
    Count,
    Decay,
    PartSpec,
    Positive,
    Rate,
    Share,
    Table,
    Whole,
)
from reinforge.config.settings.control_preferences import PreferenceSettings
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.config.settings.records import TrackingSettings
from reinforge.core.errors import UserError

Vector = Literal["loop", "processes", "native", "envpool"]


class ControlDataSettings(Table):
    source: Annotated[str, Field(min_length=1)]
    """Recorded episodes to learn from: a Minari data set's folder or id, or a D4RL HDF5 file."""


class LoopSettings(Table):
    envs: Whole = 1
    """Environments stepped together. With 0 the agent learns from `data` alone, and steps are
    updates."""
    vector: Vector = "loop"
    """How they are stepped: in turn, each in a process, by the id's own vector form, or by
    EnvPool. A factory that names `num_envs` makes its own."""
    rollout_steps: Count = 128
    """Steps of each environment for a line of metrics; on-policy, also between updates."""
    epochs: Count | None = None
    """On-policy: passes over each rollout. Default: 1."""
    minibatch: Count = 256
    """Transitions per update."""
    discount: Share = 0.99
    """The weight of the next step's value."""
    device: str = "cpu"
    """Where the networks learn, such as `cuda`."""
    threads: Count | None = None
    """PyTorch's threads. Default: 1, which suits small networks, or all with images."""


class NetworkSettings(Table):
    hidden: list[Count] = [64, 64]
    """The widths of the hidden layers."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """What follows each of them."""
    layer_norm: bool = False
    """Normalise the policy's hidden layers."""
    image_features: Count = 256
    """What the convolutions make of each image."""
    normalize: bool = False
    """Standardise observations by running statistics, which are saved with the policy."""
    checkpoint: str | None = None
    """A control run's checkpoint to take the first weights from. `--from RUN` sets it."""


class ControlOptimSettings(Table):
    lr: Rate = 3e-4
    """Adam's learning rate, or a schedule."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 0.0
    """Longer gradients are scaled down to this. 0 turns clipping off."""


class OnPolicySettings(Table):
    surrogate: PartSpec = PartSpec(name="clip")
    """The gain to maximise: any surrogate that treats each step by itself."""
    gae_lambda: Share = 0.95
    """How far advantages look ahead, from one step (0) to the whole rollout (1)."""
    standardize: bool = True
    """Standardise the advantages of each minibatch."""
    scale_rewards: bool = False
    """Divide rewards by the running root mean square of their discounted sums."""
    value_weight: Rate = 0.5
    """The weight of the critics' mean squared error."""
    entropy_weight: Rate = 0.0
    """The weight of the policy's entropy."""


class ConstraintSettings(Table):
    limit: Annotated[float, Field(ge=0)]
    """The most that an episode may cost on average."""
    margin: Decay = 0.0
    """Aim this share below the limit, since the cost settles on both sides of its aim."""
    cost: Annotated[str, Field(min_length=1)] = "cost"
    """The key of each step's cost in `info`."""
    multiplier: PartSpec = PartSpec(name="dual_ascent")
    """Sets the price of cost, from how far episodes exceed the limit."""
    optimism: Annotated[float, Field(ge=0)] = 0.0
    """Adds this much of their change since the last rollout to the advantages and the excess."""


class ControlEvalSettings(Table):
    every: Count | None = None
    """Steps between evaluations, with one at each end. Default: a fifth of the run, at most
    100,000."""
    episodes: Whole = 10
    """Episodes per evaluation. 0 turns it off."""
    deterministic: bool = True
    """Take the policy's likeliest action, and not a sample."""
    max_steps: Count = 10_000
    """An episode that has not ended by then counts as it stands, with a warning."""


class ControlCheckpointSettings(Table):
    every: Count | None = None
    """Steps between checkpoints. There is also one at the end, and at each new best. Default: a
    fifth of the run, at most 100,000."""
    keep: Count = 2
    """How many of the newest to keep, besides the best."""


class ControlSettings(Table):
    recipe: str = "ppo"
    """A built-in control recipe's name, or a TOML file."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Every random choice derives from it."""
    steps: Count = 100_000
    """Environment steps in all, rounded up to whole rollouts. Offline, updates."""
    env: PartSpec | None = None
    """A Gymnasium id or `file.py:factory`. Its other keys are the environment's arguments."""
    data: ControlDataSettings | None = None
    control: LoopSettings = LoopSettings()
    network: NetworkSettings = NetworkSettings()
    optim: ControlOptimSettings = ControlOptimSettings()
    objective: OnPolicySettings | None = None
    """Learn on-policy. A recipe has this table or `replay`."""
    constraint: ConstraintSettings | None = None
    replay: ReplaySettings | None = None
    preferences: PreferenceSettings | None = None
    eval: ControlEvalSettings = ControlEvalSettings()
    checkpoint: ControlCheckpointSettings = ControlCheckpointSettings()
    tracking: TrackingSettings = TrackingSettings()

    @property
    def stride(self) -> int:
        """The steps in one rollout, which is one line of metrics."""
        return max(self.control.envs, 1) * self.control.rollout_steps

    @property
    def rollouts(self) -> int:
        return math.ceil(self.steps / self.stride)

    @property
    def cost_key(self) -> str:
        """Costs are reported even where nothing limits them."""
        return self.constraint.cost if self.constraint else "cost"

    def rollouts_between(self, every: int | None) -> int:
        """For `eval.every` or `checkpoint.every`."""
        if every is None:
            return min(math.ceil(self.rollouts / 5), self.rollouts_between(100_000))
        return max(round(every / self.stride), 1)

    @model_validator(mode="after")
    def _fits_one_scheme(self) -> Self:
        if self.objective is None and self.replay is None:
            raise UserError(
                f"{self.recipe} has neither an `objective` nor a `replay` table. Extend a recipe "
                'that has one, as in extends = "ppo".'
            )
        if self.objective and self.replay:
            raise UserError(
                "`objective` settings are for on-policy recipes, and `replay` settings for the "
                f"others. Remove those that {self.recipe} does not use."
            )
        unused: dict[str, object]
        if self.replay:
            unused = {"control.epochs": self.control.epochs, "constraint": self.constraint}
        else:
            unused = {"data": self.data, "control.envs = 0": self.control.envs == 0}
        if key := next((key for key, value in unused.items() if value), None):
            scheme = "from replay" if self.replay else "on-policy"
            raise UserError(f"{self.recipe} learns {scheme}, where {key} has no use. Remove it.")
        if self.env is None and self.data is None:
            needed = "--env, such as --env CartPole-v1" if self.control.envs else "--data"
            raise UserError(f"{self.recipe} has nothing to learn from. Give it {needed}.")
        return self
