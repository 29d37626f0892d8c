"""Which model to train, and how it is held."""

from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from reinforge.config.settings.base import Count, Positive, Strings, Table

# Kinds of adapter that PEFT holds as settings of LoRA.
LORA_VARIANTS: dict[str, dict[str, Any]] = {
    "lora": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
}


def can_reach_experts(table: dict[str, Any]) -> bool:
    """Whether PEFT puts the adapter of these settings on a mixture's stacked weights."""
    is_usual = table.get("init_lora_weights", True) in (True, "gaussian")
    has_more = any(map(table.get, ("use_dora", "lora_bias", "velora_config", "kasa_config")))
    return table.get("name", "lora") in ("lora", "rslora") and is_usual and not has_more


class Adapter(Table):
    """Its other keys are the kind's own settings, checked against PEFT's when it is loaded."""

    model_config = ConfigDict(extra="allow")

    name: str = "lora"
    rank: Count | None = None
    alpha: Positive | None = None
    targets: Strings | None = None
    experts: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, table: Any) -> Any:
        if isinstance(table, dict) and str(table.get("name", "lora")) in LORA_VARIANTS:
            experts = {"experts": True} if can_reach_experts(table) else {}
            return {"rank": 16, "alpha": 32.0} | experts | table
        return table


class ModelSettings(Table):
    name: str
    """A Hugging Face model's name, or a folder with a model or an adapter."""
    revision: str | None = None
    """The branch or commit to fetch."""
    checkpoint: str | None = None
    """A checkpoint folder of a run on this model, whose trained weights replace the model's own."""
    adapter: Adapter | None = None
    """Train an adapter over a frozen base: `lora`, `dora`, `ia3`, `lokr`, `vera` or another of
    PEFT's kinds. It takes `rank`, `alpha` (16 and 32 for LoRA), `targets` and the kind's own.
    `experts=false` keeps LoRA off the experts of a mixture."""
    bits: Literal[4] | None = None
    """4 holds the frozen base under an adapter in 4 bits."""
    round_experts: bool = True
    """With `bits`, false leaves the experts of a mixture as they are stored."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes the best there is."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of computation; trained weights stay float32. `auto` is bfloat16 on CUDA that has it, and
    float16 on other CUDA unless the model is known to overflow in it. Elsewhere it is float32."""
    kernels: Literal["tuned", "plain"] = "tuned"
    """`tuned` uses each faster kernel that passes a trial at load. `plain` tries none of them."""
    routing_replay: bool = False
    """In a mixture of experts, the update sends each token to the experts that sampling chose."""
    template_args: dict[str, Any] = {}
    """Passed to the chat template in training, evaluation and export."""
    processor: dict[str, Any] = {}
    """Options of a vision-language model's processor, such as `size` and `do_image_splitting`."""
    train_vision: bool = False
    """Train a vision-language model's vision tower and its projection too."""
    reasoning_tags: tuple[str, str] = ("<think>", "</think>")
    """What opens and closes a reasoning block."""
    trust_remote_code: bool = False
    """Run code that ships with the model."""
