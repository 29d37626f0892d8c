"""Small networks on a model's last hidden state, and their files."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from reinforge.core.errors import UserError

# In a checkpoint and in a model's folder. It is a folder because servers load every safetensors
# file that lies beside a model's own. It also holds the trained models that heads sit on.
HEADS_FOLDER = "heads"
HEADS_FILE = f"{HEADS_FOLDER}/heads.safetensors"


class Head(nn.Module):
    """Linear, or with one hidden layer, in float32. Unless it is orthonormal, it starts at 0."""

    def __init__(
        self,
        width: int,
        outputs: int = 1,
        hidden: int | None = None,
        bias: bool = True,
        orthonormal: bool = False,
    ) -> None:
        super().__init__()
        self.sizes = {"width": width, "outputs": outputs, "hidden": hidden}
        self.sizes |= {"bias": bias, "orthonormal": orthonormal}
        self.hidden = nn.Linear(width, hidden) if hidden else None
        self.out = nn.Linear(hidden or width, outputs, bias)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)
        if orthonormal:  # the same for every seed, so that runs can be averaged
            nn.init.orthogonal_(self.out.weight, generator=torch.Generator().manual_seed(0))

    @property
    def matrix(self) -> Tensor:
        """The last layer's weights, as they are applied."""
        if not self.sizes["orthonormal"]:
            return self.out.weight
        rows: list[Tensor] = []
        for row in self.out.weight:  # Gram-Schmidt
            rest = row - sum((row @ done) * done for done in rows)
            rows.append(nn.functional.normalize(rest, dim=0))
        return torch.stack(rows)

    def forward(self, states: Tensor) -> Tensor:
        """[tokens] for one output, else [tokens, outputs]."""
        states = states.to(self.out.weight.dtype)
        if self.hidden is not None:
            states = nn.functional.gelu(self.hidden(states))
        return nn.functional.linear(states, self.matrix, self.out.bias).squeeze(-1)


def write_heads(heads: Mapping[str, Head], folder: Path) -> None:
    states = (head.state_dict(prefix=f"{label}.") for label, head in heads.items())
    tensors = {name: tensor.contiguous() for state in states for name, tensor in state.items()}
    sizes = {label: head.sizes for label, head in heads.items()}
    (folder / HEADS_FOLDER).mkdir(exist_ok=True)
    save_file(tensors, folder / HEADS_FILE, {"sizes": json.dumps(sizes)})


def read_heads(folder: Path) -> dict[str, Head]:
    """The heads that a checkpoint or a model's folder holds, by label; often none."""
    file = folder / HEADS_FILE
    if not file.exists():
        return {}
    try:
        with safe_open(file, "pt") as saved, torch.random.fork_rng():
            heads = {k: Head(**v) for k, v in json.loads(saved.metadata()["sizes"]).items()}
            for label, head in heads.items():
                weights = {k: saved.get_tensor(f"{label}.{k}") for k in head.state_dict()}
                head.load_state_dict(weights)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{file} is damaged ({error}). Restore it.") from None
    return heads
