"""Sets PyTorch up for small networks."""

import contextlib
from collections.abc import Iterator

import torch

from reinforge.config.settings.control import LoopSettings
from reinforge.control.spaces import Spaces
from reinforge.core.errors import UserError


def device_of(settings: LoopSettings) -> torch.device:
    try:
        probe = torch.zeros(1, device=settings.device)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"control.device = {settings.device!r} cannot be used here ({cause}). Choose cpu."
        ) from None
    return probe.device


@contextlib.contextmanager
def cpu_settings(settings: LoopSettings, spaces: Spaces) -> Iterator[None]:
    """For the calling thread. It flushes denormals: Adam's moments decay to them, and are slow."""
    before = torch.get_num_threads()
    torch.set_num_threads(settings.threads or (before if spaces.observation.has_images else 1))
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
