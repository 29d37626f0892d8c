"""One optimiser step's loss, with every weight fixed before any micro-batch runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from reinforge.config.schedules import value_at
from reinforge.core.errors import UserError
from reinforge.core.protocols import Signal
from reinforge.core.records import Episode, Metrics, Trace
from reinforge.objectives.engine.batch_signals import fitted
from reinforge.objectives.engine.part_caller import PartCaller
from reinforge.objectives.engine.stages import Stages, Term, inputs_of
from reinforge.objectives.frame import Frame, mismatch_is_known

_TRACED = ("selected", "advantage", "weight", "ref_logprob", "value", "returns")


class Update:
    """A `Loss`. `fresh` says that the weights are still those that drew the batch.

    `frame` holds `weight`, the factor on each token's gain before `objective.weights`.
    """

    def __init__(
        self,
        stages: Stages,
        frame: Frame,
        call: PartCaller,
        signal: Callable[[str], Signal],
        fresh: bool,
    ) -> None:
        self._stages, self._step, self._fresh = stages, call.step, fresh
        self.episodes: Sequence[Episode] = frame.episodes
        self.units: list[list[int]] = []
        self.trace: Trace = {episode: {} for episode in frame.episodes}
        names, declared = stages.signals_of(stages.per_micro_batch), stages.names.declared
        names |= {name.removeprefix("old_") for name in names if fresh}
        self.signals = {n: signal(n) for n in sorted(names) if stages.names.is_current(n)}
        rates = {label: model.lr for label, model in declared.models.items()}
        rates |= {label: head.lr for label, head in declared.heads.items()}
        self.rates = {k: value_at(lr, call.step) for k, lr in rates.items() if lr is not None}
        if frame.episodes:
            self._frame = frame = _per_update(stages, frame, call)
            self._gain_weights = call(stages.aggregate, frame) * frame["selected"] * frame["weight"]
            self._term_weights = [_weights_of(term, frame, call) for term in stages.terms]
            self.units = self._find_units()
            self.episodes = self._without_unweighted_tails()
            if "old_value" in frame.values:
                frame = frame.having(value=frame["old_value"])
            self._note(frame, range(len(frame.episodes)), *_TRACED)
        self.metrics: Metrics = {k: total / n for k, (total, n) in call.metrics.items() if n}
        self.metrics["episodes_trained"] = sum(map(len, self.units))

    def __call__(
        self, rows: Sequence[int], values: Mapping[str, Tensor]
    ) -> tuple[Tensor, Mapping[str, tuple[float, float]]]:
        stages, call, index = self._stages, PartCaller(self._step, ()), torch.tensor(rows)
        now = {name: fitted(self._frame, self.signals[name], v) for name, v in values.items()}
        old = {f"old_{name}": value.detach() for name, value in now.items() if self._fresh}
        frame = self._frame.take(rows).having(**now, **old)
        frame.episodes = [self.episodes[row] for row in rows]
        loss = torch.zeros((), dtype=torch.float64)
        if stages.surrogate:
            loss = loss - _weighted(_gain(stages, frame, call), self._gain_weights[index])
        for term, weights in zip(stages.terms, self._term_weights, strict=True):
            value = call(term.part, frame)
            call.record({term.label: value}, weights[index] != 0)
            loss = loss + value_at(term.weight, self._step) * _weighted(value, weights[index])
        if "old_logprob" in frame.values:
            gap = (frame["drawn_logprob"] - frame["sampler_logprob"]).abs()
            call.record({"logprob_gap": gap}, mismatch_is_known(frame))
            if "logprob" in frame.values:
                self._note(frame.having(ratio=frame["log_ratio"].exp()), rows, "ratio")
        if "logprob" in frame.values and not frame["sampled"].any():
            self._note(frame, rows, "logprob")
        return loss, call.metrics

    def _note(self, frame: Frame, rows: Sequence[int], *names: str) -> None:
        for name in frame.values.keys() & set(names):
            if frame[name].shape != frame["mask"].shape:  # a user's value of the same name
                continue
            for row, seen, values in zip(rows, frame.episodes, frame[name].tolist(), strict=True):
                self.trace[self._frame.episodes[row]][name] = values[: seen.length]

    def _find_units(self) -> list[list[int]]:
        stages, frame = self._stages, self._frame
        matters = (self._gain_weights != 0).any(1) & has_gain(stages, frame, self._step)
        for term, weights in zip(stages.terms, self._term_weights, strict=True):
            matters |= (weights != 0).any(1) & (value_at(term.weight, self._step) != 0)
        if "group" in inputs_of(stages.per_micro_batch):
            return [rows.tolist() for rows in frame["group"].rows() if matters[rows].any()]
        return matters.nonzero().tolist()

    def _without_unweighted_tails(self) -> Sequence[Episode]:
        """Replies cut after their last weighted token, where no part looks ahead."""
        parts, frame = self._stages.per_micro_batch, self._frame
        if self._stages.terms or not all(p.info.tokenwise for p in parts):
            return frame.episodes
        if any(s != Signal(s.read, attention=s.attention) for s in self.signals.values()):
            return frame.episodes  # a signal's context and moment are the whole episode's
        ends = ((frame["position"] + 1) * (self._gain_weights != 0)).amax(1).long().tolist()
        return [_cut(episode, end) for episode, end in zip(frame.episodes, ends, strict=True)]


def _cut(episode: Episode, end: int) -> Episode:
    """An episode of one path, with only its first `end` trained tokens."""
    if len(episode.paths) == 1 and 0 < end < episode.length:
        for turn in episode.turns:
            if end <= len(turn.ids):
                return replace(episode, paths=(turn.start(end),))
            end -= len(turn.ids)
    return episode


def has_gain(stages: Stages, frame: Frame, step: int) -> Tensor:
    """[episodes]: false where the surrogate is 0 whatever the policy does.

    No advantage does not prove it, as a user's surrogate may add anything. So it is also tried
    on arbitrary signals.
    """
    count = len(frame.episodes)
    if stages.surrogate is None or "advantage" not in frame.values:
        return torch.full((count,), stages.surrogate is not None)
    has_advantage = (frame["advantage"] != 0).any(1)
    if has_advantage.all():
        return has_advantage
    generator = torch.Generator().manual_seed(0)
    arbitrary = {
        name: torch.rand(count, frame.width, generator=generator, dtype=torch.float64)
        * (-3 if name.endswith("logprob") else 3)
        for name in sorted(stages.signals_of(stages.gain))
        if stages.names.is_current(name) or name not in frame.values
    }
    try:
        bare = replace(stages, correction=None, staleness=None)
        gain = _gain(bare, frame.having(**arbitrary), PartCaller(step, ()))
    except UserError:  # it needs signals of another shape
        return torch.ones(count, dtype=torch.bool)
    return has_advantage | (gain != 0).any(1)


def _per_update(stages: Stages, frame: Frame, call: PartCaller) -> Frame:
    frame = frame.having(selected=frame["mask"] & ~frame["baseline"])
    for label, part in stages.statistics.items():
        frame = frame.having(**{label: call.statistic(part, frame)})
    for part in stages.select:
        frame = frame.having(selected=frame["selected"] & (call(part, frame) != 0))
    if stages.select:
        call.record({"selected": frame["selected"]}, frame["mask"])
    for part in stages.weights:
        factor = torch.where(frame["selected"], call(part, frame), 0.0)
        frame = frame.having(weight=frame["weight"] * factor)
    return frame


def _weights_of(term: Term, frame: Frame, call: PartCaller) -> Tensor:
    if term.where:
        frame = frame.having(selected=frame["selected"] & (frame[term.where] != 0))
    weights = call(term.aggregate, frame) * frame["selected"]
    return weights * frame[term.scale] if term.scale else weights


def _gain(stages: Stages, frame: Frame, call: PartCaller) -> Tensor:
    assert stages.surrogate is not None
    if stages.ratio:
        frame = frame.having(ratio=torch.where(frame["mask"], call(stages.ratio, frame), 1.0))
    gain = call(stages.surrogate, frame)
    for part in stages.factors:
        gain = gain * call(part, frame).detach()
    return gain


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    return (torch.where(weights != 0, values, 0.0) * weights).sum()
