"""How many workers of each role there are, and what each one reserves. It needs no Ray."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from reinforge.config.settings.cluster import ClusterSettings, Resources
from reinforge.core.errors import UserError

Role = Literal["learner", "sampler", "reward_worker", "env_worker"]
Node = Mapping[str, float]  # its resources, by Ray's names

_SLACK = 1e-6  # for sums of fractions
_POOLS = 0.25  # of a node's cores, at most, are reserved by default for each worker pool
_FOR_STATE = 0.7  # of a GPU may hold weights and the optimiser; the rest is for activations
_FOR_WEIGHTS = 0.5  # of a sampler's GPUs may hold weights; the rest is for keys and values


@dataclass(frozen=True)
class Allocation:
    """The workers of one role, and what each has."""

    count: int
    cpus: float = 0
    gpus: float = 0
    custom: Mapping[str, float] = field(default_factory=dict)
    threads: int = 1


@dataclass(frozen=True)
class MemorySizes:
    """The bytes that decide a layout."""

    learner: int  # weights, gradients and the optimiser's state, over all shards
    sampler: int  # one copy of the weights, as it computes with them
    gpu: int = 0  # of one GPU, or 0 on CPUs


@dataclass(frozen=True)
class Layout:
    shares: Mapping[Role, Allocation]
    colocated: bool = False  # samplers use the learners' GPUs, and sleep during the update

    def reserved(self, role: Role) -> dict[str, float]:
        """What Ray sets aside for one worker."""
        share = self.shares[role]
        gpus = 0 if self.colocated and role == "sampler" else share.gpus
        return {k: v for k, v in {"CPU": share.cpus, "GPU": gpus, **share.custom}.items() if v}

    def bundle_of(self, role: Role, index: int) -> int | None:
        """On GPUs, learners are placed all at once, each with any sampler that shares its GPU."""
        if not self.shares.get("learner", Allocation(0)).count or not self.shares["learner"].gpus:
            return None
        if role == "learner":
            return index // math.ceil(self.shares["sampler"].gpus) if self.colocated else index
        return index if role == "sampler" and self.colocated else None

    def bundles(self) -> list[dict[str, float]]:
        """The resources that must be on one node."""
        bundles: dict[int, Counter[str]] = defaultdict(Counter)
        for role, share in self.shares.items():
            for index in range(share.count):
                if (bundle := self.bundle_of(role, index)) is not None:
                    bundles[bundle].update(self.reserved(role))
        return [dict(bundles[bundle]) for bundle in sorted(bundles)]

    def __str__(self) -> str:
        parts = [_described(role, share) for role, share in self.shares.items() if share.count]
        shared = "; samplers sleep during the update" if self.colocated else ""
        return f"{', '.join(parts)}{shared}"


def pool_layout(settings: ClusterSettings, nodes: Sequence[Node]) -> Layout:
    """The roles that do not depend on the model."""
    shares: dict[Role, Allocation] = {}
    for role in ("reward_worker", "env_worker"):
        count = getattr(settings, f"{role}s")
        shares[role] = _share(count, getattr(settings, role), _cpus(nodes, _POOLS, count))
    return Layout(shares)


def choose_layout(settings: ClusterSettings, nodes: Sequence[Node], size: MemorySizes) -> Layout:
    """Fill in whatever the settings leave open. A role whose `size` is 0 is not needed."""
    servers = len(settings.vllm.url)  # they have GPUs of their own
    counts = _Counts(settings.learners or 1, settings.samplers or servers or 1)
    counts = replace(counts, colocated=bool(settings.colocate))
    if size.gpu:
        found = _on_gpus(settings, nodes, replace(size, sampler=0) if servers else size)
        counts = replace(found, samplers=found.samplers or counts.samplers)
    learners, samplers = counts.learners * bool(size.learner), counts.samplers * bool(size.sampler)
    cpus = _cpus(nodes, 1 - 2 * _POOLS, learners + samplers)
    # Without staleness the two roles take turns, so each may use all the cores.
    others = bool(settings.max_staleness)
    shares: dict[Role, Allocation] = {
        "learner": _share(learners, settings.learner, cpus, bool(size.gpu)),
        "sampler": _share(samplers, settings.sampler, cpus, counts.span),
    }
    for role, share in shares.items():
        at_once = learners + samplers if others else share.count
        cores = getattr(settings, role).cpus or _cores_each(nodes, at_once)
        shares[role] = replace(share, threads=max(int(cores), 1))
    shares |= pool_layout(settings, nodes).shares
    layout = Layout(shares, counts.colocated and bool(learners and samplers))
    if learners > 1 and 0 < shares["learner"].gpus < 1:
        raise UserError(
            f"Each of {learners} learners needs a GPU to itself, as NCCL does. Unset "
            "cluster.learner.gpus, or set cluster.learners=1."
        )
    if settings.gpus and (used := _needs(layout)["GPU"]) > settings.gpus:
        raise UserError(
            f"cluster.gpus = {settings.gpus}, and this needs {used:g}: {layout}. Raise it, or ask "
            f"for fewer workers{' or for cluster.max_staleness=0' * others}."
        )
    return layout


@dataclass(frozen=True)
class _Counts:
    learners: int
    samplers: int
    span: float = 0  # GPUs of each sampler
    colocated: bool = False


def _on_gpus(settings: ClusterSettings, nodes: Sequence[Node], size: MemorySizes) -> _Counts:
    """With `cluster.gpus` all of them are used. Without it, as few as will do."""
    for role in ("learner", "sampler"):
        if getattr(size, role) and getattr(settings, role).gpus == 0:
            raise UserError(
                f"cluster.{role}.gpus = 0, and this run is on GPUs. Unset it, or put all of the "
                "run on CPUs with model.device=cpu."
            )
    budget = settings.gpus or int(sum(node.get("GPU", 0) for node in nodes)) or 1
    spare, each = settings.gpus or 0, settings.learner.gpus or 1
    learners, samplers = settings.learners, settings.samplers
    least = min(math.ceil(size.learner / (_FOR_STATE * size.gpu)), budget)
    if not size.sampler:
        return _Counts(learners or max(spare, least), 0)
    span = settings.sampler.gpus or 1
    if settings.sampler.gpus is None and settings.engine == "vllm":
        while size.sampler / span > _FOR_WEIGHTS * size.gpu and 2 * span <= budget:
            span *= 2  # attention heads divide by powers of two
    if not size.learner:
        return _Counts(0, samplers or int(spare // span) or 1, span)
    colocated = settings.colocate
    if colocated is None:
        is_tight = (learners or least) * each + (samplers or 1) * span > budget
        is_roomy = size.learner / budget + size.sampler / span <= _FOR_WEIGHTS * size.gpu
        # Apart and without staleness, half of the GPUs would be idle at any time.
        is_better = is_roomy and spare > 0 and not (learners or samplers)
        colocated = not settings.max_staleness and (is_tight or is_better)
    if colocated:
        span = math.ceil(span)
        learners = learners or max(spare, least, (samplers or 1) * span)
        if (samplers or 1) * span <= learners:
            return _Counts(learners, samplers or learners // span, span, True)
        if settings.colocate:
            raise UserError(
                f"cluster.colocate: {samplers or 1} samplers of {span} GPUs cannot share the GPUs "
                f"of {learners} learners. Ask for more learners, or for fewer samplers."
            )
    half = (learners or max(least, spare // 2)) * each
    samplers = samplers or max(int((spare - half) // span), 1)
    rest = int((spare - samplers * span) // each)
    return _Counts(learners or (max(rest, 1) if spare else least), samplers, span)


def shortfall(layout: Layout, nodes: Sequence[Node]) -> str | None:
    """Why the nodes cannot hold the layout, if they cannot."""
    for name, amount in _needs(layout).items():
        if amount > (total := sum(node.get(name, 0) for node in nodes)) + _SLACK:
            return f"The run needs {amount:g} {name}, and the cluster has {total:g}: {layout}."
    free = [dict(node) for node in nodes]
    wanted = [(r, layout.reserved(r)) for r, s in layout.shares.items() for _ in range(s.count)]
    for role, needs in sorted(wanted, key=lambda w: (-w[1].get("GPU", 0), -w[1].get("CPU", 0))):
        fitting = (n for n in free if all(n.get(k, 0) + _SLACK >= v for k, v in needs.items()))
        if (node := next(fitting, None)) is None:
            return f"No node has room for a {_name(role)} with {_amounts(needs)}: {layout}."
        node.update({name: node[name] - amount for name, amount in needs.items()})
    return None


def _needs(layout: Layout) -> dict[str, float]:
    needs: dict[str, float] = defaultdict(float)
    for role, share in layout.shares.items():
        for name, amount in layout.reserved(role).items():
            needs[name] += share.count * amount
    return needs


def _cores_each(nodes: Sequence[Node], count: int) -> float:
    cores = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    return min(sum(cores) / max(count, 1), min(cores))


def _cpus(nodes: Sequence[Node], part: float, count: int) -> float:
    """So little that all fit on any one node: then a lost node's workers find room on another."""
    least = min((node["CPU"] for node in nodes if node.get("CPU")), default=math.inf)
    return math.floor(1000 * min(part * least / max(count, 1), 1)) / 1000


def _share(count: int, given: Resources, cpus: float, gpus: float = 0) -> Allocation:
    cpus = cpus if given.cpus is None else given.cpus
    gpus = float(gpus if given.gpus is None else given.gpus)
    return Allocation(count, cpus, gpus, given.custom, max(int(cpus), 1))


def _name(role: Role) -> str:
    return role.replace("_", " ")


def _described(role: Role, share: Allocation) -> str:
    amounts = _amounts({"GPU": share.gpus, "CPU": share.cpus, **share.custom})
    plural, each = ("s", " each") if share.count > 1 else ("", "")
    return f"{share.count} {_name(role)}{plural}" + f" ({amounts}{each})" * bool(amounts)


def _amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items() if amount)
