"""Float32 matrix products on a CPU, each on the library that is fastest for it.

On few rows oneDNN is the faster, and on many PyTorch's BLAS, by up to two thirds. But the BLAS uses
AVX-512 only on Intel's processors, so on others that have it oneDNN is up to twice as fast. The
choice goes by the processor and never by a timing, so that a resumed run rounds the same way.
"""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

DECODING_ROWS = 32  # the batch size that packed weights are laid out for
_FEW_ROWS = range(2, 49)
_X86 = "AVX2", "AVX512"

# oneDNN and PyTorch each keep compiled kernels for the last 1,024 shapes, which take about 0.7 GB,
# and every micro-batch has shapes of its own. Both read these when they are first used.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, DECODING_ROWS)


@functools.cache
def onednn_instructions() -> str | None:
    """The processor's widest, if oneDNN works here."""
    try:
        x = torch.ones(2, 2)
        works = bool(_onednn(x, _packed(x)).eq(2).all())
    except (AttributeError, RuntimeError):
        works = False
    return torch.backends.cpu.get_cpu_capability() if works else None


@functools.cache
def is_intel() -> bool:
    capabilities: Callable[[], Mapping[str, Any]] = getattr(torch.cpu, "get_capabilities", dict)
    return "Intel" in capabilities().get("cpu_name", "")


def prefers_onednn() -> bool:
    """Whether oneDNN is faster than the BLAS on many rows."""
    return onednn_instructions() == "AVX512" and not is_intel()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if prefers_onednn():
        return _onednn(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if rows in _FEW_ROWS and onednn_instructions() in _X86 and weight.is_contiguous():
        # Only its second operand is rearranged, so this way round the weights are read once.
        turned = _onednn(weight, x.reshape(rows, -1)).t()
        result = turned.contiguous() if bias is None else turned.contiguous().add_(bias)
        return result.view(*x.shape[:-1], -1)
    return torch.nn.functional.linear(x, weight, bias)


class Packed:
    """A weight that is laid out for decoding."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = _packed(weight), bias

    @staticmethod
    def suits(rows: int) -> bool:
        return rows < _FEW_ROWS.stop or prefers_onednn()

    def __call__(self, x: Tensor) -> Tensor:
        return _onednn(x, self._weight, self._bias)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a.T @ b"""
    if prefers_onednn():
        total.add_(_onednn(a.t(), b.t()))
    else:
        total.addmm_(a.t(), b)
