"""On-policy control: returns with the shipped settings, a cost limit, and speed beside a peer.

python benchmarks/control_on_policy.py learn|constraint|speed
"""

import argparse
import importlib
import statistics
import time
from pathlib import Path

import torch
from control_rig import final_return, trained

import reinforge.control

ROAD = f"{Path(__file__).parents[1]}/examples/control/speed_limit.py:Road"
LIMIT = 10
TARGETS = {"CartPole-v1": 475, "InvertedPendulum-v5": 950, "InvertedDoublePendulum-v5": 8000}


def learn(seeds: range, steps: int) -> None:
    for env, target in TARGETS.items():
        returns = [final_return(trained("ppo", env, steps, seed)[0], 50) for seed in seeds]
        print(f"ppo on {env}: {_listed(returns)} (target {target})", flush=True)


def constraint(seeds: range, steps: int) -> None:
    for recipe in ("ppo", "ppo_lagrangian", "reload"):
        own = {"eval.deterministic": False} if recipe == "ppo" else {"constraint.limit": LIMIT}
        runs = [trained(recipe, ROAD, steps, seed, own)[0] for seed in seeds]
        rows = [reinforge.control.evaluate(run, episodes=100) for run in runs]
        costs, returns = ([row[key] for row in rows] for key in ("mean_cost", "mean_return"))
        print(
            f"{recipe}: cost {_listed(costs)} (limit {LIMIT}); return {_listed(returns)}",
            flush=True,
        )


def speed(seeds: range, steps: int) -> None:
    """Each side's whole call, on one thread, without imports or evaluation."""
    torch.set_num_threads(1)
    importlib.import_module("reinforge.control.launch")
    importlib.import_module("torch._dynamo")  # which torch's optimisers import when first made
    ratios = []
    for seed in seeds:
        (ours, reached), (theirs, their_return) = _reinforge(steps, seed), _peer(steps, seed)
        ratios.append(theirs / ours)
        print(
            f"seed {seed}: Reinforge {ours:.1f} s, return {reached:.0f}; "
            f"Stable-Baselines3 {theirs:.1f} s, return {their_return:.0f}",
            flush=True,
        )
    print(f"{statistics.median(ratios):.2f} times as fast (target 3)")


def _reinforge(steps: int, seed: int) -> tuple[float, float]:
    def falling(start: float) -> dict[str, list[float]]:
        return {"steps": [0, steps], "values": [start, 0.0]}

    same = {
        "control": {"envs": 8, "rollout_steps": 32, "epochs": 20, "minibatch": 256},
        "control.discount": 0.98,
        "objective": {"gae_lambda": 0.8, "scale_rewards": False},
        "objective.surrogate": {"low": falling(0.2), "high": falling(0.2)},
        "optim.lr": falling(1e-3),
        "network.normalize": False,
        "eval.episodes": 0,
    }
    run, seconds = trained("ppo", "CartPole-v1", steps, seed, same)
    return seconds, final_return(run)


def _peer(steps: int, seed: int) -> tuple[float, float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    started = time.perf_counter()
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8),
        n_steps=32,
        n_epochs=20,
        batch_size=256,
        gamma=0.98,
        gae_lambda=0.8,
        clip_range=lambda left: 0.2 * max(left, 0),
        learning_rate=lambda left: 1e-3 * max(left, 0),
        seed=seed,
        device="cpu",
    ).learn(steps)
    seconds = time.perf_counter() - started
    return seconds, evaluate_policy(model, make_vec_env("CartPole-v1", 20, seed + 1000), 20)[0]


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (learn, constraint, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000)
    given = parser.parse_args()
    parts[given.part](range(given.seeds), given.steps)
