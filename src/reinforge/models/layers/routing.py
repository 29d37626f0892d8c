"""Routing replay: the update sends each token to the experts that sampling chose.

Rounding or an update can tip a router's choice, and the token's probability then jumps. With the
choice held fixed, the router's weights are still its own, and still learn. arXiv:2510.11370
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from reinforge.core.errors import UserError

# Given a router's number and its choice, [tokens, experts per token], it gives the one to follow.
Route = Callable[[int, Tensor], Tensor]
UNKNOWN = -1


class _TopkOverride(TorchFunctionMode):
    """Routers differ in how they weigh experts, and all choose them with one `topk`."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self._router = router

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, router = func(*args, **kwargs or {}), self._router
        if func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (router.expert_count,):
            chosen = router.route(router.number, result.indices)
            return torch.return_types.topk((args[0].gather(1, chosen), chosen))
        return result


class FixedChoices(TorchFunctionMode):
    """For comparing two passes, in which rounding must not tip a router.

    It notes each choice of the top k in a table with a row per token. Given those of an earlier
    pass, it makes the same ones.
    """

    def __init__(self, given: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.made: list[Tensor] = []
        self._given = given

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].ndim != 2:
            return result
        self.made.append(chosen := self._given[len(self.made)] if self._given else result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


def _router_forward(router: Any, *args: Any, **options: Any) -> Any:
    if router.route is None:
        return type(router).forward(router, *args, **options)
    with _TopkOverride(router):
        return type(router).forward(router, *args, **options)


def _layer_forward(
    layer: Any, *args: Any, reinforge_route: Route | None = None, **rest: Any
) -> Any:
    """Arguments reach a layer, also when it is recomputed, but not the router within it."""
    for router in layer.routers:
        router.route = reinforge_route
    try:
        return type(layer).forward(layer, *args, **rest)
    finally:
        for router in layer.routers:
            router.route = None


def install_routing(body: Any) -> int:
    """Makes the layers take a `Route`, and gives the number of routers."""
    names = "num_experts", "num_local_experts", "n_routed_experts"
    experts = next(filter(None, (getattr(body.config, name, None) for name in names)), None)
    count = 0
    layer: Any
    router: Any
    for layer in (m for m in body.modules() if isinstance(m, GradientCheckpointingLayer)):
        layer.routers = tuple(m for m in layer.modules() if type(m).__name__.endswith("Router"))
        layer.forward = types.MethodType(_layer_forward, layer)
        for router in layer.routers:
            router.number, router.expert_count, router.route = count, experts, None
            router.forward = types.MethodType(_router_forward, router)
            count += 1
    if not (count and experts):
        raise UserError(
            "model.routing_replay is for a mixture of experts, and no router was found in this "
            "model. Unset it."
        )
    return count


def replaying(
    routes: Sequence[np.ndarray | None], paths: Sequence[np.ndarray], device: torch.device
) -> Route | None:
    """For a tree with these paths. Routes are [tokens, routers, experts per token], and may end
    before their sequence does."""
    known = [(r, path) for r, path in zip(routes, paths, strict=True) if r is not None]
    if not known:
        return None
    size = 1 + max(int(path.max()) for path in paths)
    table = np.full((size, *known[0][0].shape[1:]), UNKNOWN, dtype=np.int16)
    for recorded, path in known:
        table[path[: len(recorded)]] = recorded
    given = torch.from_numpy(table).to(device)
    return lambda number, chosen: torch.where(given[:, number] == UNKNOWN, chosen, given[:, number])
