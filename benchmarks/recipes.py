"""Times one update of each recipe on one fixed on-policy batch, as a ratio to grpo's.

Recipes take turns with grpo, and each ratio is to the grpo updates on either side. The objective's
own maths is timed apart, since it is far smaller than the noise of a whole update.
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

import reinforge
from reinforge.config.resolve import flag_layers, resolve
from reinforge.core.records import Batch, Group, Role
from reinforge.learner.learner import LocalLearner
from reinforge.objectives.engine.objective import Objective
from reinforge.strategies.explore.independent import independent_replies
from reinforge.training.backends.local import LocalBackend, load_policy
from reinforge.training.planning.inputs import load_rewards
from reinforge.training.planning.policy import plan_policy

SETTINGS = {"rollout": {"prompts": 2, "group_size": 8, "max_tokens": 20}, "model.device": "cpu"}
CHEAP = {"logprob", "old_logprob", "entropy", "old_entropy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="default: those that need only log p and H")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    def settings_of(recipe: str):  # noqa: ANN202
        flags = {"model": args.model, "data": "unused", "reward": "exact", "recipe": recipe}
        return resolve(flag_layers(flags, SETTINGS))

    def objective_of(recipe: str) -> Objective:
        own = settings_of(recipe)
        return Objective(own.objective, own.optim, own.rollout.max_tokens)

    settings = settings_of("grpo")
    tasks = reinforge.read_tasks(
        [{"prompt": f"Tell a story about {n} cats.", "answer": "a"} for n in (2, 3)]
    )
    with load_rewards(settings) as rewards:
        policy, _ = plan_policy(settings, [tasks])
        placed = LocalBackend(settings).place(policy, policy.workload)
        network, sampler = load_policy(placed)
        rollouts = policy.rollouts(sampler, rewards)
        groups = [asyncio.run(independent_replies(t, 8, rollouts.under(t.id))) for t in tasks]
        asyncio.run(rollouts.sampler.release())
    # Three of eight are right, so no reply can be skipped. One is a baseline, for those that ask.
    roles = [Role.TRAINED] * 7 + [Role.BASELINE]
    graded = [
        [
            replace(e, reward=float(i < 3), shaped=None, role=roles[i])
            for i, e in enumerate(g.episodes)
        ]
        for g in groups
    ]
    batch = Batch(tuple(Group(tuple(episodes)) for episodes in graded), on_policy=True)
    learner = LocalLearner(network, settings.optim, placed.memory.micro_batch_tokens)

    def seconds(objective: Objective) -> tuple[float, float]:
        started = time.perf_counter()
        (update,) = objective.updates(batch, 1, learner.signals)
        prepared = time.perf_counter()
        learner.update(update, lr=0.0)
        return time.perf_counter() - started, prepared - started

    objectives = {
        n: objective_of(n) for n in args.recipes or [r.name for r in reinforge.list_recipes()]
    }
    grpo, seen = objective_of("grpo"), []
    before = [seconds(grpo)[0] for _ in range(2)][-1]
    print("| Recipe | Update, over grpo's | Of that, before the learner |\n|---|---|---|")
    for name, objective in objectives.items():
        pipeline = objective.pipeline
        if (
            pipeline.signals_of(pipeline.parts) - CHEAP
            or pipeline.order
            or (own := settings_of(name).objective) in seen
        ):
            continue
        seen.append(own)
        ratios, shares = [], []
        for _ in range(args.repeats):
            (whole, preparing), after = seconds(objective), seconds(grpo)[0]
            ratios.append(2 * whole / (before + after))
            shares.append(preparing / whole)
            before = after
        print(
            f"| {name} | {statistics.median(ratios):.2f} | {statistics.median(shares):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
