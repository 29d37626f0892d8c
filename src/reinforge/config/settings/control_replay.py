"""Learning from replayed transitions: those that the agent made, a data set's, or both."""

from typing import Annotated

from pydantic import Field

from reinforge.config.settings.base import Count, PartSpec, Positive, Rate, Strings, Table


class TemperatureSettings(Table):
    initial: Positive = 1.0
    """The starting weight of the entropy bonus, which SAC calls alpha."""
    entropy: float = -1.0
    """The target entropy for each dimension of the action. The weight is tuned to reach it."""
    lr: Rate = None
    """The weight's learning rate, or a schedule. 0 keeps it fixed. Default: `optim.lr`."""


class GuideSettings(Table):
    run: str | None = None
    """The run whose policy, the guide, starts each episode. Default: the run given to `--from`."""
    horizon: Count | None = None
    """The most steps of an episode that the guide takes. Default: its mean episode length."""
    stages: Count = 5
    """The guide's steps fall to 0 in this many equal stages."""
    episodes: Count = 3
    """The number of episodes whose mean return judges a stage, and at first the guide itself."""
    tolerance: Annotated[float, Field(ge=0)] = 0.1
    """The next stage begins once the return is within this fraction of the guide's."""


class ReplaySettings(Table):
    policy: Annotated[Strings, Field(min_length=1)]
    """The kind of policy: `squashed_gaussian`, `bounded_gaussian`, `gaussian`, `deterministic`,
    `categorical` or `greedy`. From a list, the first that fits the action space is taken."""
    explore: PartSpec = PartSpec(name="sampled_action")
    """Online: the part that chooses each action while experience is collected."""
    guide: GuideSettings | None = None
    """Online: another policy that starts each episode, and hands over earlier as the agent learns.
    """
    capacity: Count = 1_000_000
    """Online: the size of the replay buffer, in observations. The oldest are dropped first."""
    warmup: Annotated[int, Field(ge=0, strict=True)] = 100
    """Online: steps before updates begin. Their actions are random, except after `--from`."""
    updates: Positive = 1.0
    """Online: gradient updates for each environment step."""
    data_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Online: the fraction of each minibatch taken from `data`. Default: uniform over both."""
    n_step: Count = 1
    """How many rewards a critic's target adds up before it uses an estimated value."""
    bootstrap: PartSpec | None = None
    """The part that estimates that value, for the observation at which the rewards end."""
    critic_terms: dict[str, PartSpec] = {}
    """The critics' losses. Each takes a `weight`."""
    actor_terms: dict[str, PartSpec] = {}
    """The policy's losses. Each takes a `weight`."""
    critics: Count = 2
    """The number of critics. A greedy policy, as in DQN, is its own single critic."""
    critic_layer_norm: bool = False
    """Apply layer normalisation in the critics' hidden layers."""
    critic_lr: Rate = None
    """The critics' learning rate, or a schedule. Default: `optim.lr`."""
    actor_every: Count = 1
    """The policy is updated once for this many updates of the critics."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.005
    """How far target networks move towards the trained ones, often called tau. 1 copies them."""
    target_every: Count = 1
    """Updates between moves of the target networks."""
    temperature: TemperatureSettings = TemperatureSettings()
