"""How many workers of each role there are, and what each one reserves. It needs no Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reinforge.config.settings.cluster import ClusterSettings, Resources
from reinforge.core.errors import UserError

Role = Literal["learner", "sampler", "reward_worker", "env_worker"]
Node = Mapping[str, float]  # its resources, by Ray's names

_HELPERS = 0.25  # of a node's cores, at most, are reserved by default for each kind of helper
_FOR_STATE = 0.7  # of a GPU may hold weights and the optimiser; the rest is for activations
_FOR_WEIGHTS = 0.5  # of a sampler's GPUs may hold weights; the rest is for keys and values


@dataclass(frozen=True)
class Share:
    """The workers of one role, and what each has."""

    count: int
    cpus: float = 0
    gpus: float = 0
    custom: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Size:
    """The bytes that decide a layout."""

    learner: int  # weights, gradients and the optimiser's state, over all shards
    sampler: int  # one copy of the weights, as it computes with them
    gpu: int = 0  # of one GPU, or 0 on CPUs


@dataclass(frozen=True)
class Layout:
    shares: Mapping[Role, Share]
    colocated: bool = False  # samplers use the learners' GPUs, and sleep during the update

    def reserved(self, role: Role) -> dict[str, float]:
        """What Ray sets aside for one worker."""
        share = self.shares[role]
        gpus = 0 if self.colocated and role == "sampler" else share.gpus
        return {k: v for k, v in {"CPU": share.cpus, "GPU": gpus, **share.custom}.items() if v}

    def __str__(self) -> str:
        parts = [_described(role, share) for role, share in self.shares.items() if share.count]
        shared = "; samplers sleep during the update" if self.colocated else ""
        return f"{', '.join(parts)}{shared}"


def helpers_layout(settings: ClusterSettings, nodes: Sequence[Node]) -> Layout:
    """The roles that do not depend on the model."""
    rewards, envs = settings.reward_workers, settings.env_workers
    return Layout(
        {
            "reward_worker": _share(
                rewards, settings.reward_worker, _cpus(nodes, _HELPERS, rewards)
            ),
            "env_worker": _share(envs, settings.env_worker, _cpus(nodes, _HELPERS, envs)),
        }
    )


def choose_layout(
    settings: ClusterSettings, nodes: Sequence[Node], size: Size, *, samples: bool = True
) -> Layout:
    """Fill in whatever the settings leave open."""
    urls = len(settings.vllm.url)
    learners, samplers = settings.learners or 1, settings.samplers or urls or 1
    colocated, span = bool(settings.colocate), 0.0
    if size.gpu:
        learners, samplers, span, colocated = _on_gpus(settings, nodes, size, samples and not urls)
        samplers = samplers or settings.samplers or urls
    if colocated and samples and settings.max_staleness:
        raise UserError(
            "Samplers that share the learners' devices sleep during the update, so they cannot "
            "run ahead. Set cluster.max_staleness=0, or give them their own (cluster.gpus, "
            "cluster.colocate=false)."
        )
    samplers *= samples
    cpus = _cpus(nodes, 1 - 2 * _HELPERS, learners + samplers)
    shares: dict[Role, Share] = {
        "learner": _share(learners, settings.learner, cpus, bool(size.gpu)),
        "sampler": _share(samplers, settings.sampler, cpus, span),
    }
    return Layout(shares | dict(helpers_layout(settings, nodes).shares), colocated and samples)


def _on_gpus(
    settings: ClusterSettings, nodes: Sequence[Node], size: Size, samples: bool
) -> tuple[int, int, float, bool]:
    raise NotImplementedError


def shortfall(layout: Layout, nodes: Sequence[Node]) -> str | None:
    """Why the nodes cannot hold the layout, if they cannot."""
    return None


def _cpus(nodes: Sequence[Node], part: float, count: int) -> float:
    """So little that all fit on any one node: then a lost node's workers find room on another."""
    least = min((node["CPU"] for node in nodes if node.get("CPU")), default=math.inf)
    return math.floor(1000 * min(part * least / max(count, 1), 1)) / 1000


def _share(count: int, given: Resources, cpus: float, gpus: float = 0) -> Share:
    cpus = cpus if given.cpus is None else given.cpus
    return Share(count, cpus, float(gpus if given.gpus is None else given.gpus), given.custom)


def _described(role: Role, share: Share) -> str:
    name = role.replace("_", " ") + "s" * (share.count != 1)
    each = {"GPU": share.gpus, "CPU": share.cpus, **share.custom}
    return f"{share.count} {name} ({_amounts(each) or 'nothing reserved'}{' each' * (share.count > 1)})"


def _amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items() if amount)
