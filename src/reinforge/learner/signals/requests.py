"""Which model reads which turn for each signal, and the values that result, by episode."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reinforge.core.protocols import Moment, Signal, View
from reinforge.core.records import Author, Episode, Segment


class ModelTurn(NamedTuple):
    model: str
    turn: Segment


class SignalRequest(NamedTuple):
    """One signal at one turn's tokens."""

    name: str
    place: ModelTurn
    beside: tuple[ModelTurn, ...] = ()


Values = dict[SignalRequest, Tensor]


class RequestTable:
    """`head_models` gives the model that each head sits on."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        signals: Mapping[str, Signal],
        head_models: Mapping[str, str],
    ) -> None:
        self.signals, self._episodes, self._head_models = signals, episodes, head_models
        self._probes: dict[Segment, Segment] = {}
        self._requests = {
            name: [self._locate(name, signal, episode) for episode in episodes]
            for name, signal in signals.items()
        }

    def requests(self, rows: Sequence[int]) -> list[SignalRequest]:
        """Each once, however many episodes share it."""
        every = (req for row in rows for column in self._requests.values() for req in column[row])
        return list(dict.fromkeys(every))

    def by_episode(self, rows: Sequence[int], values: Values) -> dict[str, Tensor]:
        """[episodes, tokens, ...] for each signal, on the CPU."""
        return {name: self._table(name, rows, values) for name in self.signals if rows}

    def _table(self, name: str, rows: Sequence[int], values: Values) -> Tensor:
        signal, found = self.signals[name], {}
        for row in rows:
            pieces = [values[req] for req in self._requests[name][row]]
            if signal.at == "after":  # each turn is followed by its probe
                pieces[::2] = [piece[1:] for piece in pieces[::2]]
            if pieces:
                found[row] = torch.cat(pieces)
        like = next(iter(found.values()), torch.zeros(0))

        def absent(row: int) -> Tensor:
            length = 1 if signal.per_episode else self._episodes[row].length
            return like.new_zeros(length, *like.shape[1:])

        column = [found[row] if row in found else absent(row) for row in rows]
        return pad_sequence(column, batch_first=True).cpu()

    def _locate(self, name: str, signal: Signal, episode: Episode) -> list[SignalRequest]:
        main = View(self._head_models[signal.head] if signal.head else signal.model, signal.context)
        columns = []
        for view in (main, *signal.beside):
            model = view.model if isinstance(view.model, str) else view.model.get(episode)
            shown = episode if view.context is None else view.context.get(episode)
            if model is None or shown is None:
                return []
            columns.append([ModelTurn(model, turn) for turn in self._turns(shown, signal.at)])
        turns = zip(*columns, strict=True)
        return [SignalRequest(name, first, tuple(rest)) for first, *rest in turns]

    def _turns(self, episode: Episode, at: Moment) -> Sequence[Segment]:
        if at == "before":
            return episode.turns
        if at == "after":
            return [part for turn in episode.turns for part in (turn, self._probe(turn))]
        prompt = episode.turns[0].parent if at == "prompt" and episode.turns else None
        return [self._probe(prompt or episode.paths[-1])]

    def _probe(self, last: Segment) -> Segment:
        """A turn of one token, so that the state which would predict it is the one after `last`."""
        if last not in self._probes:
            self._probes[last] = Segment((0,), Author.POLICY, last)
        return self._probes[last]
