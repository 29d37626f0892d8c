"""The attention kernels that a network uses."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from reinforge.kernels import decoding_cpu
from reinforge.kernels.trial import passes_trial
from reinforge.models.attention.decoding import DecodingAttention
from reinforge.models.attention.interface import Attend, DecodeBatch, LayerShape, Rule
from reinforge.models.attention.tiles import TreeAttention
from reinforge.models.attention.trials import DecodeKernel, TreeKernel, decode_results, tree_results
from reinforge.models.devices import Hardware
from reinforge.models.tree import Branch

log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class AttentionBackend:
    """Each makes one `Attend` for a pass, which all layers then call with the whole cache."""

    tree: TreeKernel = TreeAttention
    decode: DecodeKernel = DecodingAttention
    capturable: bool = False  # `decode` never reads a tensor on the host, so a graph can hold it


def choose_backend(hardware: Hardware, layers: Sequence[LayerShape]) -> AttentionBackend:
    """The tuned kernels that pass their trials on this device, and else the plain ones."""
    if not hardware.tuned or not layers:
        return AttentionBackend()
    if hardware.is_cpu and hardware.dtype == torch.float32 and decoding_cpu.has_compiler():
        name, plain = "decoding attention on a CPU", DecodingAttention
        passed = _passes(name, decode_results, decode_in_c, plain, hardware, layers)
        return AttentionBackend(decode=decode_in_c if passed else plain)
    if hardware.device.type != "cuda":
        return AttentionBackend()
    if importlib.util.find_spec("triton") is None:
        log.warning("Triton is not installed, so attention uses plain kernels, which are slower.")
        return AttentionBackend()
    return tried_backend(hardware, layers, tries_tree=_has_tensor_cores(hardware))


def tried_backend(
    hardware: Hardware, layers: Sequence[LayerShape], tries_tree: bool = True
) -> AttentionBackend:
    """Tries each Triton kernel on every kind of layer."""
    backend, plain = AttentionBackend(), TreeAttention
    if _passes("decoding attention", decode_results, _decode, backend.decode, hardware, layers):
        backend = replace(backend, decode=_decode, capturable=True)
    if tries_tree and _passes("tree attention", tree_results, _tree, plain, hardware, layers):
        backend = replace(backend, tree=_tree)
    return backend


def decode_in_c(batch: DecodeBatch) -> Attend:
    def attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return decoding_cpu.attend(
            q, k, v, batch.slots, batch.lengths,
            scale=rule.scale, window=rule.window, softcap=rule.softcap, sinks=rule.sinks,
        )  # fmt: skip

    return attend


def _tree(branches: Sequence[Branch], device: torch.device) -> Attend:
    from reinforge.models.attention.fused import FusedTreeAttention

    return FusedTreeAttention(branches, device)


def _decode(batch: DecodeBatch) -> Attend:
    from reinforge.models.attention.fused import FusedDecodingAttention

    return FusedDecodingAttention(batch)


def _has_tensor_cores(hardware: Hardware) -> bool:
    """Triton uses them from sm_80 on, in 16 bits. Elsewhere the plain tree kernel's products win.

    Decoding is bound by memory, so its kernel does not need them.
    """
    is_recent = torch.cuda.get_device_capability(hardware.device) >= (8, 0)
    return is_recent and hardware.dtype != torch.float32


def _passes(
    name: str,
    results: Callable[[Any, LayerShape, Hardware, torch.dtype], Sequence[Tensor]],
    tuned: Callable[..., Attend],
    plain: Callable[..., Attend],
    hardware: Hardware,
    layers: Sequence[LayerShape],
) -> bool:
    """The plain kernel computes in float32, so that only the tuned one's rounding counts."""
    # Layers that differ only in the values of their sinks are of one kind.
    kinds = {
        (replace(x, rule=replace(x.rule, sinks=None)), x.rule.sinks is None): x for x in layers
    }
    with torch.autocast(hardware.device.type, enabled=False):
        return all(
            passes_trial(
                name,
                functools.partial(results, tuned, shape, hardware, hardware.dtype),
                functools.partial(results, plain, shape, hardware, torch.float32),
                hardware.dtype,
            )
            for shape in kinds.values()
        )
