"""The correction that applies by default, where the sampler's arithmetic is not the learner's."""

from dataclasses import replace

import torch
from torch import Tensor

from reinforge.config.part_info import needs
from reinforge.config.parts import Part, Result
from reinforge.config.settings import ObjectiveSettings
from reinforge.core.records import Batch, Segment
from reinforge.objectives.engine.pipeline import Pipeline, inputs_of
from reinforge.objectives.frame import Frame
from reinforge.objectives.parts.corrections import truncated_mismatch


@needs(tokenwise=True)
def mismatch_weight(
    drawn_logprob: Tensor, sampler_logprob: Tensor, drawn_inexactly: Tensor
) -> Result:
    """min(p_drawn / p_sampler, 2) at the tokens that were drawn inexactly, and 1 elsewhere."""
    return truncated_mismatch(drawn_logprob, sampler_logprob, drawn_inexactly)


def with_default_correction(pipeline: Pipeline, settings: ObjectiveSettings) -> Pipeline | None:
    """The pipeline for a batch with inexact draws. None if the method has made its own choice."""
    if not settings.correct_mismatch or not pipeline.surrogate:
        return None
    if pipeline.correction or "sampler_logprob" in inputs_of(pipeline.gain):
        return None
    inputs = "drawn_logprob", "sampler_logprob", "drawn_inexactly"
    part = Part("objective.correction", mismatch_weight, mismatch_weight, inputs, {})
    return replace(pipeline, correction=part)


def drawn_inexactly(frame: Frame, batch: Batch) -> Tensor:
    """[episodes, tokens], boolean: `sampler_logprob` and `drawn_logprob` differ only by rounding.

    It is false for a token that was sampled in another context or replayed from an earlier step,
    since weighting those would make the method depend on the precision, and for a greedy token.
    """

    def inexact(turn: Segment) -> list[bool]:
        draw = turn.draw
        if draw is None or draw.exact or not draw.sampling.temperature:
            return [False] * len(turn.ids)
        runs_ahead = batch.version is not None  # then `drawn_logprob` allows for a token's age
        return [runs_ahead or version == batch.published for version in draw.versions]

    found = frame.per_token(inexact, torch.bool)
    return found & frame["as_drawn"] if found.any() else found
