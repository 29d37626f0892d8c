"""What the Triton attention kernels share. Importing it needs Triton.

Scores are float32 and in base 2, as the hardware's exponential is.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# A running maximum starts here. It is finite, so that a query that sees nothing yet gives no NaN.
LOWEST = tl.constexpr(-1e30)


@dataclass(frozen=True)
class Limits:
    """What decides the sizes of blocks on a GPU. Timings never do, so that results repeat."""

    capability: int  # 86 for sm_86
    shared_memory: int  # the most bytes for one program
    processors: int


@functools.cache
def limits_of(device: torch.device) -> Limits:
    if device.type != "cuda":  # under the interpreter
        return Limits(86, 99 * 1024, 1)
    gpu: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in limit
    capability = gpu.major * 10 + gpu.minor
    return Limits(capability, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)


def padded(width: int) -> int:
    """A block's sides are powers of two, and a product sums at least 16 terms."""
    return max(16, triton.next_power_of_2(width))


def stages_for(depth: int) -> int:
    """Triton's `num_stages` for a loop that loads `depth` blocks ahead by loaded indices."""
    return 2 * depth + 1


@triton.jit
def load_rows(
    starts: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """[rows, PADDED], from a pointer to each row. What is not real is zero."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = is_real[:, None]
    if WIDTH != PADDED:
        mask = mask & (columns < WIDTH)
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, rows: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    mask = is_real[:, None] & (columns < WIDTH)
    tl.store(starts[:, None] + columns, rows.to(starts.dtype.element_ty), mask=mask)


@triton.jit
def scores_of(a: tl.tensor, b: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """[rows of a, rows of b]"""
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    if SOFTCAP is None:
        scores = products * (scale * LOG2_E)
    else:
        tanh = 1 - 2 / (1 + tl.exp2(products * (scale * (2 * LOG2_E / SOFTCAP))))
        scores = tanh * (SOFTCAP * LOG2_E)
    return scores


@triton.jit
def accumulate(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of a running softmax, whose sums of weights and values are relative to `top`."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    kept = tl.exp2(top - new_top)
    output = tl.dot(
        weights.to(values.dtype), values, output * kept[:, None], input_precision="ieee"
    )
    return new_top, total * kept + tl.sum(weights, 1), output
