"""The policies that a command is given: runs, their checkpoints, and "random"."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from reinforge.control.datasets.dataset import Arrays, arrays_in, take
from reinforge.control.policy import Policy
from reinforge.control.saved_runs import load_policy
from reinforge.core.errors import UserError
from reinforge.runs.run import Run

RANDOM = "random"
Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Checkpoints = str | int | Sequence[str | int]

_AT_ONCE = 1024  # observations


@dataclass(frozen=True)
class Candidate:
    name: str
    run: Run
    policy: Policy

    def choose(self, observations: Arrays) -> np.ndarray:
        return likeliest(self.policy, observations)


@torch.no_grad()
def likeliest(policy: Policy, observations: Arrays) -> np.ndarray:
    pack, count = policy.spaces.observation.pack, len(next(arrays_in(observations)))
    pieces = (take(observations, slice(i, i + _AT_ONCE)) for i in range(0, count, _AT_ONCE))
    return np.concatenate([policy(pack(p).to(policy.device)).numpy(force=True) for p in pieces])


def candidates(names: Names, checkpoint: Checkpoints) -> tuple[list[Candidate], bool]:
    """Each run at each checkpoint, and whether the random policy was named too."""
    given = [names] if isinstance(names, str | os.PathLike) else list(names)
    if not given:
        raise UserError(f"There is no policy. Give a control run's folder, or {RANDOM}.")
    asked = [checkpoint] if isinstance(checkpoint, str | int) else list(checkpoint)
    found = {}
    for run in (Run(Path(name).expanduser()) for name in given if name != RANDOM):
        kept: Sequence[str | int] = ("all" in asked and run.checkpoints.steps()) or ["last"]
        every = [step for one in asked for step in (kept if one == "all" else [one])]
        for which in every:
            name = f"{run.path} at {which}" if len(every) > 1 else str(run.path)
            found[name] = Candidate(name, run, load_policy(run, which))
    return list(found.values()), RANDOM in given
