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
from reinforge.objectives.engine.pipeline import Pipeline, Term, inputs_of
from reinforge.objectives.frame import Frame, mismatch_is_known

_TRACED = ("selected", "advantage", "weight", "ref_logprob", "value", "returns")


class UpdateLoss:
    """A `Loss`. `fresh` says that the weights are still those that drew the batch.

    `frame` holds `weight`, the factor on each token's gain before `objective.weights`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        frame: Frame,
        call: PartCaller,
        signal: Callable[[str], Signal],
        fresh: bool,
    ) -> None:
        self._pipeline, self._step, self._fresh = pipeline, call.step, fresh
        self.episodes: Sequence[Episode] = frame.episodes
        self.units: list[list[int]] = []
        self.trace: Trace = {episode: {} for episode in frame.episodes}
        names, declared = pipeline.signals_of(pipeline.per_micro_batch), pipeline.names.declared
        names |= {name.removeprefix("old_") for name in names if fresh}
        self.signals = {n: signal(n) for n in sorted(names) if pipeline.names.is_current(n)}
        rates = {label: model.lr for label, model in declared.models.items()}
        rates |= {label: head.lr for label, head in declared.heads.items()}
        self.rates = {k: value_at(lr, call.step) for k, lr in rates.items() if lr is not None}
        if frame.episodes:
            self._frame = frame = _per_update(pipeline, frame, call)
            self._gain_weights = (
                call(pipeline.aggregate, frame) * frame["selected"] * frame["weight"]
            )
            self._term_weights = [_weights_of(term, frame, call) for term in pipeline.terms]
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
        pipeline, call, index = self._pipeline, PartCaller(self._step, ()), torch.tensor(rows)
        now = {name: fitted(self._frame, self.signals[name], v) for name, v in values.items()}
        old = {f"old_{name}": value.detach() for name, value in now.items() if self._fresh}
        frame = self._frame.take(rows).having(**now, **old)
        frame.episodes = [self.episodes[row] for row in rows]
        loss = torch.zeros((), dtype=torch.float64)
        if pipeline.surrogate:
            loss = loss - _weighted(_gain(pipeline, frame, call), self._gain_weights[index])
        for term, weights in zip(pipeline.terms, self._term_weights, strict=True):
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
        pipeline, frame = self._pipeline, self._frame
        matters = (self._gain_weights != 0).any(1) & has_gain(pipeline, frame, self._step)
        for term, weights in zip(pipeline.terms, self._term_weights, strict=True):
            matters |= (weights != 0).any(1) & (value_at(term.weight, self._step) != 0)
        if "group" in inputs_of(pipeline.per_micro_batch):
            return [rows.tolist() for rows in frame["group"].rows() if matters[rows].any()]
        return matters.nonzero().tolist()

    def _without_unweighted_tails(self) -> Sequence[Episode]:
        """Replies cut after their last weighted token, where no part looks ahead."""
        parts, frame = self._pipeline.per_micro_batch, self._frame
        if self._pipeline.terms or not all(p.info.tokenwise for p in parts):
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


def has_gain(pipeline: Pipeline, frame: Frame, step: int) -> Tensor:
    """[episodes]: false where the surrogate is 0 whatever the policy does.

    No advantage does not prove it, as a user's surrogate may add anything. So it is also tried
    on arbitrary signals.
    """
    count = len(frame.episodes)
    if pipeline.surrogate is None or "advantage" not in frame.values:
        return torch.full((count,), pipeline.surrogate is not None)
    has_advantage = (frame["advantage"] != 0).any(1)
    if has_advantage.all():
        return has_advantage
    generator = torch.Generator().manual_seed(0)
    arbitrary = {
        name: torch.rand(count, frame.width, generator=generator, dtype=torch.float64)
        * (-3 if name.endswith("logprob") else 3)
        for name in sorted(pipeline.signals_of(pipeline.gain))
        if pipeline.names.is_current(name) or name not in frame.values
    }
    try:
        bare = replace(pipeline, correction=None, staleness=None)
        gain = _gain(bare, frame.having(**arbitrary), PartCaller(step, ()))
    except UserError:  # it needs signals of another shape
        return torch.ones(count, dtype=torch.bool)
    return has_advantage | (gain != 0).any(1)


def _per_update(pipeline: Pipeline, frame: Frame, call: PartCaller) -> Frame:
    frame = frame.having(selected=frame["mask"] & ~frame["baseline"])
    for label, part in pipeline.statistics.items():
        frame = frame.having(**{label: call.statistic(part, frame)})
    for part in pipeline.select:
        frame = frame.having(selected=frame["selected"] & (call(part, frame) != 0))
    if pipeline.select:
        call.record({"selected": frame["selected"]}, frame["mask"])
    for part in pipeline.weights:
        factor = torch.where(frame["selected"], call(part, frame), 0.0)
        frame = frame.having(weight=frame["weight"] * factor)
    return frame


def _weights_of(term: Term, frame: Frame, call: PartCaller) -> Tensor:
    if term.where:
        frame = frame.having(selected=frame["selected"] & (frame[term.where] != 0))
    weights = call(term.aggregate, frame) * frame["selected"]
    return weights * frame[term.scale] if term.scale else weights


def _gain(pipeline: Pipeline, frame: Frame, call: PartCaller) -> Tensor:
    assert pipeline.surrogate is not None
    if pipeline.ratio:
        frame = frame.having(ratio=torch.where(frame["mask"], call(pipeline.ratio, frame), 1.0))
    gain = call(pipeline.surrogate, frame)
    for part in pipeline.factors:
        gain = gain * call(part, frame).detach()
    return gain


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    return (torch.where(weights != 0, values, 0.0) * weights).sum()
