import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import reinforge
from reinforge.cli.options import Agent, Data, Env, Json, Reward, Seed, Set, Tool
from reinforge.runs.progress import aligned, number, printable

if TYPE_CHECKING:
    from reinforge.evaluation.measurement import Measurement
    from reinforge.evaluation.results import Evaluation


def command(
    model: Annotated[str, Argument(metavar="MODEL_OR_RUN", help="A model's name, or a folder.")],
    data: Data = None,
    reward: Reward = None,
    tool: Tool = None,
    env: Env = None,
    agent: Agent = None,
    samples: Annotated[int | None, Option(help="Replies per task. Default: 1.")] = None,
    checkpoint: Annotated[
        str | None, Option(help="A run's checkpoint: last (the default), best, or a step.")
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="MODEL_OR_RUN", help="Compare with this one. `base` is the run's start."),
    ] = None,
    unsolved: Annotated[
        Path | None, Option(metavar="FILE", help="Write the rows that no reply passed, as JSONL.")
    ] = None,
    seed: Seed = None,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Score a model. A run is scored with its prompt settings, rewards and held-out tasks."""
    with contextlib.redirect_stdout(sys.stderr):  # a user's file may print
        result = reinforge.evaluate(
            model,
            data=data,
            reward=reward,
            tool=tool,
            env=env,
            agent=agent,
            samples=samples,
            checkpoint=checkpoint,
            against=against,
            unsolved=unsolved,
            seed=seed,
            set=overrides,
        )
    from reinforge.evaluation.measurement import Measurement

    if as_json:
        print(json.dumps(result.as_json()))
    else:
        print(_measured(result) if isinstance(result, Measurement) else _as_text(result))


def _measured(result: "Measurement") -> str:
    table = [[name, number(value)] for name, value in result.metrics.items()]
    if result.against:
        name, other = result.against
        table = [["", "this model", name], *([*r, number(other.metrics.get(r[0]))] for r in table)]
    return printable(f"{result.tasks} examples, by the run's own objective\n{aligned(table)}")


def _as_text(result: "Evaluation") -> str:
    cells, against = _cells(result), result.against
    table = [[name, cell] for name, cell in cells.items()]
    if against:
        theirs = _cells(against.evaluation)
        gaps = {f"pass@{k}": gap for k, gap in against.pass_at.items()}
        gaps["mean reward"] = against.difference
        if against.greedy_difference:
            gaps["greedy reward"] = against.greedy_difference
        for row in table:
            row += [theirs.get(row[0], "-"), f"{gaps[row[0]]:+.3f}" if row[0] in gaps else ""]
        table.insert(0, ["", "this model", against.name, "difference"])
    heading = f"{result.tasks} tasks x {result.samples}, with 95% intervals over tasks"
    return printable("\n".join([heading, aligned(table), *([against.verdict] if against else [])]))


def _cells(result: "Evaluation") -> dict[str, str]:
    def reward(of: "Evaluation") -> str:
        ends = of.mean_reward_interval
        return number(of.mean_reward) + (f" [{', '.join(map(number, ends))}]" if ends else "")

    rows = {f"pass@{k}": value for k, value in result.pass_at.items()}
    if result.samples > 1:
        rows["majority vote"] = result.majority
    return (
        {"mean reward": reward(result)}
        | ({"greedy reward": reward(result.greedy)} if result.greedy else {})
        | {f"{name}: {part.tasks} tasks": reward(part) for name, part in result.sources.items()}
        | {name: number(value) for name, value in (rows | result.metrics).items()}
    )
