"""Running each model on the turns that signals ask about."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from reinforge.core.heartbeat import beat
from reinforge.core.protocols import POLICY, Signal
from reinforge.learner.micro_batches import Budget, pack
from reinforge.learner.model_set import ModelSet
from reinforge.learner.ranks import SingleRank
from reinforge.learner.signals.forward_pass import ForwardPass
from reinforge.learner.signals.multi_model import compare
from reinforge.learner.signals.requests import Place, SignalRequest, Values

K = TypeVar("K", bound=Hashable)
_STATES = "<states>"


class SignalRunner:
    def __init__(self, members: ModelSet, micro_batch_tokens: int, ranks: SingleRank) -> None:
        self._members, self._tokens, self._ranks = members, micro_batch_tokens, ranks

    def budget(self, asks: Iterable[SignalRequest]) -> Budget:
        """The plain path shares nothing between sequences."""
        models = {place.model for ask in asks for place in (ask.place, *ask.beside)}
        return Budget(self._tokens, all(self._members.networks[m].fast for m in models))

    def micro_batches(self, asks: Sequence[SignalRequest]) -> Iterator[list[SignalRequest]]:
        """One model at a time, with all that is asked of a turn together."""
        for group in _grouped(asks, lambda ask: ask.place.model).values():
            by_turn = _grouped(group, lambda ask: ask.place.turn)
            for turns in pack(list(by_turn), lambda turn: [turn], self.budget(group)):
                yield [ask for turn in turns for ask in by_turn[turn]]

    @torch.no_grad()
    def measure(self, asks: Sequence[SignalRequest], signals: Mapping[str, Signal]) -> Values:
        """Any number of asks, without gradients."""
        values: Values = {}
        for batch in self.micro_batches(asks):
            values |= self(batch, signals)
        return values

    def __call__(self, asks: Sequence[SignalRequest], signals: Mapping[str, Signal]) -> Values:
        """One micro-batch. Each model runs once."""
        beat()
        beside = self._beside(asks)  # first, so that its working memory is free again
        values = self._scored(asks, signals)
        derived = [ask for ask in asks if ask.beside or signals[ask.name].head]
        for group in _grouped(derived, lambda ask: (ask.name, *_models(ask))).values():
            signal, states = signals[group[0].name], torch.cat([values[ask] for ask in group])
            found = self._derive(signal, group, states, beside)
            lengths = [len(ask.place.turn.ids) for ask in group]
            values.update(zip(group, found.split(lengths), strict=True))
        return values

    def _scored(self, asks: Sequence[SignalRequest], signals: Mapping[str, Signal]) -> Values:
        sources = {ask: _source(ask.name, signals[ask.name]) for ask in asks}
        passes = {}
        for model, group in _grouped(asks, lambda ask: ask.place.model).items():
            turns = list(dict.fromkeys(ask.place.turn for ask in group))
            needs = dict(sources[ask] for ask in group)
            passes[model] = ForwardPass(
                self._members.networks[model], turns, needs, model == POLICY
            )
        outputs = self._ranks.forward({model: group.trunk for model, group in passes.items()})
        scored = {model: group.values(outputs.pop(model)) for model, group in passes.items()}
        return {ask: scored[ask.place.model][ask.place.turn][sources[ask][0]] for ask in asks}

    def _beside(self, asks: Sequence[SignalRequest]) -> dict[Place, Tensor]:
        places = dict.fromkeys(place for ask in asks for place in ask.beside)
        if not places:
            return {}
        values = self.measure(
            [SignalRequest(_STATES, place) for place in places], {_STATES: Signal()}
        )
        return {ask.place: value for ask, value in values.items()}

    def _derive(
        self,
        signal: Signal,
        asks: list[SignalRequest],
        states: Tensor,
        beside: Mapping[Place, Tensor],
    ) -> Tensor:
        members = self._members
        if signal.head:
            detach = members.aux_spec.heads[signal.head].detach
            return members.heads[signal.head](states.detach() if detach else states)
        columns = zip(*(ask.beside for ask in asks), strict=True)
        others = [torch.cat([beside[place] for place in column]) for column in columns]
        networks = [members.networks[model] for model in _models(asks[0])]
        return compare(signal, [ask.place.turn for ask in asks], networks, [states, *others])


def _source(name: str, signal: Signal) -> tuple[str, Signal]:
    """What a model's pass must give for a signal, and under which name."""
    return (_STATES, Signal()) if signal.head or signal.beside else (name, signal)


def _models(ask: SignalRequest) -> list[str]:
    return [place.model for place in (ask.place, *ask.beside)]


def _grouped(
    asks: Iterable[SignalRequest], key: Callable[[SignalRequest], K]
) -> dict[K, list[SignalRequest]]:
    groups = defaultdict(list)
    for ask in asks:
        groups[key(ask)].append(ask)
    return groups
