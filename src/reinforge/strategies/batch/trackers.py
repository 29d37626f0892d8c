"""Parts for `strategy.batch` that only remember. Other parts read their memory by its label."""

import math
import re
from collections import Counter
from typing import Annotated

import numpy as np
from pydantic import Field

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.records import Group, Role
from reinforge.objectives.ranges import Share
from reinforge.rewards.metrics import mean
from reinforge.strategies.memory import Memory
from reinforge.strategies.tasks.composition import COMPOSED

__all__ = ["track_answer_entropy", "track_entropy", "track_pass_rate"]


@needs(sampler=["entropies"])
def track_entropy(groups: list[Group], *, quantile: Share = 0.8) -> Result:
    """Remembers the lowest, the `quantile` and the highest log entropy of the last batch."""
    draws = [turn.draw for group in groups for e in group.episodes for turn in e.turns if turn.draw]
    entropies = [entropy for draw in draws for entropy in draw.entropies]
    if not entropies:
        return Result(groups)
    scale = np.quantile(np.log(np.maximum(entropies, 1e-8)), [0, quantile, 1])
    return Result(groups, state=scale.tolist())


def track_answer_entropy(groups: list[Group], memory: Memory) -> list[Group]:
    """For each task, the entropy of its replies' final answers: the last number, or last line."""
    for group in (group for group in groups if group.episodes):
        counts = Counter(_final_answer(episode.completion) for episode in group.episodes)
        shares = [count / len(group.episodes) for count in counts.values()]
        memory[group.episodes[0].task.id] = -sum(share * math.log(share) for share in shares)
    return groups


@needs(warns={"groups_all_guided": "learns nothing from a group in which every reply is guided."})
def track_pass_rate(
    groups: list[Group],
    drawn: list[Group],
    memory: Memory,
    *,
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.5,
    pass_mark: float = 1.0,
) -> Result:
    """For each task: decay x its rate so far + (1 - decay) x the share of replies that passed now.

    It counts all that was drawn without guidance, whatever a filter has dropped.
    """
    for group in drawn:
        unguided = [e for e in group.episodes if not e.guidance and e.role is not Role.BASELINE]
        rate = mean(e.reward >= pass_mark for e in unguided if e.reward is not None)
        if rate is not None and COMPOSED not in (task := unguided[0].task).columns:
            memory[task.id] = decay * memory.get(task.id, rate) + (1 - decay) * rate
    guided = sum(bool(g.episodes) and all(e.guidance for e in g.episodes) for g in drawn)
    return Result(groups, {"groups_all_guided": guided})


def _final_answer(completion: str) -> str:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion.replace(",", ""))
    return numbers[-1] if numbers else completion.strip().rpartition("\n")[2].casefold()
