"""Trained parameters as the files that a server loads: a whole model's, or an adapter's."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from reinforge.core.errors import UserError
from reinforge.models.files.source import ModelSource
from reinforge.models.loading.load import inner, skeleton
from reinforge.models.loading.quantization import quantized
from reinforge.models.networks.network import trainable
from reinforge.models.networks.vision import vision_parameters
from reinforge.sampling.vllm.lora import FACTOR, LoraLayout
from reinforge.sampling.vllm.server import Server
from reinforge.sampling.vllm.tokens import BUILT_IN

_FILE_BYTES = 2**29  # no more than this, and one tensor, is in memory at a time
_HEAD = "lm_head"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM makes room for


class WeightFiles(Protocol):
    options: list[str]  # that the server needs for it
    is_complete: bool  # the files hold every weight that the server has

    async def inspect(self, server: Server) -> None:
        """Learn what this server needs, before anything is written."""

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None: ...

    async def load(self, server: Server, folder: Path) -> str | None:
        """Gives the model for requests to name, if it is not the server's own."""


def weight_files_for(source: ModelSource, dtype: torch.dtype) -> WeightFiles:
    """Refuses a policy that vLLM cannot hold."""
    if source.config.is_encoder_decoder:
        raise UserError(
            f"Through vLLM only decoder-only models sample, and {source.settings.name} is "
            f"not one. Choose another, or {BUILT_IN}."
        )
    if source.settings.train_vision:
        raise UserError(
            f"model.train_vision: vLLM is given no images or vision tower. Unset it, or {BUILT_IN}."
        )
    if source.settings.bits:
        raise UserError(
            f"model.bits = 4: vLLM would sample from a base that is not rounded as the learner's "
            f"is. Unset it, or {BUILT_IN}."
        )
    if source.quantization and (not source.has_adapter or quantized(source).linear):
        raise UserError(
            f"{source.base} is stored quantised, which vLLM takes only under an adapter, and not "
            f"from bitsandbytes. Choose the model that it was made from, or {BUILT_IN}."
        )
    model = skeleton(source)
    unserved = vision_parameters(model) if source.vision else []
    weight_files = _Adapter(model) if source.has_adapter else _WholeModel(model, dtype, unserved)
    if source.vision:
        weight_files.options.append("--language-model-only")
    return weight_files


class _WholeModel:
    def __init__(self, model: Any, dtype: torch.dtype, unserved: Iterable[Tensor]) -> None:
        self.options: list[str] = []
        # A buffer in the checkpoint, such as a router's bias, is not trained and so is not sent.
        held, absent = model.state_dict(keep_vars=True).values(), set(map(id, unserved))
        self.is_complete = all(tensor.requires_grad or id(tensor) in absent for tensor in held)
        self._model, self._dtype = model, dtype
        self._tied: str | None = None  # the parameter that is sent as the output layer too

    async def inspect(self, server: Server) -> None:
        """An output layer that is tied to the embeddings may hold a packed copy of them, as it does
        on a CPU. A reload leaves that copy stale, unless the layer is sent under its own name.
        """
        is_tied = getattr(self._model.config, "tie_word_embeddings", False)
        if is_tied and f"({_HEAD})" in await server.layers():
            embeddings = self._model.get_input_embeddings().weight
            self._tied = next(n for n, p in self._model.named_parameters() if p is embeddings)

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        for index, part in enumerate(self._parts(tensors)):
            # Some models, such as mixtures of experts, are laid out differently in their files.
            saved = revert_weight_conversion(self._model, part)
            saved = {name: tensor.contiguous() for name, tensor in saved.items()}
            if self._tied and self._tied in part:
                saved[f"{_HEAD}.weight"] = part[self._tied].clone()
            save_file(saved, folder / f"model-{index:05}.safetensors")

    async def load(self, server: Server, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await server.call("/collective_rpc", call)

    def _parts(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        part, size = dict[str, Tensor](), 0
        for name, tensor in tensors:
            dtype = self._dtype if tensor.ndim > 1 else tensor.dtype  # vLLM keeps some in float32
            part[name] = tensor.detach().to("cpu", dtype)
            if (size := size + part[name].nbytes) >= _FILE_BYTES:
                yield part
                part, size = {}, 0
        if part:
            yield part


class _Adapter:
    """Each version is a new model to the server, so nothing that it cached can be reused."""

    is_complete = False

    def __init__(self, model: Any) -> None:
        config = getattr(model, "peft_config", {}).get("default")
        if (
            config is None
            or not all(map(FACTOR.fullmatch, trainable(model)))
            or config.init_lora_weights in ("pissa", "olora")  # these change the base
        ):
            raise UserError(
                "model.adapter: vLLM takes only lora and rslora, with nothing else trained. "
                f"Choose one of those, or {BUILT_IN}."
            )
        self._layout = layout = LoraLayout(inner(model))
        if not (room := next((size for size in _LORA_RANKS if size >= layout.rank), None)):
            raise UserError(
                f"model.adapter.rank = {layout.rank}: vLLM takes at most {_LORA_RANKS[-1]}. "
                f"Lower it, or {BUILT_IN}."
            )
        self.options = ["--enable-lora", f"--max-lora-rank={room}"]
        if layout.experts:  # without it, only some architectures take them as stacks
            self.options.append("--enable-mixed-moe-lora-format")
        self._loaded: str | None = None

    async def inspect(self, server: Server) -> None:
        """It would pass over factors for experts that it knows by another name, and not say so."""
        layers = await server.layers() if self._layout.experts else ""
        for name in self._layout.experts:
            if not all(part.isdigit() or f"({part})" in layers for part in name.split(".")[-2:]):
                raise UserError(
                    f"{server} has no layer {name}, so it cannot take LoRA on this model's "
                    f"experts. Set model.adapter.experts=false, or {BUILT_IN}."
                )

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        save_file(self._layout.tensors(tensors), folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self._layout.config()))

    async def load(self, server: Server, folder: Path) -> str:
        stacked = {"is_3d_lora_weight": bool(self._layout.experts)}
        adapter = {"lora_name": folder.name, "lora_path": str(folder)}
        await server.call("/v1/load_lora_adapter", adapter | stacked)
        earlier, self._loaded = self._loaded, folder.name
        if earlier:
            await server.call("/v1/unload_lora_adapter", {"lora_name": earlier})
        return folder.name
