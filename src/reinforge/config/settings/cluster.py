"""Where the work runs, when it is more than one process."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from reinforge.config.settings.base import Count, Positive, Table, Whole
from reinforge.config.settings.vllm import VllmSettings
from reinforge.core.errors import UserError


class Resources(Table):
    cpus: Annotated[float, Field(ge=0)] | None = None
    """Cores for each worker of this role. Default: at most one, and so few that all fit a node."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """GPUs for each worker of this role. A vLLM sampler with several spans them."""
    custom: dict[str, Positive] = {}
    """Ray's custom resources for each worker, which can pin a role to some nodes."""


class ClusterSettings(Table):
    address: str | None = None
    """A Ray cluster to join: its head's `host:port`, or `auto`. Default: start one here."""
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
    """What samples. Any `cluster.vllm` setting makes `vllm` the default."""
    colocate: bool | None = None
    """Samplers share the learners' GPUs, and sleep during the update. Default: by the layout."""
    timeout: Positive = 300
    """Seconds to wait for resources, a server, a transfer of weights or a learner's progress."""
    learner: Resources = Resources()
    sampler: Resources = Resources()
    reward_worker: Resources = Resources()
    env_worker: Resources = Resources()
    vllm: VllmSettings = VllmSettings()

    @model_validator(mode="before")
    @classmethod
    def _engine_by_its_table(cls, given: Any) -> Any:
        has_table = isinstance(given, dict) and given.get("vllm")
        return {"engine": "vllm"} | given if has_table else given

    @field_validator("address")
    @classmethod
    def _is_a_head(cls, address: str | None) -> str | None:
        if address and not re.fullmatch(r"auto|[^\s/]+:\d{1,5}", address):
            raise ValueError("expected host:port or auto. The command must run on one of its nodes")
        return address

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        learner, sampler = self.learner.gpus, self.sampler.gpus
        refusals = {
            "cluster.vllm is for cluster.engine = vllm. Set that, or remove the table.": (
                self.engine != "vllm" and self.vllm != VllmSettings()
            ),
            "Samplers that share the learners' devices sleep during the update, so they cannot "
            "run ahead. Unset cluster.colocate, or cluster.max_staleness.": (
                self.colocate and self.max_staleness
            ),
            "Servers at cluster.vllm.url have their own GPUs. Unset cluster.colocate and "
            "cluster.sampler.gpus.": self.vllm.url and (self.colocate or sampler),
            "A learner uses one GPU at most. Lower cluster.learner.gpus, and raise "
            "cluster.learners.": (learner or 0) > 1,
            "Only vLLM spans GPUs. Lower cluster.sampler.gpus, or set cluster.engine=vllm.": (
                (sampler or 0) > 1 and self.engine != "vllm"
            ),
            "Above 1, cluster.sampler.gpus must be a whole number.": (
                sampler and sampler > 1 and sampler % 1
            ),
        }
        if message := next((message for message, applies in refusals.items() if applies), None):
            raise UserError(message)
        return self
