"""An estimate of an update's time, to choose between ways of fitting it into memory.

The rates are round figures for a kind of device, and are never timed: a resumed run must get the
same plan. Only their ratios matter.
"""

import math

from reinforge.models.devices import Hardware
from reinforge.models.memory.shape import Shape
from reinforge.models.memory.workload import Workload

_CPU_FLOPS, _GPU_FLOPS = 2e11, 8e13
_HOST_BYTES_PER_SECOND = 1.2e10  # PCIe 3 with 16 lanes
_LAYER_SECONDS = 1e-3  # to start the work of one pass over one layer
_WEIGHT_TOKENS = 64  # reading the weights once costs as much as multiplying so many tokens by them


def update_seconds(
    shape: Shape,
    batch: Workload,
    hardware: Hardware,
    budget: int,
    *,
    recomputes: bool,
    offloads: bool,
) -> float:
    """Of the trunk, with `budget` tokens per micro-batch. The output layer's is always the same."""
    together = max((budget - batch.prompt_tokens) // max(batch.reply_tokens, 1), 1)
    parts = math.ceil(batch.replies / together)  # of a group; each computes the prompt again
    group = parts * batch.prompt_tokens + batch.replies * batch.reply_tokens
    tokens = batch.prompts * group
    micro_batches = batch.prompts * parts / max(budget // max(group, 1), 1)
    # Forward, backward to the inputs, and backward to whichever weights are trained.
    passes = 2 + min(shape.trained_count / shape.product_count, 1) + recomputes
    per_token = 2 * shape.product_count / (_CPU_FLOPS if hardware.is_cpu else _GPU_FLOPS)
    per_micro_batch = shape.layer_count * _LAYER_SECONDS + _WEIGHT_TOKENS * per_token
    moved = 2 * tokens * shape.layer_count * shape.layer_input * offloads
    computing = passes * (tokens * per_token + micro_batches * per_micro_batch)
    return computing + moved / _HOST_BYTES_PER_SECOND
