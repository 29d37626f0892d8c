"""A part for `strategy.explore` that spends one reply to learn whether a task is worth more."""

from dataclasses import replace

from reinforge.config.parts import Result
from reinforge.core.records import Role, Task
from reinforge.strategies.explore.guided import passes
from reinforge.strategies.explore.independent import independent_replies
from reinforge.strategies.rollouts import Rollouts


async def unless_greedy_passes(
    task: Task, replies: int, rollouts: Rollouts, *, pass_mark: float = 1.0
) -> Result:
    """Independent replies, only if the greedy reply fails. That one is never trained on.

    arXiv:2510.02230
    """
    greedy = await rollouts.using(temperature=0).episode(task, rollouts.prompt(task), "greedy")
    probe = await rollouts.grade([replace(greedy, role=Role.BASELINE)])
    if passes(probe.episodes[0], pass_mark):
        return Result(probe, {"greedy_passed": 1})
    return Result(await independent_replies(task, replies, rollouts), {"greedy_passed": 0})
