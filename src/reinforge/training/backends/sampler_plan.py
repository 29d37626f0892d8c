"""Building a sampler in a process of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from reinforge.config.settings import ClusterSettings
from reinforge.core.protocols import Sampler
from reinforge.models.devices import Hardware, choose_hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.loading.load import load_network
from reinforge.models.memory.plan import MemoryPlan
from reinforge.sampling.sampler import LocalSampler


@dataclass(frozen=True)
class SamplerPlan:
    """It can be sent to another process, and uses that process's devices."""

    source: ModelSource
    decode: Callable[[Sequence[int]], str]
    memory: MemoryPlan
    seed: int
    trains: bool = True  # a learner will send it weights

    def builtin(self, index: int) -> Sampler:
        hardware = choose_hardware(self.source.settings, self.source.config.model_type)
        memory = self.memory
        network = load_network(self.source, hardware, self.seed, memory.longest, self.trains)
        return LocalSampler(
            network, self.decode, memory.cache_tokens, memory.derived_weights, memory.states
        )

    async def vllm(
        self,
        index: int,
        *,
        cluster: ClusterSettings,
        cache_gb: float | None,
        hardware: Hardware,
        folder: Path,
        colocated: bool,
    ) -> Sampler:
        """`hardware` is the planned one: with a server's URL, this process has no GPU."""
        from reinforge.sampling.vllm import open_sampler

        planned = cluster, self.source, self.decode, self.memory, hardware, cache_gb
        return await open_sampler(*planned, index=index, folder=folder, colocated=colocated)
