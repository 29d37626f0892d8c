"""Checks how a model treats an image by the arguments that its layers get.

Those are exact in any precision, while rounding in 16 bits can hide a wrong mask in the outputs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.core.virtual_tokens import FIRST_IMAGE
from reinforge.models.networks.vision import VisionNetwork, ahead_of

Arguments = dict[nn.Module, dict[str, Any]]


def image_mismatch(network: VisionNetwork) -> str | None:
    """Why the fast path cannot show this model an image. Finds the layers that look ahead."""
    ids = network.probe_sequences()[-1]
    if ids.max() < FIRST_IMAGE:
        return None
    body, implementation = network.body, network.body.config._attn_implementation
    layers = [module for module in body.modules() if type(module).__name__.endswith("Attention")]
    expected = _arguments([body, *layers], lambda: network.plain(ids[None]))
    order = np.arange(len(ids))
    later, in_image = order > order[:, None], order <= (order + ahead_of(ids))[:, None]
    for layer in layers:
        if (mask := expected.get(layer, {}).get("attention_mask")) is None:
            continue
        visible = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().numpy()
        if (visible & later).any():
            if not np.array_equal(visible & later, in_image & later):
                return "its prompts' tokens see later ones, in another way than within an image"
            network.looking_ahead.add(layer)
    body.set_attn_implementation(network.attention_name)
    network.fast = True
    found = _arguments([body, *layers], lambda: network.outputs([ids]))
    body.set_attn_implementation(implementation)
    for name, value in expected[body].items():
        is_ours = name in ("attention_mask", "cache") or found[body].get(name) is not None
        if isinstance(value, Tensor | list) and not is_ours and not name.endswith("type_ids"):
            return f"its language model is given `{name}` with an image"
    for layer in layers:
        ours, theirs = (x.get(layer, {}).get("position_embeddings") for x in (found, expected))
        if theirs and not (ours and all(map(_close, ours, theirs))):
            return "it gives an image's tokens positions of its own"
    return None


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-2)


def _arguments(modules: list[nn.Module], run: Callable[[], object]) -> Arguments:
    """The keyword arguments that each module is called with, once earlier hooks have run."""
    seen: Arguments = {}

    def note(module: nn.Module, _: Any, options: dict[str, Any], __: Any) -> None:
        seen[module] = options

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        run()
    return seen
