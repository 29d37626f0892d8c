"""A tuned kernel is used only once it has given the plain kernel's results on this device."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

log = logging.getLogger("reinforge")

# The largest error of a tensor, relative to its norm, that rounding can explain.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

# For each kernel that this process has tried: why it is not used, or None if it is.
outcomes: dict[str, str | None] = {}

Results = Callable[[], Sequence[Tensor]]


def passes_trial(name: str, tuned: Results, plain: Results, dtype: torch.dtype) -> bool:
    """Whether `tuned` runs and agrees with `plain`. If not, the log says why."""
    try:
        reason = _mismatch(tuned(), plain(), TOLERANCES[dtype])
    except Exception as error:  # a compiler, a driver or a library may raise anything
        if isinstance(error, torch.OutOfMemoryError):  # which says nothing of the kernel
            raise
        reason = f"it failed ({type(error).__name__}: {str(error).strip():.300})"
    if reason and outcomes.get(name) != reason:
        log.warning(f"The tuned kernel for {name} is not used, because {reason}. Runs are slower.")
    outcomes[name] = outcomes.get(name) or reason
    return reason is None


def _mismatch(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    for tuned, plain in zip(found, expected, strict=True):
        if tuned.shape != plain.shape:
            return f"it gives the shape {tuple(tuned.shape)} in place of {tuple(plain.shape)}"
        error, size = (tuned.float() - plain.float()).norm().item(), plain.float().norm().item()
        if not error <= tolerance * size + 1e-12:
            return f"its results differ from the plain kernel's by {error / (size or 1):.2g}"
    return None
