"""What the sampler derives from a network's weights after each update, to run it faster."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.kernels.trial import passes_trial
from reinforge.models.attention.backend import decode_in_c
from reinforge.models.attention.tiles import TreeAttention
from reinforge.models.layers.fused_trunk import IN_C, IN_PYTORCH, FusedTrunk, rotation
from reinforge.models.layers.linear import Derived
from reinforge.models.layers.projections import Projection, projection_groups
from reinforge.models.layers.routing import FixedChoices
from reinforge.models.networks.network import Network
from reinforge.models.tree import build_tree

_TRIAL_TOKENS = 5


class Deriver:
    """Joins projections, and fuses whole layers. Each is tried once against the model's own."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._passed: dict[str, bool] = {}

    @torch.inference_mode()
    def __call__(self, copies: bool) -> Derived:
        """With `copies`, the weights may be held a second time, packed or cast."""
        network, hardware = self._network, self._network.hardware
        if not hardware.tuned or self._passed.get("joined projections") is False:
            return {}
        # In a list, so that a part which is itself a linear layer is found.
        groups = projection_groups(nn.ModuleList(network.language_parts()))
        in_c = network.attention.decode is decode_in_c  # so they could be built
        projections = {group: Projection(group, hardware, copies, in_c) for group in groups}
        if not self._passes("joined projections", *self._projection_trial(projections.values())):
            return {}
        derived: dict[nn.Module, Callable[..., Tensor]] = {
            layer: partial(projection.output, layer)
            for group, projection in projections.items()
            for layer in group
        }
        if network.fast and not network.routers and FusedTrunk.fits(network.body, projections):
            operators = IN_C if in_c else IN_PYTORCH
            trunk = FusedTrunk(network.body, network.attention_layers, projections, operators)
            if self._passes("fused layers", *self._layer_trial(trunk)):
                derived[network.body] = trunk
        return derived

    def _passes(self, name: str, tuned: Callable[[], Any], plain: Callable[[], Any]) -> bool:
        if name not in self._passed:
            with self._network.hardware.autocast():
                self._passed[name] = passes_trial(name, tuned, plain, self._network.hardware.dtype)
        return self._passed[name]

    def _projection_trial(self, projections: Iterable[Projection]) -> tuple[Any, Any]:
        kinds = {(*map(type, p.layers), *p.sizes): p for p in projections}.values()

        def results(multiply: Callable[[Projection, Tensor], Tensor]) -> list[Tensor]:
            return [multiply(p, self._noise(p.layers[0].in_features)) for p in kinds]

        def plain(projection: Projection, x: Tensor) -> Tensor:
            return torch.cat([layer.forward(x) for layer in projection.layers], -1)

        return partial(results, Projection.__call__), partial(results, plain)

    def _layer_trial(self, trunk: FusedTrunk) -> tuple[Any, Any]:
        network, body = self._network, self._network.body
        branches = build_tree([np.arange(_TRIAL_TOKENS)]).branches
        routers = FixedChoices()

        def added(run: Callable[[Tensor, Any, TreeAttention], Tensor]) -> list[Tensor]:
            """The input is small, so that it does not hide what the layer adds to it."""
            x = (0.01 * self._noise(body.config.hidden_size)).to(body.norm.weight.dtype)
            angles = body.rotary_emb(x, 3 * network.tensor(range(_TRIAL_TOKENS))[None])
            return [run(x.clone(), angles, TreeAttention(branches, x.device)) - x]

        def tuned(x: Tensor, angles: Any, attend: TreeAttention) -> Tensor:
            with routers:
                return trunk.layers[0](x, *rotation(*angles), attend)

        def plain(x: Tensor, angles: Any, attend: TreeAttention) -> Tensor:
            options = {"position_embeddings": angles, "reinforge_attend": attend}
            with FixedChoices(routers.made):
                return body.layers[0].forward(x[None], **options)[0]

        return partial(added, tuned), partial(added, plain)

    def _noise(self, width: Any) -> Tensor:
        hardware = self._network.hardware
        noise = torch.randn(_TRIAL_TOKENS, width, generator=torch.Generator().manual_seed(0))
        return noise.to(hardware.device, hardware.dtype)
