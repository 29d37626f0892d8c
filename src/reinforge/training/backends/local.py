"""A run's learner and sampler, wherever they are. Here they are in this process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from reinforge.config.settings import Settings
from reinforge.core.protocols import Learner, Sampler
from reinforge.training.backends.learner_plan import LearnerPlan
from reinforge.training.planning.policy import PolicyPlan


class Engines(Protocol):
    @property
    def learner(self) -> Learner: ...

    @property
    def sampler(self) -> Sampler: ...

    @property
    def is_whole(self) -> bool:
        """False once an error has ended the learner, so that nothing can be saved."""

    async def share_weights(self) -> None:
        """Have the sampler draw from the learner's present weights, published or not."""

    def export(self, folder: Path) -> None:
        """Write the run's model."""

    def details(self) -> dict[str, Any]:
        """For run.json."""

    def watch(self, changed: Callable[[], None]) -> None:
        """Call this whenever the details change."""


class InProcess:
    """The learner and the sampler hold one network."""

    is_whole = True

    def __init__(self, policy: PolicyPlan, settings: Settings) -> None:
        self._plan = learner_plan(policy, settings)
        self.network, self.sampler = policy.load_sampler()
        self.learner = policy.aux_models.learner(
            self.network, policy.source, policy.memory, settings.optim
        )
        self.sampler.masker = policy.aux_models.masker(self.learner, policy.memory)

    async def share_weights(self) -> None:
        """They are the very same."""

    def export(self, folder: Path) -> None:
        self._plan.export(folder, self.learner)

    def details(self) -> dict[str, Any]:
        parameters = sum(parameter.numel() for parameter in self.network.model.parameters())
        learners = [{"pid": os.getpid(), "parameters": parameters}]
        return {"learners": learners, "fast_path": self.network.fast}

    def watch(self, changed: Callable[[], None]) -> None:
        """They never do."""


def start_engines(policy: PolicyPlan, settings: Settings, folder: Path | None) -> Engines:
    """`folder` may be given the logs of servers."""
    if policy.placement is None:
        return InProcess(policy, settings)
    from reinforge.training.backends.ray_cluster import OnCluster  # imports Ray

    return OnCluster(policy, policy.placement, settings, folder)


@contextlib.contextmanager
def sampler_alone(policy: PolicyPlan, settings: Settings) -> Iterator[Sampler]:
    """For a model that is not trained."""
    if policy.placement is None:
        yield policy.load_sampler()[1]
        return
    from reinforge.training.backends.ray_cluster import samplers_alone  # imports Ray

    with samplers_alone(policy, policy.placement, settings) as sampler:
        yield sampler


def learner_plan(policy: PolicyPlan, settings: Settings) -> LearnerPlan:
    return LearnerPlan(policy.source, policy.aux_models, policy.memory, policy.sampling, settings)
