"""A part for `strategy.explore` that puts a reply from elsewhere among the policy's own."""

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.records import Task
from reinforge.strategies.explore.guided import reported, solution_in
from reinforge.strategies.rollouts import Rollouts


@needs(
    columns=["column"],
    single_replies=True,
    warns={
        "demonstrations_too_long": "left out a solution that is too long. Raise rollout.max_tokens."
    },
)
async def with_demonstration(
    task: Task, replies: int, rollouts: Rollouts, *, column: str = "solution"
) -> Result:
    """The solution in `column` replaces one of the replies, and is graded too. arXiv:2508.00222

    A solution that is longer than `rollout.max_tokens` is left out.
    """
    prompt, shown = rollouts.prompt(task), solution_in(task, column, rollouts)
    given = [shown] if shown else []
    sampled = await gather(rollouts.episode(task, prompt, i) for i in range(replies - len(given)))
    episodes = (await rollouts.grade([*sampled, *given])).episodes
    reward = episodes[-1].reward if shown else None
    return reported(episodes, demonstration_reward=reward, demonstrations_too_long=not shown)
