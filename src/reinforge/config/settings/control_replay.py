"""Learning from replayed transitions: those that the agent made, a data set's, or both."""

from typing import Annotated

from pydantic import Field

from reinforge.config.settings.base import Count, PartSpec, Positive, Rate, Strings, Table


class TemperatureSettings(Table):
    initial: Positive = 1.0
    """The price of entropy at first."""
    entropy: float = -1.0
    """The entropy that it steers towards, for each element of the action."""
    lr: Rate = None
    """Its learning rate, or a schedule. 0 fixes it. Default: `optim.lr`."""


class GuideSettings(Table):
    run: str | None = None
    """The run whose policy leads. Default: that of `--from`. A resume reads it again."""
    horizon: Count | None = None
    """The most steps that it takes. Default: the mean length of its own episodes."""
    stages: Count = 5
    """It withdraws in this many equal parts."""
    episodes: Count = 3
    """The episodes whose mean return judges a stage, and at first the guide itself."""
    tolerance: Annotated[float, Field(ge=0)] = 0.1
    """A stage is passed within this share of the guide's own return."""


class ReplaySettings(Table):
    policy: Annotated[Strings, Field(min_length=1)]
    """What the policy's outputs mean: `squashed_gaussian`, `bounded_gaussian`, `gaussian`,
    `deterministic`, `categorical` or `greedy`. Of a list, the first that fits the actions."""
    explore: PartSpec = PartSpec(name="sampled_action")
    """Online: chooses the action to take."""
    guide: GuideSettings | None = None
    """Online: another policy, which begins each episode and withdraws by stages."""
    capacity: Count = 1_000_000
    """Online: the observations kept. The oldest leave first."""
    warmup: Annotated[int, Field(ge=0, strict=True)] = 100
    """Online: steps before updates begin. Actions are uniform, or after `--from` as usual."""
    updates: Positive = 1.0
    """Online: updates for each step."""
    data_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Online: the share of each minibatch from `data`. Default: all transitions are as likely."""
    n_step: Count = 1
    """The rewards that a target sums before it bootstraps."""
    bootstrap: PartSpec | None = None
    """The value of the observation at which a target's rewards end."""
    critic_terms: dict[str, PartSpec] = {}
    """The critics' losses. Each takes a `weight`."""
    actor_terms: dict[str, PartSpec] = {}
    """The policy's losses. Each takes a `weight`."""
    critics: Count = 2
    """Members of the critic ensemble. A greedy policy is its own single critic."""
    critic_layer_norm: bool = False
    """Normalise the critics' hidden layers."""
    critic_lr: Rate = None
    """The critics' learning rate, or a schedule. Default: `optim.lr`."""
    actor_every: Count = 1
    """The policy learns in one of this many updates."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.005
    """The share of the way that target networks move to the learned ones. 1 copies them."""
    target_every: Count = 1
    """They move after this many updates."""
    temperature: TemperatureSettings = TemperatureSettings()
