"""What a learner gives up when it runs out of memory. None of it changes the gradient."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from reinforge.core.errors import is_out_of_memory
from reinforge.models.layers.checkpointing import is_checkpointed
from reinforge.models.networks.network import Network

T = TypeVar("T")
log = logging.getLogger("reinforge")


class MemoryFallback:
    """Halves the micro-batch, then recomputes layers, then offloads their inputs."""

    def __init__(self, networks: Sequence[Network], micro_batch_tokens: int) -> None:
        """`networks` are the trained ones."""
        self._networks, self._hardware = networks, networks[0].hardware
        self._planned = self.micro_batch_tokens = micro_batch_tokens
        self._offloads: bool | None = None  # None until it has turned checkpointing on

    def run(self, work: Callable[[], T], longest: Callable[[], int]) -> T:
        """`work` must start afresh at each call. `longest` gives its longest sequence's length."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                is_full = isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)
                if not (is_full and (change := self._reduce_memory(longest()))):
                    raise
            # Only now has the error let go of the frames that hold the activations.
            gc.collect()
            self._hardware.release_cached_memory()
            log.warning("Out of memory in the update. Trying again, from now on with %s.", change)

    def state(self) -> dict[str, Any]:
        tokens = self.micro_batch_tokens
        return {"planned": self._planned, "micro_batch_tokens": tokens, "offloads": self._offloads}

    def restore(self, state: Mapping[str, Any]) -> None:
        """A run that is resumed with another plan starts from that plan."""
        if state["planned"] == self._planned:
            self.micro_batch_tokens = state["micro_batch_tokens"]
            if state["offloads"] is not None:
                self._checkpoint(state["offloads"] and self._hardware.can_offload)

    def _reduce_memory(self, longest: int) -> str | None:
        models = [network.model for network in self._networks]
        if self.micro_batch_tokens > longest:  # a sequence is never split
            self.micro_batch_tokens = max(self.micro_batch_tokens // 2, longest)
            return f"learner.micro_batch_tokens={self.micro_batch_tokens}"
        if not all(map(is_checkpointed, models)):
            self._checkpoint(offload=False)
            return "learner.activation_checkpointing=true"
        is_offloaded = all(is_checkpointed(model, offloaded=True) for model in models)
        if self._hardware.can_offload and not is_offloaded:
            self._checkpoint(offload=True)
            return "learner.activation_offloading=true"
        return None

    def _checkpoint(self, offload: bool) -> None:
        self._offloads = offload
        for network in self._networks:
            if not is_checkpointed(network.model, offloaded=offload):
                network.checkpoint_activations(offload)
