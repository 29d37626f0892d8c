"""Building a learner, and writing its model, in whichever process holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from reinforge.config.settings import OptimSettings, Settings
from reinforge.core.records import Sampling
from reinforge.learner.learner import LocalLearner
from reinforge.learner.ranks import SingleRank
from reinforge.models.devices import choose_hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.loading.classifiers import save_reward_model
from reinforge.models.loading.save import save_model
from reinforge.models.memory.plan import MemoryPlan
from reinforge.models.text.chat import Chat
from reinforge.training.planning.aux_models import AuxModelPlan
from reinforge.training.planning.backend import Placement


@dataclass(frozen=True)
class LearnerPlan:
    """It can be sent to another process, and uses that process's device."""

    source: ModelSource
    aux_models: AuxModelPlan
    memory: MemoryPlan
    sampling: Sampling
    seed: int
    optim: OptimSettings
    reward_head: str | None  # the head that is exported, as a reward model
    chat: bool | None  # `data.chat`

    @classmethod
    def of(cls, placement: Placement, settings: Settings) -> Self:
        policy = placement.policy
        planned = policy.source, policy.aux_models, placement.memory, policy.sampling, policy.seed
        return cls(*planned, settings.optim, settings.offline.reward_head, settings.data.chat)

    def build(self, ranks: SingleRank) -> LocalLearner:
        source, memory = self.source, self.memory
        hardware = choose_hardware(source.settings, source.config.model_type)
        network = ranks.load(source, hardware, self.seed, memory.longest)
        if memory.activation_checkpointing:
            network.checkpoint_activations(memory.activation_offloading)
        return self.aux_models.learner(network, source, memory, self.optim, ranks)

    def export(self, folder: Path, learner: LocalLearner) -> None:
        """Write a run's `model/`. Every learner must be given this call."""
        model, label = learner.savable(), self.reward_head
        if model is not None and label:
            chat = Chat(self.source, self.chat)
            save_reward_model(model, learner.heads[label], self.source, chat, folder)
        elif model is not None:
            save_model(model, self.source, self.sampling, folder)
        if not label:
            learner.export(folder)
