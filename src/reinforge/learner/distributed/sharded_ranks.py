"""A learner as one of several, each with its rows of the weights and its share of the work."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from reinforge.core.errors import UserError
from reinforge.core.records import Segment
from reinforge.learner.distributed.fsdp import ShardedNetwork
from reinforge.learner.distributed.sharded_loading import load_scattered, load_whole
from reinforge.learner.micro_batches import divide
from reinforge.learner.ranks import SingleRank
from reinforge.models.devices import Hardware
from reinforge.models.files.source import ModelSource
from reinforge.models.loading.load import inner, network_of
from reinforge.models.networks.network import Network, Outputs, trainable

T = TypeVar("T")


class ShardedRanks(SingleRank):
    """It is made after `rendezvous.join`. Each learner holds all of the heads, which are small.

    Only a trunk's passes need all learners at once, and they differ in which they need and how
    many. So before each, all say which trunks they want next, and any that does not want one fills
    in with a pass that has no weight. Output layers, heads and the loss run between a trunk's
    forward and backward passes, on a graph that is cut from it.
    """

    is_alone = False

    def __init__(self) -> None:
        self._rank, self._count = distributed.get_rank(), distributed.get_world_size()
        self.is_first = self._rank == 0
        self._origins: dict[Network, tuple[ModelSource, int]] = {}
        self._trunks: dict[str, ShardedNetwork] = {}
        self._cuts: list[tuple[Tensor, Tensor]] = []  # of each trunk: its end, and our leaf

    def load(
        self, source: ModelSource, hardware: Hardware, seed: int, longest: int, frozen: bool = False
    ) -> Network:
        kind = hardware.device.type
        if kind not in ("cpu", "cuda"):
            raise UserError(f"A model cannot be sharded on {kind}. Set cluster.learners=1.")
        if kind == "cuda":
            torch.cuda.set_device(hardware.device.index or 0)
        world = cast("distributed.ProcessGroup", distributed.group.WORLD)
        self._mesh, self._longest = DeviceMesh.from_group(world, kind), longest
        wrapper = load_scattered(source, hardware, seed, frozen, self._mesh)
        network = network_of(wrapper, source, hardware)
        self._origins[network] = source, seed
        return network

    def register(self, networks: Mapping[str, Network]) -> None:
        for label, network in networks.items():
            self._trunks[label] = ShardedNetwork(network, self._mesh, self._longest)

    def share(self, items: Sequence[T], turns_of: Callable[[T], Iterable[Segment]]) -> Sequence[T]:
        return divide(items, turns_of, self._count)[self._rank]

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        yield  # after an error the others are not waited for, since they may be anywhere
        while self._next_passes({}) is not None:
            self.backward()
        for trunk in self._trunks.values():
            trunk.release()

    def forward(self, passes: Mapping[str, Callable[[], Outputs]]) -> dict[str, Outputs]:
        outputs = None
        while passes and not outputs:
            outputs = self._next_passes(passes)
        return outputs or {}

    def backward(self) -> None:
        while self._cuts:
            end, leaf = self._cuts.pop()
            end.backward(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self._count if self.is_first else []
        # A view would be sent with all that it is a view of.
        on_cpu = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), value)
        distributed.gather_object(on_cpu, values or None, dst=0)
        return values

    def all_agree(self, claim: bool) -> bool:
        objections = torch.tensor([not claim], dtype=torch.int32)
        distributed.all_reduce(objections)
        return not objections.item()

    def total_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        if not isinstance(gradients[0], DTensor):  # a head's
            for gradient in gradients:
                distributed.all_reduce(gradient)
            return super().total_norm(gradients)
        square = nn.utils.get_total_norm(list(map(self.part, gradients))).double().square()
        distributed.all_reduce(square)
        return square.sqrt().float()

    def part(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @torch.no_grad()
    def fill(self, tensor: Tensor, whole: Tensor) -> None:
        if isinstance(tensor, DTensor):
            rows = -(-len(whole) // self._count)
            whole = whole[rows * self._rank : rows * (self._rank + 1)]
        self.part(tensor).copy_(whole)

    def write(self, tensors: Mapping[str, Tensor], file: Path) -> None:
        """Each writes its own rows, and the first joins them, a tensor at a time."""
        if not tensors:
            return super().write(tensors, file) if self.is_first else None
        # Joining would leave a tensor of no dimensions at 0.
        state = {name: x.detach() if x.ndim else x.reshape(1) for name, x in tensors.items()}
        state = {name: _as_floats(x) for name, x in state.items()}
        aside = file.with_suffix(".shards")
        writer = checkpoint.HuggingFaceStorageWriter(
            str(aside), save_distributed=True, enable_consolidation=True
        )
        try:
            checkpoint.save(state, storage_writer=writer)
        except checkpoint.CheckpointException as error:  # it is not an `Exception`
            cause, _ = next(iter(error.failures.values()))
            raise cause from error
        if self.is_first:
            (joined,) = aside.glob("*.safetensors")
            joined.replace(file)
            shutil.rmtree(aside)
        return None

    @torch.no_grad()
    def savable(self, network: Network) -> Any:
        source, seed = self._origins[network]
        wrapper = load_whole(source, network.hardware, seed) if self.is_first else None
        for name, parameter in trainable(network.model).items():
            whole = self.whole(parameter)
            if wrapper is not None:
                inner(wrapper).get_parameter(name).copy_(whole)
        return wrapper

    def _next_passes(
        self, wanted: Mapping[str, Callable[[], Outputs]]
    ) -> dict[str, Outputs] | None:
        """Join in what the learners do next. Gives what was wanted, if that was its turn.

        Passes without gradients go first, so that none comes between a forward and a backward
        pass. None means that no learner wants any more.
        """
        ours = torch.is_grad_enabled()
        votes = torch.zeros(2, len(self._trunks), dtype=torch.int32)
        votes[int(ours)] = torch.tensor([label in wanted for label in self._trunks])
        distributed.all_reduce(votes)
        if not votes.any():
            return None
        with_gradients = not votes[0].any()
        passes, outputs = wanted if with_gradients == ours else {}, {}
        with torch.set_grad_enabled(with_gradients):
            for label, count in zip(self._trunks, votes[int(with_gradients)], strict=True):
                if count:
                    outputs[label] = self._cut(self._trunks[label].run(passes.get(label)))
        return {label: outputs[label] for label in passes}

    def _cut(self, outputs: Outputs) -> Outputs:
        if not outputs.hidden.requires_grad:
            return outputs
        leaf = outputs.hidden.detach().requires_grad_()
        self._cuts.append((outputs.hidden, leaf))
        return outputs._replace(hidden=leaf)


def _as_floats(tensor: Tensor) -> Tensor:
    """torch joins only floating-point shards, so one-byte integers are written as float8's bits."""
    if tensor.is_floating_point():
        return tensor
    if not isinstance(tensor, DTensor):
        return tensor.view(torch.float8_e4m3fn)
    layout = tensor.device_mesh, tensor.placements
    rows = _as_floats(tensor.to_local())
    return DTensor.from_local(rows, *layout, shape=tensor.shape, stride=tensor.stride())
