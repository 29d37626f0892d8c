"""What the source offers to the parts of a strategy."""

import asyncio
import json

import pytest
from support.scripted_policy import Steps, names, task

from reinforge import Result, UserError
from reinforge.strategies.explore.independent import independent_replies

TASKS = [task(name) for name in "abc"]


def wrong(*_):
    return "wrong"


def test_explorers_see_the_memory_of_earlier_draws_and_write_in_the_order_of_the_draw():
    seen = []

    async def explore(task, replies, rollouts, memory):
        for _ in range(20 * "cba".index(task.id)):  # the first ends last
            await asyncio.sleep(0)
        seen.append(memory.get("last"))
        memory["last"] = (task.id,)
        group = await independent_replies(task, replies, rollouts)
        return Result(group, {"place": "abc".index(task.id)})

    steps = Steps(TASKS, wrong, strategy__explore=explore, rollout__prompts=3)
    assert steps().metrics["place"] == 1
    steps()
    assert seen == [None] * 3 + [["c"]] * 3


def test_a_saved_state_is_not_changed_by_later_steps_and_is_not_a_copy():
    def remember(groups, memory, step):
        if step == 1:
            memory.update({str(key): 0 for key in range(1000)})
        if step == 3:
            del memory["0"]
            memory["1"] = 1
        return Result(groups, {"held": len(memory)})

    steps = Steps(TASKS, wrong, strategy__batch__own=remember)
    steps()
    first = steps.source.state()
    written = json.dumps(first)
    steps()
    tables = (state["memory"]["strategy.batch.own"] for state in (first, steps.source.state()))
    assert next(tables) is next(tables)
    assert steps().metrics["held"] == 999
    assert json.dumps(first) == written
    steps.source.restore(json.loads(written))
    batch = steps()
    assert (batch.metrics["held"], names(batch)) == (1000, ["b"])


def test_a_part_that_names_no_groups_makes_the_first_draw_wherever_it_stands():
    async def twice(draw, count):
        return await draw(2 * count)

    parts = {"last": lambda groups: groups[-1:], "first": twice}
    batch = Steps(TASKS, wrong, **{f"strategy__batch__{k}": v for k, v in parts.items()})()
    assert (names(batch), len(batch.dropped)) == (["b"], 1)
    with pytest.raises(UserError, match="both sample the step's first groups"):
        Steps(TASKS, wrong, strategy__batch__one=twice, strategy__batch__two=twice)


def test_steering_a_setting_that_the_explorer_lacks_is_refused():
    with pytest.raises(UserError, match=r"`strength`.*independent_replies"):
        Steps(TASKS, wrong, strategy__batch__adapt="strength_for_pass_rate")
