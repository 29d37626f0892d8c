"""Checkpoints that are stored quantised, and which weights are held in 4 bits."""

from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from reinforge.core.errors import UserError
from reinforge.core.extras import require_extra
from reinforge.kernels.four_bit import Format
from reinforge.models.devices import Hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.layers.experts_weights import experts_in, projections

_BNB_4, _BNB_8 = "bitsandbytes_4bit", "bitsandbytes_8bit"
# These kernels pass no gradient back, or round a token's activations by its neighbours in the
# batch. So their weights are expanded as they load, and transformers' class says how.
_EXPANDED = {
    "mxfp4": "Mxfp4Config",
    "fp8": "FineGrainedFP8Config",
    "compressed-tensors": "CompressedTensorsConfig",
    _BNB_8: None,
}
_ORIGINAL = "choose the model that it was made from, with model.bits=4 if memory is short"


@dataclass(frozen=True)
class Quantized:
    """What is held in 4 bits."""

    linear: bool = False  # all but the output layer, by bitsandbytes
    experts: Format | None = None

    def __bool__(self) -> bool:
        return self.linear or self.experts is not None

    def parameters(self, model: Any) -> list[nn.Parameter]:
        """The parameters of a skeleton that would be held in 4 bits."""
        head = model.get_output_embeddings()
        found: list[Any] = [
            module.weight
            for name, module in model.named_modules()
            if self.linear and isinstance(module, nn.Linear) and module is not head
            if not name.endswith(".default")  # an adapter's
        ]
        stacks = [getattr(m, name) for m in experts_in(model) for name in projections(m)]
        return found + stacks if self.experts else found


def stored_method(source: ModelSource) -> str | None:
    """transformers' name for how the checkpoint is quantised."""
    if not (table := source.quantization):
        return None
    if table.get("load_in_4bit") or table.get("load_in_8bit"):
        return _BNB_4 if table.get("load_in_4bit") else _BNB_8
    return str(table.get("quant_method", "an unnamed method"))


def quantized(source: ModelSource, trains: bool = True) -> Quantized:
    """Refuses a checkpoint that cannot be used so. It reads no weights."""
    method, bits, name = stored_method(source), source.settings.bits, source.base
    if method in (_BNB_4, _BNB_8):
        require_extra(f"{name}, which is quantised with bitsandbytes,", "4bit")
    elif method == "compressed-tensors":
        require_extra(f"{name}, which is quantised with {method},", "compressed-tensors")
    elif method is None and bits:
        require_extra("model.bits = 4", "4bit")
    experts: Format | None = "nf4" if bits and source.settings.round_experts else None
    if method is None:
        return Quantized(bool(bits), experts)
    if method == _BNB_4:
        if trains and not source.has_adapter:
            raise UserError(
                f"{name} is stored in 4 bits, and such weights cannot be trained. Add --set "
                "model.adapter=lora, or choose the model that it was made from."
            )
        return Quantized(True, experts)
    if method == "mxfp4":  # it loses nothing by staying in 4 bits
        is_frozen = source.has_adapter or not (trains or source.settings.checkpoint)
        return Quantized(False, "mxfp4" if is_frozen else None)
    if method in _EXPANDED:
        return Quantized(False, experts)
    if trains or bits or method not in AUTO_QUANTIZER_MAPPING:
        what = "trained" if method in AUTO_QUANTIZER_MAPPING else "loaded"
        raise UserError(
            f"{name} is quantised with {method}, and cannot be {what} here. Instead, {_ORIGINAL}."
        )
    return Quantized()


def refuse_unused_bits(model: nn.Module, source: ModelSource) -> None:
    method = stored_method(source)
    if source.settings.bits and method in _EXPANDED and not experts_in(model):
        raise UserError(
            f"model.bits = 4: {source.base} is quantised with {method} already, and is expanded "
            "as it loads. Unset model.bits, or choose the model that it was made from."
        )


def loading_options(source: ModelSource, hardware: Hardware) -> dict[str, Any]:
    """For `from_pretrained`."""
    method = stored_method(source)
    if method is None and source.settings.bits:
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=hardware.dtype
        )
        return {"quantization_config": config}
    if kind := _EXPANDED.get(method or ""):
        table = (source.quantization or {}) | {"dequantize": True}
        return {"quantization_config": getattr(transformers, kind).from_dict(table)}
    return {}


def finish_loading(model: Any, source: ModelSource, hardware: Hardware) -> None:
    if stored_method(source) == _BNB_8:
        model.dequantize(model.dtype)
        model.is_loaded_in_8bit = False
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = hardware.dtype  # a checkpoint names its own
            # Otherwise bitsandbytes repacks the weights for a kernel that passes no gradient back.
            module.support_avx512bf16_for_cpu = False
