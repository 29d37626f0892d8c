"""The stages' two ways into Reinforge: a training run, and a loaded network."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import reinforge
from reinforge.config.resolve import flag_layers, resolve
from reinforge.models.devices import choose_hardware
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import load_network
from reinforge.models.networks.network import Network

from .machine import DEVICE
from .stages import Context


def train(
    context: Context,
    settings: dict[str, Any],
    steps: int,
    on_step: Callable[[dict[str, Any]], object],
    **arguments: Any,
) -> None:
    """A run that saves no weights, which would take longer than its steps."""

    def after(metrics: dict[str, Any]) -> None:
        on_step(metrics)
        if metrics["step"] == steps:
            raise SystemExit

    chosen = [{"model.device": DEVICE, "grading.in_process": True}, settings, *context.overrides]
    with tempfile.TemporaryDirectory(dir=context.work) as out, contextlib.suppress(SystemExit):
        reinforge.train(out=out, steps=steps + 1, set=chosen, on_step=after, **arguments)


def network_of(context: Context, folder: str, longest: int, trains: bool, **model: Any) -> Network:
    overrides = [{"model.device": DEVICE}, *context.overrides, {"model": model}]
    settings = resolve(flag_layers({"model": folder, "data": "unused"}, overrides)).model
    return load_network(open_model(settings), choose_hardware(settings), 0, longest, trains)
