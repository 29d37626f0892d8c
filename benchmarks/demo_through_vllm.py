"""The first steps of the demo, on a local Ray, with every reply drawn by a vLLM server.

It fails unless held-out accuracy rises and the log-probability gap stays under 1e-3 at every step.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import reinforge
from reinforge.api.demo import MODEL, SETTINGS
from reinforge.training import demo_task

LARGEST_GAP = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default=".venv-vllm/bin/vllm", help="the program")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the run here")
    args, started = parser.parse_args(), time.monotonic()
    own = {"cluster.vllm.command": str(Path(args.vllm).absolute()), "model.precision": "float32"}
    with tempfile.TemporaryDirectory() as scratch:
        run = reinforge.train(
            model=MODEL,
            data=demo_task.rows(1000),
            out=args.out or Path(scratch, "run"),
            steps=args.steps,
            seed=args.seed,
            set=[SETTINGS, own],
        )
        rows, (before, *_, after) = run.metrics, run.evals
    print("\n| Step | Reward | Gap | Sampling | Update and transfer |\n|---|---|---|---|---|")
    for row in rows:
        times = f"{row['seconds_rollout']:.1f} s | {row['seconds_update']:.1f} s"
        gap = "nothing to learn" if row["logprob_gap"] is None else f"{row['logprob_gap']:.1e}"
        print(f"| {row['step']} | {row['reward']:.2f} | {gap} | {times} |")
    gaps = [row["logprob_gap"] for row in rows if row["logprob_gap"] is not None]
    print(
        f"\nAccuracy on {after['tasks']} held-out tasks: {before['reward/correct']:.2f} before, "
        f"{after['reward/correct']:.2f} after {args.steps} steps. The largest of {len(gaps)} gaps "
        f"is {max(gaps):.1e} nats per token. It took {time.monotonic() - started:.0f} s."
    )
    sys.exit(max(gaps) >= LARGEST_GAP or after["reward/correct"] <= before["reward/correct"])


if __name__ == "__main__":
    main()
