"""Tokens that earlier weights drew. Three factors lie between the sampler and the policy:

p / p_sampler  =  p / p_proximal  x  p_proximal / p_drawn  x  p_drawn / p_sampler
                  `ratio`            the weight here          `correction`
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from reinforge.config.aux_models import snapshot_of
from reinforge.config.part_info import needs
from reinforge.config.parts import Part, Result
from reinforge.config.settings import ObjectiveSettings
from reinforge.core.errors import UserError, suggest
from reinforge.core.protocols import Signal
from reinforge.objectives.engine.batch_signals import BatchSignals, Measure
from reinforge.objectives.engine.pipeline import Pipeline, inputs_of
from reinforge.objectives.frame import FROM_SNAPSHOTS, Frame, bounded_exp
from reinforge.objectives.parts.signals import per_token


@needs(tokenwise=True)
def staleness_weight(proximal_logprob: Tensor, drawn_logprob: Tensor, *, most: float) -> Result:
    """min(p_proximal / p_drawn, most). arXiv:2110.00641"""
    weight = bounded_exp(proximal_logprob - drawn_logprob)
    return Result(weight.clamp(max=most), {"staleness_capped": weight > most})


def with_staleness(pipeline: Pipeline, settings: ObjectiveSettings, max_staleness: int) -> Pipeline:
    """With the proximal policy, and the weight unless it is 1 or the gain has one of its own."""
    proximal, ratio = settings.proximal, _inputs([pipeline.ratio, pipeline.surrogate])
    if proximal != "old":
        _check_proximal(pipeline, proximal, ratio)
    correction = _inputs([pipeline.correction])
    has_weight = bool(ratio & {"sampler_logprob", "drawn_logprob"})
    has_weight |= "sampler_logprob" in correction and "drawn_logprob" not in correction
    is_one = proximal == "drawn" or (proximal == "old" and not max_staleness)
    weight = None
    if pipeline.surrogate and not has_weight and not is_one:
        inputs, most = ("proximal_logprob", "drawn_logprob"), settings.max_staleness_weight
        weight = Part(
            "objective.staleness", staleness_weight, staleness_weight, inputs, {"most": most}
        )
    return replace(pipeline, proximal=proximal, staleness=weight)


def needs_snapshots(pipeline: Pipeline) -> bool:
    """Whether earlier weights must be kept. The staleness weight alone can use the sampler's."""
    return "drawn_logprob" in replace(pipeline, staleness=None).inputs


def with_snapshots(frame: Frame, measure: Measure, max_staleness: int) -> Frame:
    """Each stale token is read by the learner's copy of the version that drew it."""
    reader = BatchSignals(measure, lambda label: Signal(per_token.logprob, label))
    staleness = frame["staleness"]
    found = torch.zeros_like(staleness)
    for age in staleness[staleness > 0].unique().long().tolist():
        label, of_age = snapshot_of(frame["version"] - age, max_staleness), staleness == age
        found = reader(frame, [label], of_age.any(1))[label].where(of_age, found)
    return frame.having(**{FROM_SNAPSHOTS: found})


def _check_proximal(pipeline: Pipeline, proximal: str, ratio: set[str]) -> None:
    declared = pipeline.names.declared
    choices = ["old", "drawn", *(k for k in declared.models if not declared.model_learns(k))]
    if proximal not in choices:
        raise UserError(
            f"objective.proximal = {proximal}: give old, drawn, or the label of a model that "
            f"follows the policy. {suggest(proximal, choices)}"
        )
    if not ratio & {"log_ratio", "proximal_logprob"}:
        raise UserError(
            f"objective.proximal = {proximal}, and the gain has no ratio to it. Unset it, or "
            "choose a ratio that reads `log_ratio`, such as objective.ratio=token_ratio."
        )


def _inputs(parts: Iterable[Part | None]) -> set[str]:
    return inputs_of(filter(None, parts))
