"""Where the work runs, when it is more than one process."""

from typing import Annotated, Literal

from pydantic import Field

from reinforge.config.settings.base import Count, Positive, Table
from reinforge.config.settings.vllm import VllmSettings

Whole = Annotated[int, Field(ge=0, strict=True)]


class Resources(Table):
    cpus: Annotated[float, Field(ge=0)] | None = None
    """Cores for each worker of this role. Default: a share of what the cluster has."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """GPUs for each worker of this role. A sampler with several spans them."""
    custom: dict[str, Positive] = {}
    """Ray's custom resources for each worker, which can pin a role to some nodes."""


class ClusterSettings(Table):
    address: str | None = None
    """A Ray cluster to join, or `auto`. Default: start one on this machine."""
    gpus: Count | None = None
    """The GPUs to use in all. A layout is chosen for whatever is not set."""
    learners: Count | None = None
    """Processes that each hold a shard of the weights and of the optimiser's state."""
    samplers: Count | None = None
    """Copies of the policy that write replies."""
    reward_workers: Whole = 0
    """Actors that grade. With 0, the controller's own processes do."""
    env_workers: Whole = 0
    """Actors that run tools, environments and agents. With 0, the controller does."""
    max_staleness: Whole = 0
    """How many steps the weights that drew a token may lag behind. 0 is synchronous."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """What samples."""
    colocate: bool | None = None
    """Samplers share the learners' GPUs, and sleep during the update."""
    timeout: Positive = 300
    """Seconds to wait for resources, a server or a transfer of weights."""
    learner: Resources = Resources()
    sampler: Resources = Resources()
    reward_worker: Resources = Resources()
    env_worker: Resources = Resources()
    vllm: VllmSettings = VllmSettings()
