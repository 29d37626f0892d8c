"""How replies are drawn and learned from."""

import sys
from typing import Annotated, Literal

from pydantic import Field, model_validator

from reinforge.config.schedules import value_at
from reinforge.config.settings.base import (
    Count,
    Decay,
    Ids,
    PartSpec,
    Positive,
    Rate,
    Strings,
    Table,
)
from reinforge.core.records import Sampling


class RolloutSettings(Table):
    prompts: Count = 8
    """Tasks per step."""
    group_size: Count = 8
    """Replies per task."""
    max_tokens: Count = 256
    """The longest reply, or the longest turn of one."""
    temperature: Rate = 1.0
    """For sampling and scoring alike. Evaluation takes a schedule's end, and may take 0."""
    top_k: Count | None = None
    """Sample from the k likeliest tokens. Scoring uses the same support."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this mass. Scoring uses the same support."""
    stop_ids: Ids | None = None
    """Default: every end token that the tokenizer, the model or the chat template names."""
    stop_strings: Strings = []
    """Text that ends a reply. It stays in the reply."""
    cache_gb: Positive | None = None
    """The sampler's budget for keys and values. Default: from the memory plan."""
    max_turns: Count | None = None
    """The policy's turns in an episode with tools, an environment or an agent. Default: 8."""
    max_episode_tokens: Count | None = None
    """The longest context of such an episode, with its prompt and observations. Default: room for
    every turn at its limits, within the model's context."""
    max_observation_tokens: Count = 512
    """A longer tool result or observation is cut, and says so."""
    tool_timeout: Positive = 60.0
    """Seconds for a tool call, an environment's step, or an agent's work between two requests."""
    tool_format: Literal["auto", "template", "tags"] = "auto"
    """How calls are written. `auto` is the chat template's own format, where it has one."""
    describe_tools: bool = True
    """With tags: describe the tools in the system message. Turn it off if the prompt does."""
    result_tag: Annotated[str, Field(pattern=r"^\w+$")] = "result"
    """With tags: what a tool's result is wrapped in."""
    concurrent_episodes: Count = 256
    """How many such episodes are open at once."""

    def sampling(self, stop_ids: frozenset[int]) -> Sampling:
        """The effective options, given the model's own end tokens."""
        return Sampling(
            max_tokens=self.max_tokens,
            temperature=value_at(self.temperature, sys.maxsize),
            top_k=self.top_k,
            top_p=self.top_p,
            stop_ids=stop_ids if self.stop_ids is None else frozenset(self.stop_ids),
            stop_strings=tuple(self.stop_strings),
        )


class StrategySettings(Table):
    tasks: PartSpec = PartSpec(name="in_epochs")
    """Chooses the tasks, and how many replies each gets."""
    explore: PartSpec = PartSpec(name="independent_replies")
    """Turns a task into a graded group."""
    draw: PartSpec = PartSpec(name="all_together")
    """Runs the explorer on the chosen tasks: all at once, from drafts, or across steps."""
    batch: dict[str, PartSpec] = {}
    """Parts that filter or refill the batch, in order."""


class OptimSettings(Table):
    lr: Rate = None
    """AdamW's learning rate, or a schedule. Default: by the model's size, from 2e-6 to 2e-5, and
    higher for an adapter or SFT."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    state_bits: Literal[8, 32] | None = None
    """The size of each of AdamW's two moments. Default: 32, or 8 if only that fits."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Longer gradients are scaled down to this. 0 turns clipping off."""
    updates_per_batch: Count = 1
    """Disjoint minibatches of whole groups, each an optimiser step."""
    epochs: Count = 1
    """Passes over those minibatches."""
    reset: PartSpec | None = None
    """Says when the policy becomes the new reference, and the optimiser starts afresh."""


class LearnerSettings(Table):
    micro_batch_tokens: Count | None = None
    """Distinct tokens per forward pass; a longer sequence runs alone. Default: from the plan."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Default: from the plan."""
    activation_offloading: bool | None = None
    """Also keep each layer's input in the host's memory until then. On CUDA. Default: from the
    plan."""
    reuse_gb: Annotated[float, Field(ge=0)] | None = None
    """For layer outputs that sampling keeps, and the update then need not compute. On a CPU in
    float32. Default: all of them, if there is room."""
    memory_gb: Positive | None = None
    """The memory to plan for. Default: all of the device's."""

    @model_validator(mode="after")
    def _offloading_needs_checkpointing(self) -> "LearnerSettings":
        if self.activation_offloading and self.activation_checkpointing is False:
            raise ValueError(
                "activation_offloading moves what activation_checkpointing keeps, and that is "
                "false. Remove one of the two"
            )
        return self
