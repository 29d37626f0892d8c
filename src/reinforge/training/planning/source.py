"""What a run asks of the origin of its batches: rollouts of the policy, or fixed replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from reinforge.config.parts import Part
from reinforge.config.settings import Settings
from reinforge.core.protocols import Source
from reinforge.core.records import Group
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.models.memory.workload import Workload
from reinforge.rewards.grader import Grader
from reinforge.runs.driver import Outcome
from reinforge.strategies.rollouts import Rollouts
from reinforge.training.planning.backend import Backend
from reinforge.training.planning.inputs import TaskSets
from reinforge.training.planning.method import Method
from reinforge.training.planning.policy import PolicyPlan

# The files that hold, or are to hold, what is collected to train on and what is held out.
ReplyFiles = tuple[Path | None, Path | None]


@dataclass(frozen=True)
class RunInputs:
    """What a run is planned from."""

    settings: Settings  # as they were given
    method: Method
    rewards: Grader
    env_factory: EnvFactory
    backend: Backend


@dataclass(frozen=True)
class SourceSize:
    unit: str  # "tasks" or "examples"
    train: int
    held_out: int


class SourcePlan(Protocol):
    @staticmethod
    def check_settings(settings: Settings, method: Method, rewards: Grader) -> None:
        """Refuse what needs neither the model nor the data to be refused."""

    @classmethod
    def of(cls, inputs: RunInputs, tasks: TaskSets) -> Self: ...

    @property
    def inputs(self) -> RunInputs: ...

    @property
    def policy(self) -> PolicyPlan: ...

    @property
    def tasks(self) -> TaskSets:
        """Without those that are too long to be sampled from."""

    @property
    def parts(self) -> Sequence[Part]: ...

    @property
    def is_ready(self) -> bool:
        """False until it is prepared, if replies must first be drawn or graded."""

    @property
    def size(self) -> SourceSize: ...

    @property
    def workload(self) -> Workload: ...

    @property
    def held_out_groups(self) -> Sequence[Group]:
        """The fixed replies to measure the loss on."""

    @property
    def identity(self) -> Mapping[str, str]:
        """Fingerprints of what must not change on resume."""

    @property
    def details(self) -> Mapping[str, Any]:
        """For run.json."""

    def prepared(self, files: ReplyFiles, has_trained: bool = False) -> Self:
        """Ready to be opened. A run that `has_trained` must find what it trained on."""

    def open(self, rollouts: Rollouts, steps: int) -> Source: ...

    def for_one_batch(self) -> Self:
        """Ready for the one step that `train --check` takes."""

    def preview(self) -> tuple[str, str, list[str]]:
        """A task's origin, its prompt as the model sees it, and paragraphs on its replies."""

    def summary(self, outcome: Outcome) -> tuple[dict[str, str], list[str]]:
        """The figures of one step by their titles, and sentences on it."""
