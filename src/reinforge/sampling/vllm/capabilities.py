"""Refusing a run that needs more than vLLM gives, before any server starts."""

from dataclasses import replace

from reinforge.config.needs import needs_of
from reinforge.config.parts import Part
from reinforge.core.errors import UserError
from reinforge.core.records import Sampling
from reinforge.sampling.vllm.command import MOST_SPARE_IDS
from reinforge.sampling.vllm.tokens import (
    BUILT_IN,
    obstacle_to_scoring,
    refuse_sampling,
    spare_ids,
)
from reinforge.sampling.vllm.weights import weight_files_for
from reinforge.training.plan import TrainingPlan


def refuse_unsupported(plan: TrainingPlan) -> None:
    settings, policy = plan.settings, plan.policy
    assert settings.cluster and policy.placement
    if not (samplers := policy.placement.layout.shares["sampler"].count):
        return
    if settings.model.routing_replay:
        raise UserError(
            f"model.routing_replay does not read vLLM's routes. Unset it, or {BUILT_IN}."
        )
    if (urls := len(settings.cluster.vllm.url)) not in (0, samplers):
        raise UserError(
            f"cluster.samplers = {samplers}, and cluster.vllm.url names {urls}. Each sampler needs "
            "a server of its own. Unset cluster.samplers."
        )
    spare = spare_ids(policy.source)
    if urls and len(spare) > MOST_SPARE_IDS:
        raise UserError(
            f"The model's output layer has {len(spare)} ids beyond its vocabulary, and a server "
            f"may be unable to mask over {MOST_SPARE_IDS}. Unset cluster.vllm.url, so that one "
            "is started that can."
        )
    weight_files_for(policy.source, policy.hardware.dtype)
    if policy.source.vision:
        for task in filter(policy.chat.image_tokens, [*plan.tasks.train, *plan.tasks.held_out]):
            raise UserError(
                f"{task.origin}: the prompt has an image, and vLLM is given only text. Remove the "
                f"images, or {BUILT_IN}."
            )
    if settings.eval.temperature is not None:
        refuse_sampling(replace(policy.sampling, temperature=settings.eval.temperature), "eval")
    parts = [*plan.strategy.parts, *(p for o in plan.objectives.values() for p in o.stages.parts)]
    rate = settings.rollout.temperature
    for temperature in getattr(rate, "values", [rate]):
        refuse_sampling(sampling := replace(policy.sampling, temperature=temperature))
        for part in parts:
            if lack := _lack(part, sampling, spare):
                raise UserError(f"{part} {lack}. Choose another, or {BUILT_IN}.")


def _lack(part: Part, sampling: Sampling, spare: range) -> str | None:
    declared = needs_of(part).sampler
    needed = declared(**part.settings) if callable(declared) else declared
    if "temperature_rule" in needed:
        return "chooses a temperature for each token, which vLLM cannot"
    if "score" in needed and (obstacle := obstacle_to_scoring(sampling, spare)):
        return f"scores given tokens, which vLLM does {obstacle}"
    if ("entropies" in needed or "sampler_entropy" in part.inputs) and not sampling.top_k:
        return "reads each token's entropy, which vLLM gives only with rollout.top_k"
    return None
