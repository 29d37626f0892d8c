"""What passes between environments, agents and the job, and what each must offer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from reinforge.config.parts import Part
from reinforge.control.policy import Policy
from reinforge.control.spaces import Spaces
from reinforge.control.state import State, Stateful
from reinforge.runs.files import Row


@dataclass(frozen=True, slots=True)
class Transitions:
    """A row for each environment, or for each recorded step. No tensor is written to again."""

    observation: Tensor  # [n, size]: packed, and not normalised
    action: Tensor  # [n] or [n, factors] indices, or [n, size], in the agent's units, as sampled
    reward: Tensor  # [n]
    next_observation: Tensor  # where an episode ends, its last, and never the next one's first
    terminated: Tensor  # [n]: there is no future
    truncated: Tensor  # [n]: cut short, so bootstrap. Never with `terminated`
    valid: Tensor  # [n]: false where an environment spent the step on a reset. Ignore such rows
    info: Mapping[str, Tensor] = field(default_factory=dict)  # [n] for each key read and reported


class Envs(Protocol):
    """Environments that step together, and begin a new episode wherever one ends."""

    spaces: Spaces
    count: int
    observation: Tensor  # [count, size]: what the next actions answer

    def reset(self, seed: int) -> None: ...

    def step(self, action: Tensor, reads: Collection[str] = ()) -> Transitions:
        """`reads` are the keys of `info` to bring, as numbers."""

    def state_dict(self) -> State: ...

    def restore(self, state: State) -> bool:
        """Go back into the episodes of `state`, and say whether that was possible."""

    def close(self) -> None: ...


class Agent(Stateful, Protocol):
    """Acts and learns. A rollout is `act` and `observe` at each step, and then one `learn`.

    Offline there is only `learn`, which makes `control.rollout_steps` updates. `step` counts the
    steps so far, for schedules. An agent draws from the generator that it was given, and the job
    seeds that for each rollout. Its state leaves out the policy, which the job saves, and
    loads first.
    """

    @property
    def policy(self) -> Policy: ...

    @property
    def parts(self) -> Sequence[Part]:
        """For the run folder, which keeps their defaults and the user's code."""

    def act(self, observation: Tensor, step: int) -> Tensor: ...

    def observe(self, transitions: Transitions, step: int) -> None: ...

    def learn(self, step: int) -> Row:
        """The rollout's metrics. One that is not finite fails the run, and nothing is saved."""

    def inherit(self, state: State) -> None:
        """Take what fits from another run's agent, of any kind. The policy is already loaded."""

    def abandon_episodes(self) -> None:
        """The episodes under way will not go on: a resume could not restore them."""


class LearnedReward(Stateful, Protocol):
    """Stands between the environments and the agent, which never sees the true reward."""

    @property
    def reads(self) -> Collection[str]:
        """The keys of `info` that it needs."""

    @property
    def parts(self) -> Sequence[Part]: ...

    def observe(self, transitions: Transitions) -> None:
        """Each step, with the true reward."""

    def reward(self, observation: Tensor, action: Tensor) -> Tensor:
        """[n], without gradients. An agent that replays calls it again on old transitions."""

    def learn(self, step: int) -> Row:
        """After each rollout, and after the agent has learned from it."""

    def abandon_episodes(self) -> None: ...
