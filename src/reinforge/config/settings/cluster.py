"""Where the work runs, when it is more than one process."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from reinforge.config.settings.base import Count, Positive, Table, Whole
from reinforge.config.settings.vllm import VllmSettings
from reinforge.core.errors import UserError


class Resources(Table):
    cpus: Annotated[float, Field(ge=0)] | None = None
    """CPU cores for each worker of this role. Default: up to one, so that all fit on a node."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """GPUs for each worker of this role. With several, a vLLM sampler splits the model over them.
    """
    custom: dict[str, Positive] = {}
    """Ray's custom resources for each worker, which can pin a role to some nodes."""


class ClusterSettings(Table):
    address: str | None = None
    """The Ray cluster to join: its head's `host:port`, or `auto`. Default: start a local one."""
    gpus: Count | None = None
    """The total number of GPUs. They are divided between learners and samplers for you."""
    learners: Count | None = None
    """The number of training processes. Each holds a shard of the weights and optimiser state."""
    samplers: Count | None = None
    """The number of copies of the model that generate replies."""
    reward_workers: Whole = 0
    """Ray actors that compute rewards. With 0, that is done where you ran the command."""
    env_workers: Whole = 0
    """Ray actors that run tools, environments and agents. With 0, the main process does."""
    max_staleness: Whole = 0
    """How many steps sampling may run ahead of training. With 0 they take turns."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """What generates replies. Any `cluster.vllm` setting makes `vllm` the default."""
    colocate: bool | None = None
    """Samplers share the learners' GPUs, and sleep during the update. Default: chosen for you."""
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
