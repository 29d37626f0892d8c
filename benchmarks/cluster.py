"""What a cluster costs: steps of the demo in one process, and with a learner and a sampler."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import reinforge
from reinforge.api.demo import MODEL, SETTINGS
from reinforge.training import demo_task


def measure(out: Path, steps: int, settings: list[str]) -> tuple[float, float, list[float]]:
    """Seconds before the first step, and of the median step after it; and each step's reward."""
    started, ends = time.perf_counter(), []
    run = reinforge.train(
        model=MODEL,
        data=demo_task.rows(100),
        out=out,
        steps=steps,
        set=[SETTINGS, "eval.holdout=0", *settings],
        on_step=lambda _: ends.append(time.perf_counter()),
    )
    seconds = [row["seconds"] for row in run.metrics]
    rewards = [row["reward"] for row in run.metrics]
    return ends[0] - started - seconds[0], statistics.median(seconds[1:]), rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    steps = parser.parse_args().steps
    cases = {"One process": [], "A learner and a sampler": ["cluster.learners=1"]}
    with tempfile.TemporaryDirectory() as folder:
        results = {name: measure(Path(folder, name), steps, own) for name, own in cases.items()}
    _, base, rewards = results["One process"]
    print("| Placement | Start | Step | Same rewards |\n|---|---|---|---|")
    for name, (start, step, own) in results.items():
        print(f"| {name} | {start:.0f} s | {step:.1f} s, {step / base:.2f}x | {own == rewards} |")


if __name__ == "__main__":
    main()
