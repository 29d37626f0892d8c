"""What checkpoints keep: named tensors, as a module's `state_dict` gives them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from reinforge.core.errors import UserError

State = dict[str, Tensor]


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


def join_states(objects: Mapping[str, Stateful]) -> State:
    """Several states as one, each under its holder's name."""
    return {f"{n}.{key}": t for n, x in objects.items() for key, t in x.state_dict().items()}


def load_states(objects: Mapping[str, Stateful], state: State) -> None:
    for name, owner in objects.items():
        owner.load_state_dict(substate(name, state))


def substate(name: str, state: State) -> State:
    return {k.removeprefix(f"{name}."): t for k, t in state.items() if k.startswith(f"{name}.")}


def pack_json(value: Any) -> Tensor:
    """JSON values, such as parts' memories, as a tensor of bytes."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack_json(tensor: Tensor) -> Any:
    return json.loads(tensor.cpu().numpy().tobytes())


def write_state(path: Path, state: State) -> None:
    tensors = {name: _unshared(tensor.detach().cpu()) for name, tensor in state.items()}
    try:
        safetensors.torch.save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def read_state(path: Path) -> State:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore it.") from None


def _unshared(tensor: Tensor) -> Tensor:
    """The format refuses tensors that share memory, as the views of a flat buffer do."""
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return (tensor if is_whole else tensor.clone()).contiguous()
