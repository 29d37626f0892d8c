"""One update: the critics, then the policy and its temperature, then the target networks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from reinforge.config.parts import Part
from reinforge.config.schedules import Schedule, value_at
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.replay.buffer import Minibatch
from reinforge.control.replay.inputs import Inputs
from reinforge.control.replay.method import Method, Term
from reinforge.control.replay.networks import Networks
from reinforge.core.errors import UserError


class Updater:
    def __init__(
        self,
        method: Method,
        networks: Networks,
        replay: ReplaySettings,
        lr: float | Schedule,
        generator: Generator,
    ) -> None:
        self._method, self._networks, self._replay = method, networks, replay
        self._generator = generator
        rates = {"policy": None, "critics": replay.critic_lr, "temperature": replay.temperature.lr}
        self._rates = {name: lr if rate is None else rate for name, rate in rates.items()}
        self._totals: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self.count = 0
        self.memories: dict[str, Any] = {}  # of the parts that keep one

    def update(self, batch: Minibatch, step: int) -> None:
        method, replay = self._method, self._replay
        inputs = Inputs(batch, self._networks, self._generator)
        self.count += 1
        if method.bootstrap:
            inputs.target = self._target(method.bootstrap, batch, inputs, step)
        if method.critic_terms:
            norm = self._minimize("critics", self._loss(method.critic_terms, inputs, step), step)
            self._note("critic_grad_norm" if method.actor_terms else "grad_norm", norm)
            inputs.forget_critics()
        if method.actor_terms and self.count % replay.actor_every == 0:
            norm = self._minimize("policy", self._loss(method.actor_terms, inputs, step), step)
            self._note("grad_norm", norm)
            if self._networks.temperature:
                self._tune_temperature(inputs, step)
        if self.count % replay.target_every == 0:
            self._networks.soft_update(replay.target_rate)

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        means = {name: self._totals[name].item() / count for name, count in self._counts.items()}
        self._totals, self._counts = {}, Counter()
        return means

    @torch.no_grad()
    def _target(self, bootstrap: Part, batch: Minibatch, inputs: Inputs, step: int) -> Tensor:
        value = self._call(bootstrap, inputs, step)
        if value.shape != batch.reward.shape:
            raise UserError(
                f"{bootstrap} returned the shape {list(value.shape)}. Return one value for each "
                f"transition: {list(batch.reward.shape)}."
            )
        target = torch.addcmul(batch.reward, batch.discount, value)
        self._note("target", target.mean())
        return target

    def _loss(self, terms: Sequence[Term], inputs: Inputs, step: int) -> Tensor:
        losses = []
        for term in terms:
            loss = self._call(term.part, inputs, step).mean()
            self._note(term.metric, loss)
            if not loss.requires_grad:
                raise UserError(f"{term.part} has no gradient. Compute it from a network's output.")
            weight = value_at(term.weight, step)
            losses.append(loss if weight == 1 else weight * loss)
        return sum(losses[1:], losses[0])

    def _tune_temperature(self, inputs: Inputs, step: int) -> None:
        """The temperature falls while the entropy is above its aim (arXiv:1812.05905)."""
        action, log_prob = inputs.policy.drawn
        entropy = -log_prob.detach().mean()
        self._note("entropy", entropy)
        self._note("temperature", inputs.temperature)
        adam = self._networks.optimizers["temperature"]
        (gradient,) = adam.gradients.values()  # of its logarithm
        torch.sub(entropy, self._replay.temperature.entropy * action.shape[-1], out=gradient)
        adam.step(value_at(self._rates["temperature"], step))

    def _call(self, part: Part, inputs: Inputs, step: int) -> Tensor:
        result = part(inputs, step, self.memories)
        if not isinstance(result.value, Tensor) or not result.value.is_floating_point():
            raise UserError(f"{part} returned {result.value!r:.60}. Return a tensor of floats.")
        for name, figure in result.metrics.items():
            self._note(name, torch.as_tensor(figure).float().mean())
        return result.value

    def _minimize(self, network: str, loss: Tensor, step: int) -> Tensor:
        lr = value_at(self._rates[network], step)
        return self._networks.optimizers[network].minimize(loss, lr)

    def _note(self, name: str, figure: Tensor) -> None:
        # Small tensors that were kept would split the freed large ones, and the heap would grow.
        if name in self._totals:
            self._totals[name].add_(figure.detach())
        else:
            self._totals[name] = figure.detach().clone()
        self._counts[name] += 1
