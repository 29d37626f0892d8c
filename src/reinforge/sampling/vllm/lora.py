"""A PEFT model's LoRA factors, under the names and at the scale by which vLLM reads them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from reinforge.core.errors import UserError
from reinforge.sampling.vllm.tokens import BUILT_IN

FACTOR = re.compile(r"(.+)\.lora_([AB])\.default\.weight")
_WRAPPED = ".base_layer"
_STACKS = {"gate_up_proj": _WRAPPED, "down_proj": ""}  # vLLM tells them apart by this ending


class LoraLayout:
    """Each layer's scale is folded into its second factor, so the files' own scale is 1.

    vLLM would not find the scale of a stack of experts, which PEFT keeps under another name.
    """

    def __init__(self, model: Any) -> None:
        self.rank = 1  # the largest
        self.experts: set[str] = set()  # the server's names of the adapted layers of experts
        self._layers: dict[str, tuple[str, float]] = {}  # the server's name, and the scale
        self._blanks: dict[str, tuple[int, int]] = {}  # of stacks, as it needs both of a layer's
        for name, layer in model.named_modules():
            if "default" in getattr(layer, "lora_A", ()):
                is_stack = hasattr(layer, "parameter_name")  # PEFT's wrapper of a bare parameter
                served = self._stack(model, name, layer) if is_stack else name
                self._layers[name] = served, layer.scaling["default"]
                self.rank = max(self.rank, layer.r["default"])

    def config(self) -> dict[str, Any]:
        targets = {name.removesuffix(_WRAPPED) for name, _ in self._layers.values()}
        sizes = {"r": self.rank, "lora_alpha": self.rank}
        return {"peft_type": "LORA", "target_modules": sorted(targets), **sizes}

    def tensors(self, trained: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        factors = {}
        for name, tensor in trained:
            match = FACTOR.fullmatch(name)
            assert match is not None
            (served, scale), factor = self._layers[match[1]], match[2]
            value = tensor.detach().cpu().contiguous()
            factors[_key(served, factor)] = value * scale if factor == "B" else value
        absent = self._blanks.keys() - factors.keys()
        return factors | {key: torch.zeros(self._blanks[key]) for key in absent}

    def _stack(self, model: Any, name: str, layer: Any) -> str:
        experts = layer.get_base_layer()
        weights: Mapping[str, Tensor] = dict(experts.named_parameters(recurse=False))
        if layer.parameter_name not in _STACKS or not weights.keys() >= _STACKS.keys():
            raise UserError(
                f"model.adapter: vLLM takes LoRA on linear layers and on gated experts, and not on "
                f"{name}.{layer.parameter_name}. Set model.adapter.experts=false and unset any "
                f"target_parameters, or {BUILT_IN}."
            )
        served = _as_in_files(model, name.replace(_WRAPPED, ""), weights["down_proj"])
        self.experts.add(served)
        for stack, ending in _STACKS.items():
            count, outputs, inputs = weights[stack].shape
            if getattr(experts, "is_transposed", False):
                outputs, inputs = inputs, outputs
            self._blanks[_key(served + ending, "A")] = count, inputs
            self._blanks[_key(served + ending, "B")] = outputs, count
        return served + _STACKS[layer.parameter_name]


def _as_in_files(model: Any, experts: str, stack: Tensor) -> str:
    """vLLM names layers as checkpoints do. transformers renames some, such as Mixtral's experts."""
    stored = next(iter(revert_weight_conversion(model, {f"{experts}.down_proj": stack.detach()})))
    parent, found, _ = stored.partition(".experts.")
    return f"{parent}.experts" if found else experts


def _key(layer: str, factor: str) -> str:
    return f"base_model.model.{layer}.lora_{factor}.weight"
