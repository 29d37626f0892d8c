"""The steps since the last round, which segments are cut from."""

import torch

from reinforge.control.protocols import Transitions
from reinforge.control.state import State, substate

_KEPT = ("observation", "action", "reward", "terminated", "truncated", "valid")


class RecentSteps:
    def __init__(self) -> None:
        self._rows: list[State] = []  # each has a row per environment

    @property
    def length(self) -> int:
        """The steps of each environment."""
        return len(self._rows)

    @property
    def steps(self) -> int:
        return len(self._rows) * len(self._rows[0]["reward"]) if self._rows else 0

    def add(self, transitions: Transitions) -> None:
        info = {f"info.{key}": values for key, values in transitions.info.items()}
        self._rows.append({name: getattr(transitions, name) for name in _KEPT} | info)

    def cut_short(self) -> None:
        """What comes next does not go on from the last step."""
        if self._rows:
            self._rows[-1]["truncated"] = ~self._rows[-1]["terminated"]

    def drain(self) -> Transitions:
        """One environment's steps after another's."""
        self.cut_short()
        flat = {name: t.transpose(0, 1).flatten(0, 1) for name, t in self.state_dict().items()}
        self._rows = []
        kept = {name: flat[name] for name in _KEPT}
        # A segment has no use for the next observations, so they are not kept.
        return Transitions(**kept, next_observation=torch.empty(0), info=substate("info", flat))

    def state_dict(self) -> State:
        """[length, environments, ...]. A key of `info` counts as 0 where it was not reported."""
        last = {name: tensor for row in self._rows for name, tensor in row.items()}
        zeros = {name: torch.zeros_like(tensor) for name, tensor in last.items()}
        return {k: torch.stack([row.get(k, zeros[k]) for row in self._rows]) for k in zeros}

    def load_state_dict(self, state: State) -> None:
        columns = zip(*state.values(), strict=True)
        self._rows = [dict(zip(state, row, strict=True)) for row in columns]
