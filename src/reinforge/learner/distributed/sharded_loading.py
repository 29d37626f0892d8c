"""Loading a model once, on the first learner's CPU, and handing each learner its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.loading.load import inner, load_model, skeleton
from reinforge.models.loading.quantization import quantized


@dataclass(frozen=True)
class _Metadata:
    """All of a loaded model that its skeleton may lack, but for the parameters' values."""

    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]
    trained: set[str]
    buffers: dict[str, Tensor]
    generation: Any

    @staticmethod
    def of(model: Any) -> "_Metadata":
        named = dict(model.named_parameters())
        return _Metadata(
            {name: parameter.shape for name, parameter in named.items()},
            {name: parameter.dtype for name, parameter in named.items()},
            {name for name, parameter in named.items() if parameter.requires_grad},
            dict(model.named_buffers(remove_duplicate=False)),
            model.generation_config,
        )

    def completes(self, model: nn.Module) -> bool:
        """Not where loading unties weights, or an adapter keeps tensors outside its state."""
        built, tables = _Metadata.of(model), ("_parameters", "_buffers")
        loose = [v for part in model.modules() for k, v in vars(part).items() if k not in tables]
        lacks = any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(loose))
        is_alike = built.shapes == self.shapes and built.buffers.keys() == self.buffers.keys()
        return is_alike and not lacks


def load_whole(source: ModelSource, hardware: Hardware, seed: int, trains: bool = True) -> Any:
    """Load on the CPU, unless the base has 4 bits, which are made on its device."""
    cpu = replace(hardware, device=torch.device("cpu"))
    return load_model(source, hardware if quantized(source, trains) else cpu, seed, trains)


def load_scattered(
    source: ModelSource, hardware: Hardware, seed: int, frozen: bool, mesh: DeviceMesh
) -> Any:
    """The transformers or PEFT model, with parameters that are split along their first dimension.

    A 4-bit base cannot be split. Each learner holds all of it, and its rows of the adapter.
    """
    if is_quantized := quantized(source, not frozen):
        wrapper = load_whole(source, hardware, seed, not frozen)
        metadata = _Metadata.of(inner(wrapper))
    else:
        wrapper, metadata = _load_on_first(source, hardware, seed, not frozen)

    def scattered(name: str, parameter: Tensor) -> Tensor:
        if is_quantized and name not in metadata.trained:
            return parameter
        if not parameter.ndim:
            raise UserError(
                f"{source.settings.name} cannot be sharded, since its {name} is a single number. "
                "Set cluster.learners=1."
            )
        dtype = hardware.dtype if frozen else metadata.dtypes[name]
        whole = torch.empty(parameter.shape, dtype=dtype, device=hardware.device)
        if distributed.get_rank() == 0:
            whole.copy_(parameter.detach())
        return nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)]), name in metadata.trained)

    swap_parameters(inner(wrapper), scattered)
    return wrapper


def swap_parameters(model: nn.Module, new: Callable[[str, Tensor], Tensor]) -> None:
    """Replace each parameter, given its name, and let the old one go. Tied ones stay tied."""
    places: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        places.setdefault(id(parameter), []).append(name)
    for names in places.values():
        replacement = new(names[0], model.get_parameter(names[0]))
        for name in names:
            _assign(model, name, replacement)


def _load_on_first(
    source: ModelSource, hardware: Hardware, seed: int, trains: bool
) -> tuple[Any, _Metadata]:
    """The first learner's model has its weights. The others' need only their shapes."""
    is_first = distributed.get_rank() == 0
    wrapper = load_whole(source, hardware, seed, trains) if is_first else skeleton(source)
    sent: list[Any] = [_Metadata.of(inner(wrapper)) if is_first else None]
    distributed.broadcast_object_list(sent)
    metadata: _Metadata = sent[0]
    if not metadata.completes(inner(wrapper)):
        wrapper = load_whole(source, hardware, seed, trains)
    model = inner(wrapper)
    model.generation_config = metadata.generation
    for name, buffer in metadata.buffers.items():
        _assign(model, name, buffer.to(hardware.device))
    return wrapper, metadata


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
