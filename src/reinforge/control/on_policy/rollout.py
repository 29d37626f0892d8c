"""A rollout as tensors [environments, time], and what is estimated from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reinforge.control.networks import Moments
from reinforge.control.protocols import Transitions
from reinforge.objectives.math.gae import gae


@dataclass(frozen=True)
class Rollout:
    observation: Tensor  # [envs x time, size]
    action: Tensor  # [envs x time, ...]
    signals: Tensor  # [signals, envs, time]: the reward, and then any cost
    terminated: Tensor
    ended: Tensor
    valid: Tensor
    edges: Tensor  # where the next row is not what followed, or there is none
    beyond: Tensor  # [edges, size]: what did follow there

    @classmethod
    def of(cls, steps: Sequence[Transitions], costs: Sequence[str] = ()) -> "Rollout":
        def stacked(name: str) -> Tensor:
            return torch.stack([getattr(step, name) for step in steps], 1)

        reward, terminated = stacked("reward"), stacked("terminated")
        ended, free = terminated | stacked("truncated"), torch.zeros_like(steps[0].reward)
        paid = [torch.stack([step.info.get(key, free) for step in steps], 1) for key in costs]
        edges = ended.clone()
        edges[:, -1] = True
        return cls(
            stacked("observation").flatten(0, 1),
            stacked("action").flatten(0, 1),
            torch.stack([reward, *paid]),
            terminated,
            ended,
            stacked("valid"),
            edges,
            stacked("next_observation")[edges],
        )

    def advantages(
        self, values: Tensor, beyond: Tensor, discount: float, decay: Tensor | float
    ) -> Tensor:
        """[signals, envs x time], from the values of `observation` and of `beyond`.

        A time limit bootstraps from the episode's last observation, and any ending stops the trace.
        """
        values = values.reshape(self.signals.shape)
        following = values.roll(-1, -1)
        following[:, self.edges] = beyond
        discounts, decays = discount * ~self.terminated, decay * ~self.ended
        return gae(self.signals, values, following, discounts, decays).flatten(1)


class ReturnScale(nn.Module):
    """Divides each signal by the running root mean square of its discounted sum in an episode.

    Unlike the deviation, that stays sound where returns are large and nearly equal.
    """

    sums: Tensor

    def __init__(self, signals: int, envs: int, discount: float) -> None:
        super().__init__()
        self.moments, self._discount = Moments(signals), discount
        self.register_buffer("sums", torch.zeros(signals, envs))

    def scaled(self, rollout: Rollout) -> Tensor:
        sums, carried = [], (self._discount * ~rollout.ended).unbind(-1)
        for signals, share in zip(rollout.signals.unbind(-1), carried, strict=True):
            sums.append(self.sums + signals)
            self.sums = sums[-1] * share
        self.moments.update(torch.stack(sums, -1)[:, rollout.valid].T)
        size = (self.moments.variance + self.moments.mean**2).sqrt().clamp(min=1e-8)
        return rollout.signals / size.float()[:, None, None]
