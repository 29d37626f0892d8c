"""The surrogates of language models, where a step takes the place of a token."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from reinforge.config.lookup import built_in
from reinforge.config.parts import Part, Result, load_part
from reinforge.config.settings import PartSpec
from reinforge.core.errors import UserError
from reinforge.objectives import surrogates
from reinforge.objectives.frame import bounded

INPUTS = (
    "advantage",
    "entropy",
    "log_ratio",
    "logprob",
    "old_logprob",
    "ratio",
    "sampled",
    "sampler_logprob",
)


def load_surrogate(spec: PartSpec) -> Part:
    return load_part("objective.surrogate", spec, built_in(surrogates), INPUTS)


def gain(
    part: Part,
    step: int,
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    entropy: Callable[[], Tensor],
) -> Result:
    """The surrogate at each step of a minibatch. Only the inputs that it names are computed."""

    @functools.cache
    def value(name: str) -> Tensor:
        match name:
            case "ratio":
                return value("log_ratio").exp()
            case "log_ratio":
                return bounded(logprob - old_logprob)
            case "entropy":
                return entropy()
            case "sampled":
                return torch.ones_like(advantage, dtype=torch.bool)
        return {"advantage": advantage, "logprob": logprob}.get(name, old_logprob)

    result = part(value, step)
    if not isinstance(result.value, Tensor) or result.value.shape != advantage.shape:
        raise UserError(
            f"{part} must return a tensor with a value for each step, like `advantage`."
        )
    if not result.value.requires_grad:
        raise UserError(f"{part} does not depend on the policy. Use `ratio` or `logprob` in it.")
    return result
