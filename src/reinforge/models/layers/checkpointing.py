"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass.

transformers' own needs training mode, which would turn dropout on.
"""

import contextvars
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def checkpoint_layers(model: nn.Module, offload: bool = False) -> None:
    """With `offload`, the inputs wait in the host's memory. A later call may change that."""
    for layer in _layers(model):
        plain = layer.forward.forward if isinstance(layer.forward, _Recomputed) else layer.forward
        layer.forward = _Recomputed(plain, offload)


def is_checkpointed(model: nn.Module, *, offloaded: bool = False) -> bool:
    """True too if it has no layer that could be."""
    forwards = (layer.forward for layer in _layers(model))
    return all(isinstance(f, _Recomputed) and (f.offload or not offloaded) for f in forwards)


def _layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@dataclass(frozen=True)
class _Recomputed:
    forward: Callable[..., Any]
    offload: bool

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **options)
        # The second run comes after the caller's `with` blocks have ended, or in another thread.
        context = contextvars.copy_context()

        # The layers share all but the hidden states, so offloading the rest would free nothing.
        hidden, rest = args[:1], args[1:]

        def run(*states: Any) -> Any:
            return context.copy().run(self.forward, *states, *rest, **options)

        offloads = self.offload and bool(hidden)  # else they are among the options
        with saved_tensors_hooks(_to_host, _from_host) if offloads else nullcontext():
            return checkpoint(run, *hidden, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Both copies are queued on the stream that computes, so neither waits and neither races."""
    host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=tensor.is_cuda), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    host, device = packed
    return host.to(device, non_blocking=True)
