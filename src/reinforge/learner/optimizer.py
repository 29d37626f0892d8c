"""AdamW over named float32 parameters, with its state in safetensors."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from reinforge.config.settings import OptimSettings
from reinforge.core.errors import UserError
from reinforge.learner.peers import Peers

_MOMENTS = ("exp_avg", "exp_avg_sq")
_STATE = ("step", *_MOMENTS)


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: OptimSettings, peers: Peers
    ) -> None:
        if not parameters:
            raise UserError("The model has no trainable parameter. Check model.adapter.targets.")
        self._parameters, self._peers = parameters, peers
        self._max_norm = settings.max_grad_norm
        self._adam = torch.optim.AdamW(
            parameters.values(),
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self.discard_gradients()

    def step(self, lr: float) -> float | None:
        """Apply the gradients, and return their norm. A non-finite one is not applied: None."""
        for parameter in self._parameters.values():
            if parameter.grad is None:  # skipped work must be the same as work that gave zero
                parameter.grad = torch.zeros_like(parameter)
        grads = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = self._peers.total_norm(grads)
        finite = math.isfinite(norm.item())
        if finite:
            if 0 < self._max_norm < norm.item():
                nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, norm)
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
            # The fused step does not count as a change, and what sampling kept must see one.
            torch.autograd.graph.increment_version(list(self._parameters.values()))
        return norm.item() if finite else None

    def reset(self) -> None:
        self._adam.state.clear()

    def discard_gradients(self) -> None:
        """A CPU keeps them, as zeros: new ones, made among activations, would break up its heap."""
        for parameter in self._parameters.values():
            if not parameter.is_cpu:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.zero_()

    def save(self, file: Path) -> None:
        state = {
            f"{name}.{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adam.state.get(parameter, {}).items()
        }
        self._peers.write(state, file)

    def load(self, file: Path) -> None:
        saved = load_file(file)
        if not saved:  # no step had been taken
            return
        expected = {f"{name}.{key}" for name in self._parameters for key in _STATE}
        if odd := expected ^ saved.keys():
            raise UserError(f"{file} does not fit this model: they differ in {min(odd)}.")
        for name, parameter in self._parameters.items():
            step = saved.pop(f"{name}.step").reshape(())  # sharded learners write a vector
            self._adam.state[parameter] = state = {"step": step.to(parameter.device, copy=True)}
            for key in _MOMENTS:
                state[key] = torch.empty_like(parameter)
                self._peers.fill(state[key], saved.pop(f"{name}.{key}"))
