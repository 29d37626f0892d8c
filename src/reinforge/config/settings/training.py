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
    """The number of tasks in each step's batch."""
    group_size: Count = 8
    """Replies to sample for each task. Together they are the task's group."""
    max_tokens: Count = 256
    """The most tokens in a reply, or in one turn of an episode."""
    temperature: Rate = 1.0
    """The sampling temperature, or a schedule. The loss uses the same one. Evaluation uses a
    schedule's last value. Only `reinforge eval` accepts 0."""
    top_k: Count | None = None
    """Sample only from the k likeliest tokens. The loss is normalised over the same tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens with this total probability. So does the loss."""
    stop_ids: Ids | None = None
    """Token ids that end a reply. Default: the end tokens of the model and its chat template."""
    stop_strings: Strings = []
    """Text that ends a reply. It stays in the reply."""
    cache_gb: Positive | None = None
    """Gigabytes for the sampler's KV cache. Default: chosen to fit the memory."""
    max_turns: Count | None = None
    """The most turns that the model takes with tools, an environment or an agent. Default: 8."""
    max_episode_tokens: Count | None = None
    """The most tokens in an episode of several turns, with its prompt and observations. Default:
    room for every turn at its limits, within the model's context."""
    max_observation_tokens: Count = 512
    """A tool result or observation with more tokens is cut short, with a note that says so."""
    tool_timeout: Positive = 60.0
    """Seconds for a tool call, an environment's step, or an agent's work between two requests."""
    tool_format: Literal["auto", "template", "tags"] = "auto"
    """How the model writes tool calls. `auto` uses the chat template's format, or else tags."""
    describe_tools: bool = True
    """With tags, describe the tools in the system message. Turn it off if your prompt does."""
    result_tag: Annotated[str, Field(pattern=r"^\w+$")] = "result"
    """With tags, the name of the tag around a tool's result."""
    concurrent_episodes: Count = 256
    """How many episodes of several turns may run at once."""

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
    """The part that chooses each step's tasks, and how many replies each gets."""
    explore: PartSpec = PartSpec(name="independent_replies")
    """The explorer: the part that samples and grades the replies to one task."""
    draw: PartSpec = PartSpec(name="all_together")
    """The part that runs the explorer on the chosen tasks: all at once, or across steps."""
    batch: dict[str, PartSpec] = {}
    """Parts that filter or refill the batch, in order."""


class OptimSettings(Table):
    lr: Rate = None
    """AdamW's learning rate, or a schedule. Default: from 2e-6 for a large model to 2e-5 for a
    small one, and higher for an adapter or for SFT. The run prints the rate that it uses."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    """The decay rates of AdamW's two moving averages."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    state_bits: Literal[8, 32] | None = None
    """Bits for each number in AdamW's state. Default: 32, or 8 if the run fits only then."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """A gradient with a larger norm is scaled down to this. 0 turns clipping off."""
    updates_per_batch: Count = 1
    """Split each batch into this many minibatches of whole groups, each an optimiser step."""
    epochs: Count = 1
    """How many times each batch is trained on."""
    reset: PartSpec | None = None
    """A part that says when to copy the policy into the reference and reset the optimiser."""


class LearnerSettings(Table):
    micro_batch_tokens: Count | None = None
    """Tokens in one forward pass, where a shared prompt counts once. A longer sequence runs alone.
    It changes memory and speed, but not the gradient. Default: chosen to fit the memory."""
    activation_checkpointing: bool | None = None
    """Save memory by recomputing each layer in the backward pass. Default: chosen for you."""
    activation_offloading: bool | None = None
    """On CUDA, also move each layer's saved input to CPU memory. Default: chosen for you."""
    reuse_gb: Annotated[float, Field(ge=0)] | None = None
    """Gigabytes of layer outputs to keep from sampling, so that the update need not compute them
    again. It applies on a CPU in float32. Default: all of them, if there is room."""
    memory_gb: Positive | None = None
    """Gigabytes of memory that the run should fit in. Default: all of the device's."""

    @model_validator(mode="after")
    def _offloading_needs_checkpointing(self) -> "LearnerSettings":
        if self.activation_offloading and self.activation_checkpointing is False:
            raise ValueError(
                "activation_offloading moves what activation_checkpointing keeps, and that is "
                "false. Remove one of the two"
            )
        return self
