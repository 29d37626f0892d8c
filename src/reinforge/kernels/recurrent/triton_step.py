"""`recurrence.step` as one Triton kernel, which reads and writes each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # elements of a state in one program: 32 registers for each of its 128 threads


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
) -> Tensor:
    (rows, heads, value_width), (_, key_heads, key_width) = v.shape, k.shape
    block_k = triton.next_power_of_2(key_width)
    block_v = min(triton.next_power_of_2(value_width), max(_TILE // block_k, 8))
    out = v.new_empty(v.shape)
    strength = log_decay if beta is None else beta  # is not read without the delta rule
    inputs = (q, k, v, log_decay, strength, states, slots)
    with torch.cuda.device_of(v):
        _step[rows, heads, triton.cdiv(value_width, block_v)](
            out,
            *inputs,
            *(x.stride() for x in inputs),
            HEADS=heads,
            GROUP=heads // key_heads,
            K=key_width,
            V=value_width,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
            DELTA=beta is not None,
        )
    return out


@triton.jit
def _step(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    decay_strides: tl.tuple,
    beta_strides: tl.tuple,
    state_strides: tl.tuple,
    slot_strides: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """The columns of a state do not interact, so each program takes a few whole columns."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    query = _vector(q, q_strides, row, head // GROUP, i, K)[:, None]
    key = _vector(k, k_strides, row, head // GROUP, i, K)[:, None]
    u = _vector(v, v_strides, row, head, j, V)
    rate = tl.load(log_decay + row * decay_strides[0] + head * decay_strides[1]).to(tl.float32)

    slot = tl.load(slots + row * slot_strides[0])
    tile = states + slot * state_strides[0] + head * state_strides[1]
    tile = tile + i[:, None] * state_strides[2] + j[None, :] * state_strides[3]
    inside = (i[:, None] < K) & (j[None, :] < V)
    state = tl.load(tile, inside, 0.0) * tl.exp(rate)
    if DELTA:
        strength = tl.load(beta + row * beta_strides[0] + head * beta_strides[1]).to(tl.float32)
        u = strength * (u - tl.sum(state * key, 0))
    state += key * u[None, :]
    tl.store(tile, state, inside)
    result = tl.sum(state * query, 0).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * V + j, result, j < V)


@triton.jit
def _vector(
    x: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    pointers = x + row * strides[0] + head * strides[1] + i * strides[2]
    return tl.load(pointers, i < width, 0.0).to(tl.float32)
