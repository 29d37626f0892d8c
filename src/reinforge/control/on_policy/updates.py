"""The updates on a rollout. The surrogates are those of language models, with steps for tokens."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from reinforge.config.parts import Part, Result
from reinforge.config.schedules import value_at
from reinforge.config.settings import PartSpec
from reinforge.config.settings.control import ControlSettings
from reinforge.config.slots import SLOTS
from reinforge.control.on_policy.fused_mlp import FusedMLP
from reinforge.control.on_policy.head_gradients import action_log_prob
from reinforge.control.optimizer import FlatAdam
from reinforge.control.policy import Policy
from reinforge.core.errors import UserError
from reinforge.objectives.frame import bounded
from reinforge.objectives.parts import surrogates
from reinforge.runs.files import Row

_INPUTS = ("advantage", "entropy", "log_ratio", "logprob", "old_logprob", "ratio")
_OF_THE_SAMPLER = ("sampled", "sampler_logprob")  # the old policy drew every action


def load_surrogate(spec: PartSpec) -> Part:
    return SLOTS["objective.surrogate"].load(spec, more=_INPUTS + _OF_THE_SAMPLER)


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # normalised
    action: Tensor
    old_logprob: Tensor
    advantage: Tensor
    returns: Tensor  # [critics, n]

    def __getitem__(self, rows: Tensor) -> "Batch":
        columns = (self.inputs, self.action, self.old_logprob, self.advantage)
        inputs, action, old_logprob, advantage = (t.index_select(0, rows) for t in columns)
        return Batch(inputs, action, old_logprob, advantage, self.returns.index_select(1, rows))

    def standardized(self) -> "Batch":
        if len(self.advantage) == 1:
            return self
        deviation, mean = torch.std_mean(self.advantage)
        return replace(self, advantage=(self.advantage - mean) / (deviation + 1e-8))


class SurrogateUpdater:
    """Each lowers the mean of value_weight x (V - return)^2 - surrogate - entropy_weight x H."""

    def __init__(
        self,
        policy: Policy,
        fused: FusedMLP,
        optimizer: FlatAdam,
        surrogate: Part,
        settings: ControlSettings,
        step: int,
    ) -> None:
        assert settings.objective is not None
        self._policy, self._fused, self._optimizer, self._step = policy, fused, optimizer, step
        self._surrogate = replace(surrogate, settings=surrogate.settings_at(step))
        self._lr = value_at(settings.optim.lr, step)
        self._value_weight = value_at(settings.objective.value_weight, step)
        self._entropy_weight = value_at(settings.objective.entropy_weight, step)
        self._head, self._encoder = list(policy.head.parameters()), [*policy.encoder.parameters()]
        self._gradients = optimizer.gradients
        self._is_clip = surrogate.function is surrogates.clip
        self.needs_autograd = bool(self._encoder) or not self._is_clip
        self._history: dict[str, list[Tensor]] = defaultdict(list)

    def apply(self, batch: Batch) -> None:
        features = self._policy.encoder(batch.inputs) if self._encoder else batch.inputs
        outputs = self._fused.forward(features)
        logits, share = outputs[0], 1 / outputs.shape[2]
        head = action_log_prob(self._policy.head, logits, batch.action)
        result, to_logprob, to_entropy = self._gain(logits, head.logprob, batch)
        to_entropy = None if to_entropy is None else to_entropy * -share
        to_logits, *rest = head.backward(to_logprob * -share, to_entropy)
        gradient, error = torch.zeros_like(outputs), outputs[1:, 0] - batch.returns
        gradient[0] = to_logits
        torch.mul(error, 2 * self._value_weight * share, out=gradient[1:, 0])
        to_features = self._fused.backward(gradient, bool(self._encoder))
        if to_features is not None:
            rest += torch.autograd.grad(features, self._encoder, to_features)
        for parameter, found in zip(self._head + self._encoder, rest, strict=True):
            self._gradients[parameter].copy_(found)
        norm = self._optimizer.step(self._lr)
        noted = {"gain": result.value, "error": error, "grad_norm": norm, **result.metrics}
        for name, value in noted.items():
            self._history[name].append(value)
        self._last = logits.T, head.logprob, batch.old_logprob

    @torch.no_grad()
    def metrics(self) -> Row:
        """Means over the updates; but `kl` and `entropy` are of the last one's minibatch."""
        outputs, logprob, old_logprob = self._last
        log_ratio = logprob - old_logprob
        values = {name: _joined(x) for name, x in self._history.items()}
        gain, squares = values.pop("gain"), values.pop("error").square().sum(0)
        values |= {"loss": self._value_weight * squares - gain, "value_loss": squares}
        values["kl"] = log_ratio.expm1() - log_ratio
        values["entropy"] = self._policy.head.entropy(outputs)
        return {name: x.float().mean().item() for name, x in values.items()} | {"lr": self._lr}

    def _gain(
        self, outputs: Tensor, logprob: Tensor, batch: Batch
    ) -> tuple[Result, Tensor, Tensor | None]:
        """The surrogate and any bonus, and their derivatives by log-probability and by entropy."""
        part, weight, entropy = self._surrogate, self._entropy_weight, None
        if weight or "entropy" in part.inputs:
            entropy = self._policy.head.entropy(outputs.T).detach()
        if self._is_clip:  # unclipped, r A is its own derivative
            result = self._call_surrogate(logprob, entropy, batch)
            to_logprob = result.value.masked_fill(result.metrics["clipped"], 0)
            to_entropy = None if entropy is None else torch.zeros_like(entropy)
        else:
            leaves = [x.requires_grad_() for x in (logprob.detach(), entropy) if x is not None]
            result = self._call_surrogate(leaves[0], entropy, batch)
            if not result.value.requires_grad:
                raise UserError(f"{part} does not depend on the policy. Use `ratio` or `logprob`.")
            found = torch.autograd.grad(result.value.sum(), leaves, materialize_grads=True)
            to_logprob, to_entropy = found[0], None if entropy is None else found[1]
        if entropy is None or to_entropy is None:
            return result, to_logprob, None
        with_bonus = replace(result, value=result.value + weight * entropy)
        return with_bonus, to_logprob, to_entropy + weight

    def _call_surrogate(self, logprob: Tensor, entropy: Tensor | None, batch: Batch) -> Result:
        part, log_ratio = self._surrogate, bounded(logprob - batch.old_logprob)
        inputs = {"advantage": batch.advantage, "logprob": logprob, "entropy": entropy}
        inputs |= {"log_ratio": log_ratio, "ratio": log_ratio.exp()}
        inputs["old_logprob"] = inputs["sampler_logprob"] = batch.old_logprob
        if "sampled" in part.inputs:
            inputs["sampled"] = torch.ones_like(logprob, dtype=torch.bool)
        result = part(inputs.__getitem__, self._step)
        if not isinstance(result.value, Tensor) or result.value.shape != logprob.shape:
            raise UserError(f"{part} must return a tensor with a value for each step.")
        return result


def _joined(values: list[Tensor]) -> Tensor:
    tensors = [torch.as_tensor(value) for value in values]
    return torch.cat(tensors, -1) if tensors[0].ndim else torch.stack(tensors)
