"""The choice between the plain kernels of a linear recurrence and the tuned ones."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reinforge.kernels.recurrent import cpu_step
from reinforge.kernels.recurrent.recurrence import Recurrence, RecurrenceShape
from reinforge.kernels.trial import passes_trial

# Uneven, and long enough to be typical: the library picks its tile sizes by timing its first call.
_TRIAL_LENGTHS = (70, 1, 1500, 477)
_TRIAL_SLOTS = (3, 0, 1, 0, 4)

# transformers imports the library for a hybrid model on any device. Only CUDA uses it here.
warnings.filterwarnings("ignore", "Triton is not supported on current platform", module="fla")


def choose_recurrence(
    device: torch.device, dtype: torch.dtype, shapes: Sequence[RecurrenceShape]
) -> Recurrence:
    """Each tuned kernel that agrees with the plain one on all of `shapes`; else the plain."""
    plain = Recurrence()
    step, scan = _candidates(device, dtype, shapes)

    def choose(name: str, results: Callable, tuned: Callable | None, twin: Callable) -> Callable:
        if tuned is None:
            return twin
        for shape in dict.fromkeys(shapes):
            found = functools.partial(results, shape, device, dtype, tuned)
            expected = functools.partial(results, shape, device, dtype, twin)
            if not passes_trial(name, found, expected, dtype):
                return twin
        return tuned

    with torch.inference_mode(False), torch.enable_grad():
        return Recurrence(
            step=choose("recurrent decoding", _step_results, step, plain.step),
            scan=choose("recurrent scans", _scan_results, scan, plain.scan),
        )


def _candidates(
    device: torch.device, dtype: torch.dtype, shapes: Sequence[RecurrenceShape]
) -> tuple[Callable | None, Callable | None]:
    """The step and the scan that are worth a trial."""
    state_bytes = max((4 * s.heads * s.key_width * s.value_width for s in shapes), default=0)
    if device.type == "cpu" and state_bytes >= cpu_step.SMALLEST_STATE_BYTES:
        return cpu_step.step, None
    if device.type != "cuda" or not shapes:
        return None, None
    return _cuda_candidates(dtype)


def _cuda_candidates(dtype: torch.dtype) -> tuple[Callable, Callable | None]:
    # They import when called, inside their trial, so that a missing library is one more reason.
    def step(*arguments: Any) -> Tensor:
        from reinforge.kernels.recurrent import triton_step

        return triton_step.step(*arguments)

    def scan(*arguments: Any) -> tuple[Tensor, Tensor]:
        from reinforge.kernels.recurrent import fla_scan

        return fla_scan.scan(*arguments, dtype=dtype)

    # In float32 the library would round its products to TF32.
    return step, None if dtype == torch.float32 else scan


def _scan_results(
    shape: RecurrenceShape, device: torch.device, dtype: torch.dtype, scan: Callable
) -> list[Tensor]:
    """Outputs, final states, and every gradient of a random function of both."""
    normal = _normal(device)
    *tokens, initial = _inputs(shape, sum(_TRIAL_LENGTHS), len(_TRIAL_LENGTHS), dtype, normal)
    leaves = [x.requires_grad_() for x in (*tokens, initial) if x is not None]
    results = scan(*tokens, initial, _TRIAL_LENGTHS)
    weights = [normal(*x.shape).to(x.dtype) for x in results]
    return [*(x.detach() for x in results), *torch.autograd.grad(results, leaves, weights)]


def _step_results(
    shape: RecurrenceShape, device: torch.device, dtype: torch.dtype, step: Callable
) -> list[Tensor]:
    """Outputs and states, but for the padding in slot 0."""
    slots = torch.tensor(_TRIAL_SLOTS, device=device)
    inputs = _inputs(shape, len(slots), max(_TRIAL_SLOTS) + 1, dtype, _normal(device))
    return [step(*inputs, slots)[slots > 0], inputs[-1][1:]]


def _normal(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return functools.partial(torch.randn, generator=generator, device=device, dtype=torch.float32)


def _inputs(
    shape: RecurrenceShape,
    tokens: int,
    states: int,
    dtype: torch.dtype,
    normal: Callable[..., Tensor],
) -> list:
    """q, k, v, log_decay, beta and states, at sizes that give each term a share of the results."""
    key_heads, heads, key_width, value_width, delta = shape
    q, k = ((normal(tokens, key_heads, key_width) * key_width**-0.5).to(dtype) for _ in "qk")
    v = normal(tokens, heads, value_width).to(dtype)
    rates = torch.logspace(-3, 0, heads, device=v.device)  # some heads remember many chunks
    log_decay = -normal(tokens, heads).abs() * rates
    beta = normal(tokens, heads).sigmoid().to(dtype) if delta else None
    return [q, k, v, log_decay, beta, normal(states, heads, key_width, value_width) / 4]
