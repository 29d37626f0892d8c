"""`recurrence.scan` through flash-linear-attention's kernels."""

import functools
import itertools
from collections.abc import Sequence

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from fla.utils import IS_NVIDIA_BLACKWELL, TRITON_ABOVE_3_7_1
from torch import Tensor

# The library subtracts running sums of log decays, so a huge one would round its neighbours away.
# In 16 bits, this much already leaves nothing of a state.
_STRONGEST_LOG_DECAY = -30.0


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    initial: Tensor | None,
    lengths: Sequence[int],
    *,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Products are in `dtype`.

    The library builds other kernels for other types, and for no initial state. So every call takes
    one form, which is the one that had the trial.
    """
    if IS_NVIDIA_BLACKWELL and not TRITON_ABOVE_3_7_1:
        # The library warns of illegal memory accesses, after which a trial could not fall back.
        raise RuntimeError("on this GPU, flash-linear-attention needs Triton 3.7.1 or newer")
    heads = v.shape[1]
    if initial is None:
        initial = v.new_zeros(len(lengths), heads, k.shape[2], v.shape[2], dtype=torch.float32)
    on_host, on_device = _boundaries(tuple(lengths), v.device, torch.is_inference_mode_enabled())
    q, k = q.to(dtype), k.to(dtype)
    if beta is None:
        kernel = chunk_simple_gla  # which has no grouped heads
        q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    else:
        kernel = functools.partial(chunk_gated_delta_rule, beta=beta.float()[None])
    with torch.autocast(v.device.type, enabled=False):
        out, final = kernel(
            q=q[None],
            k=k[None],
            v=v.to(dtype)[None],
            g=log_decay.float().clamp(min=_STRONGEST_LOG_DECAY)[None],
            scale=1.0,
            initial_state=initial.float(),
            output_final_state=True,
            cu_seqlens=on_device,
            cu_seqlens_cpu=on_host,
        )
    return out.squeeze(0).to(v.dtype), final


@functools.lru_cache(maxsize=16)
def _boundaries(
    lengths: tuple[int, ...], device: torch.device, inference: bool
) -> tuple[Tensor, Tensor]:
    """The same tensors for every layer, since the library keeps its tables by their identity.

    `inference` is in the key because a tensor made in that mode cannot serve a backward pass.
    """
    on_host = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    return on_host, on_host.to(device)
