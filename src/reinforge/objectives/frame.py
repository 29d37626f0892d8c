"""The values that parts name as arguments, for some episodes.

Per-token values are [episodes, tokens], over trained tokens only. Per-episode values are
[episodes, 1], so the two broadcast. Numbers are float64 on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from reinforge.core.records import Episode, Finish, Role, Segment
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.math.turns import Turns

MAX_LOG_RATIO = 20.0  # bounded before exp, or an overflow leaves a NaN gradient
FROM_SNAPSHOTS = "<from snapshots>"  # the key of stale tokens' log-probabilities, if they were read


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return bounded(log_ratio).exp()


@dataclass
class Frame:
    episodes: Sequence[Episode]
    group_ids: Sequence[int]
    width: int
    values: dict[str, Any]  # settings of the run, signals, and the results of earlier stages
    _facts: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name in self.values:
            return self.values[name]
        if name in DERIVED:
            return DERIVED[name](self)
        if name not in self._facts:
            self._facts[name] = FACTS[name](self)
        return self._facts[name]

    def take(self, rows: Sequence[int]) -> Frame:
        index = torch.tensor(rows, dtype=torch.long)
        return Frame(
            [self.episodes[row] for row in rows],
            [self.group_ids[row] for row in rows],
            self.width,
            {
                k: v[index] if isinstance(v, Tensor) and v.ndim else v
                for k, v in self.values.items()
            },
        )

    def having(self, **values: Any) -> Frame:
        return replace(self, values=self.values | values)

    def widened(self, signal: Tensor) -> Tensor:
        """A learner's [episodes, tokens, ...], padded to this frame's width."""
        padding = (0, 0) * (signal.ndim - 2) + (0, self.width - signal.shape[1])
        signal = torch.nn.functional.pad(signal, padding)
        return signal.double() if signal.ndim == 2 and signal.is_floating_point() else signal

    def per_episode(self, read: Callable[[Episode], Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor([read(episode) for episode in self.episodes], dtype=dtype)[:, None]

    def per_token(self, read: Callable[[Segment], Iterable[Any]], dtype: torch.dtype) -> Tensor:
        table = torch.zeros(len(self.episodes), self.width, dtype=dtype)
        for row, episode in zip(table, self.episodes, strict=True):
            values = [value for turn in episode.turns for value in read(turn)]
            row[: len(values)] = torch.tensor(values, dtype=dtype)
        return table


def reward(frame: Frame) -> Tensor:
    """[episodes, 1]: the reward after shaping."""
    return frame.per_episode(lambda e: e.reward if e.shaped is None else e.shaped, torch.float64)


def raw_reward(frame: Frame) -> Tensor:
    """[episodes, 1]: the reward before shaping."""
    return frame.per_episode(lambda e: e.reward, torch.float64)


def token_reward(frame: Frame) -> Tensor:
    """[episodes, tokens]: rewards that were placed at a turn, a span or a token."""
    table = torch.zeros(len(frame.episodes), frame.width, dtype=torch.float64)
    for row, episode in zip(table, frame.episodes, strict=True):
        if episode.token_rewards:
            row[: len(episode.token_rewards)] = row.new_tensor(episode.token_rewards)
    return table


def correct(frame: Frame) -> Tensor:
    """[episodes, 1], boolean: the raw reward is 1, or reaches `objective.correct_at`."""
    threshold = frame["correct_at"]
    return frame["raw_reward"] >= (1 if threshold is None else threshold)


def baseline(frame: Frame) -> Tensor:
    """[episodes, 1], boolean: there to be compared with, and not trained on."""
    return frame.per_episode(lambda e: e.role is Role.BASELINE, torch.bool)


def length(frame: Frame) -> Tensor:
    """[episodes, 1]: the number of trained tokens."""
    return frame.per_episode(lambda e: e.length, torch.float64)


def truncated(frame: Frame) -> Tensor:
    """[episodes, 1], boolean: cut off at the length limit."""
    return frame.per_episode(lambda e: e.finish is Finish.LENGTH, torch.bool)


def chosen(frame: Frame) -> Tensor:
    """[episodes, 1], boolean: the preferred side of a comparison."""
    return frame.per_episode(lambda e: e.role is Role.CHOSEN, torch.bool)


def position(frame: Frame) -> Tensor:
    """[episodes, tokens]: 0, 1, 2 and so on."""
    return torch.arange(frame.width, dtype=torch.float64).expand(len(frame.episodes), -1)


def turn_position(frame: Frame) -> Tensor:
    """[episodes, tokens]: the same, from 0 again at each turn."""
    return frame.per_token(lambda turn: range(len(turn.ids)), torch.float64)


def turn(frame: Frame) -> Tensor:
    """[episodes, tokens]: the number of the token's turn, from 0."""
    return _by_turn(frame, lambda episode: range(len(episode.turns)))


def turn_reward(frame: Frame) -> Tensor:
    """[episodes, tokens]: the environment's reward for the token's turn. `reward` includes it."""

    def read(episode: Episode) -> list[float]:
        return [e.reward or 0.0 for e in episode.exchanges] or [0.0] * len(episode.turns)

    return _by_turn(frame, read)


def turns(frame: Frame) -> Turns:
    """Within each turn: `mean(x)`, `sum(x)`, `first(x)`, `next(x)`, `to_go(x, discount)`; the
    masks `start`, `end` and `is_last`; and each episode's `count`.
    """
    return Turns(frame["turn"].long(), frame["mask"])


def _by_turn(frame: Frame, read: Callable[[Episode], Iterable[float]]) -> Tensor:
    table = torch.zeros(len(frame.episodes), frame.width, dtype=torch.float64)
    for row, episode in zip(table, frame.episodes, strict=True):
        start = 0
        # An update leaves out turns at the end that have no weight.
        for segment, value in zip(episode.turns, read(episode), strict=False):
            row[start : (start := start + len(segment.ids))] = value
    return table


def mask(frame: Frame) -> Tensor:
    """[episodes, tokens], boolean: true at tokens, false at padding."""
    return frame["position"] < frame["length"]


def tokens(frame: Frame) -> Tensor:
    """[episodes, tokens]: the token ids."""
    return frame.per_token(lambda turn: turn.ids, torch.long)


def sampled(frame: Frame) -> Tensor:
    """[episodes, tokens], boolean: drawn by the sampler, and not given as a demonstration."""
    return frame.per_token(lambda turn: [turn.draw is not None] * len(turn.ids), torch.bool)


def as_drawn(frame: Frame) -> Tensor:
    """[episodes, tokens], boolean: sampled in the very context that it is trained in."""

    def same(turn: Segment) -> bool:
        if turn.draw is None or turn.parent is None:
            return False
        return turn.draw.context in (None, hash(turn.parent.path_ids))

    return frame.per_token(lambda turn: [same(turn)] * len(turn.ids), torch.bool)


def sampler_logprob(frame: Frame) -> Tensor:
    """[episodes, tokens]: the log-probability with which the sampler drew each token."""
    return frame.per_token(
        lambda turn: turn.draw.logprobs if turn.draw else [0] * len(turn.ids), torch.float64
    )


def sampler_entropy(frame: Frame) -> Tensor:
    """[episodes, tokens]: the entropy of the distribution that the sampler drew from."""
    return frame.per_token(
        lambda turn: turn.draw.entropies if turn.draw else [0] * len(turn.ids), torch.float64
    )


def staleness(frame: Frame) -> Tensor:
    """[episodes, tokens]: the steps since each was drawn, under `cluster.max_staleness`; else 0."""
    version = frame.values.get("version")

    def ages(turn: Segment) -> list[int]:
        if version is None or turn.draw is None:
            return [0] * len(turn.ids)
        return [version - drawn for drawn in turn.draw.versions]

    return frame.per_token(ages, torch.float64)


def group(frame: Frame) -> Groups:
    """Within each group: `mean(x)`, `center(x)`, `std(x)`, `sum(x)`, `max(x)`, `size`."""
    return Groups(torch.tensor(frame.group_ids).unique(return_inverse=True)[1])


def episodes(frame: Frame) -> Sequence[Episode]:
    """The records themselves, one per row."""
    return frame.episodes


FACTS: dict[str, Callable[[Frame], Any]] = {
    fact.__name__: fact
    for fact in (
        reward, raw_reward, token_reward, correct, baseline, length, truncated, chosen, position,
        turn_position, turn, turn_reward, turns, mask, tokens, sampled, as_drawn,
        sampler_logprob, sampler_entropy, staleness, group, episodes,
    )
}  # fmt: skip


def drawn_logprob(frame: Frame) -> Tensor:
    """The learner's, under the weights that drew each token; without snapshots, the sampler's."""
    if frame.values.get("version") is None:
        return frame["old_logprob"]
    stale = frame["staleness"] > 0
    if FROM_SNAPSHOTS in frame.values:
        return torch.where(stale, frame[FROM_SNAPSHOTS], frame["old_logprob"])
    return torch.where(stale & frame["as_drawn"], frame["sampler_logprob"], frame["old_logprob"])


def mismatch_is_known(frame: Frame) -> Tensor:
    """Where `drawn_logprob` and the sampler's differ only by who computed them."""
    if frame.values.get("version") is None or FROM_SNAPSHOTS in frame.values:
        return frame["as_drawn"]
    return frame["as_drawn"] & (frame["staleness"] == 0)


# These follow from signals, so they are never kept.
DERIVED: dict[str, Callable[[Frame], Tensor]] = {
    "drawn_logprob": drawn_logprob,
    "proximal_logprob": lambda frame: frame[f"{frame.values.get('proximal', 'old')}_logprob"],
    "log_ratio": lambda frame: bounded(frame["logprob"] - frame["proximal_logprob"]),
}
