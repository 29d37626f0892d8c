"""What vLLM cannot do, so that a run that needs it is refused before any server starts."""

from collections.abc import Sequence

import torch

from reinforge.config.settings.vllm import VllmSettings
from reinforge.core.errors import UserError
from reinforge.core.records import Sampling
from reinforge.models.files.source import ModelSource
from reinforge.sampling.vllm.command import MOST_SPARE_IDS
from reinforge.sampling.vllm.tokens import BUILT_IN, obstacle_to_scoring, refuse_sampling, spare_ids
from reinforge.sampling.vllm.weights import weight_files_for


def refuse_model(
    source: ModelSource, dtype: torch.dtype, settings: VllmSettings, samplers: int
) -> None:
    if source.settings.routing_replay:
        raise UserError(f"model.routing_replay does not work with vLLM. Unset it, or {BUILT_IN}.")
    if (urls := len(settings.url)) not in (0, samplers):
        raise UserError(
            f"cluster.samplers = {samplers}, and cluster.vllm.url names {urls}. Each sampler needs "
            "a server of its own. Unset cluster.samplers."
        )
    if urls and (spare := len(spare_ids(source))) > MOST_SPARE_IDS:
        raise UserError(
            f"The model's output layer has {spare} ids beyond its vocabulary, and a server "
            f"may be unable to mask over {MOST_SPARE_IDS}. Unset cluster.vllm.url, so that one "
            "is started that can."
        )
    weight_files_for(source, dtype)


def missing_features(source: ModelSource, samplings: Sequence[Sampling]) -> dict[str, str]:
    """Each feature that vLLM lacks under any of these options, and what to tell the user."""
    reasons = {"temperature_rule": "chooses a temperature for each token, which vLLM cannot"}
    if source.vision:
        reasons["images"] = "has an image, and vLLM is given only text"
    for sampling in samplings:
        refuse_sampling(sampling)
        if obstacle := obstacle_to_scoring(sampling, spare_ids(source)):
            reasons["score"] = f"scores given tokens, which vLLM does {obstacle}"
        if not sampling.top_k:
            reasons["entropies"] = "reads entropies, which vLLM gives only with rollout.top_k"
    return {name: f"{reason}. Choose another, or {BUILT_IN}." for name, reason in reasons.items()}
