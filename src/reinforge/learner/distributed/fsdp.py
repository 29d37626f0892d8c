"""A network under FSDP2, which is applied from outside."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from reinforge.learner.distributed.sharded_loading import swap_parameters
from reinforge.models.networks.network import Network, Outputs
from reinforge.models.networks.probe import choose_path


class ShardedNetwork:
    """Each pass gathers the layers one by one, so all learners must make it together.

    The rest stays whole from the first pass until `release`: embeddings, output layer and any
    vision tower. A learner may use those as often as it likes, and their gradients are summed over
    learners with the trunk's next backward pass.
    """

    def __init__(self, network: Network, mesh: DeviceMesh, longest: int) -> None:
        """The network's parameters are scattered already, and some may be another's too."""
        self._network = network
        self._root = _sharded(network, mesh)
        with torch.no_grad():
            self._root(lambda: choose_path(network, longest))
            self.release()
            self._filler = self._root(network.probe_sequences)[:1]
        self.release()

    def run(self, work: Callable[[], Outputs] | None) -> Outputs:
        """A learner that has no work for it passes a few tokens."""
        return self._root(work or (lambda: self._network.outputs(self._filler)))

    def release(self) -> None:
        """Keep only this learner's rows. Passes that no backward pass followed are forgotten."""
        self._root.reset_iter_state()


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _sharded(network: Network, mesh: DeviceMesh) -> Any:
    model, root = network.model, _Root(network.model)
    held = dict(model.named_parameters())
    whole = {parameter for parameter in held.values() if not isinstance(parameter, DTensor)}
    layers = list(_layers(network.body, Counter(map(id, _every_use(model)))))
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    if any(p.requires_grad and id(p) not in inside for p in held.values()):
        model.enable_input_require_grads()  # then every pass has the same way back, image or none

    def blank(_: str, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return parameter
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        return nn.Parameter(empty, parameter.requires_grad)

    swap_parameters(model, blank)  # FSDP splits these, and then takes ours in their place
    for module in (*layers, root):
        module.register_forward_hook(_without_views)
        unit: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=module is not root, ignored_params=whole
        )
        unit.set_reshard_after_backward(module is not root, recurse=False)
        unit.set_reduce_scatter_unused_params(True, recurse=False)  # such as an unused expert's
        # A sum, and not a mean: the loss's weights are those of the whole batch.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    swap_parameters(model, lambda name, _: held[name])
    return root


def _without_views(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """A view that was then changed in place would lose the hook that gathers for its backward."""
    return tree_map_only(Tensor, lambda x: x.clone() if x.grad_fn and x._is_view() else x, outputs)


def _layers(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The layers that share no parameter with another part."""
    for child in module.children():
        if not isinstance(child, GradientCheckpointingLayer):
            yield from _layers(child, uses)
        elif all(uses[key] == count for key, count in Counter(map(id, _every_use(child))).items()):
            yield child


def _every_use(module: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for _, parameter in module.named_parameters(remove_duplicate=False))
