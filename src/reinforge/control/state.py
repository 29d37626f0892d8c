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


def gather(holders: Mapping[str, Stateful]) -> State:
    """Several states as one, each under its holder's name."""
    return {f"{n}.{key}": t for n, x in holders.items() for key, t in x.state_dict().items()}


def scatter(holders: Mapping[str, Stateful], state: State) -> None:
    for name, holder in holders.items():
        holder.load_state_dict(under(name, state))


def under(name: str, state: State) -> State:
    return {k.removeprefix(f"{name}."): t for k, t in state.items() if k.startswith(f"{name}.")}


def from_json(value: Any) -> Tensor:
    """JSON values, such as parts' memories, as a tensor of bytes."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def to_json(tensor: Tensor) -> Any:
    return json.loads(tensor.cpu().numpy().tobytes())


def write_state(path: Path, state: State) -> None:
    tensors = {name: _apart(tensor.detach().cpu()) for name, tensor in state.items()}
    try:
        safetensors.torch.save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def read_state(path: Path) -> State:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore it.") from None


def _apart(tensor: Tensor) -> Tensor:
    """The format refuses tensors that share memory, as the views of a flat buffer do."""
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return (tensor if is_whole else tensor.clone()).contiguous()
