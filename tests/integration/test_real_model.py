"""SmolLM2-135M-Instruct, through the installed command."""

import json
import random
import subprocess
import sys

import pytest

from reinforge import Run

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REINFORGE = [sys.executable, "-m", "reinforge"]
# Linux starts a process's peak at that of its parent, which here may have held a larger model.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.evidence
def test_the_demo_raises_held_out_accuracy(tmp_path):
    command = [*REINFORGE, "demo", "--out", tmp_path / "demo"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    before, after = (row["reward/correct"] for row in Run(tmp_path / "demo").evals)
    assert before < 0.3 and after >= 0.8
    assert f"{before:.2f} before, {after:.2f} after" in output and "reinforge train" in output


@pytest.mark.evidence
def test_the_readmes_first_command_learns(tmp_path):
    pairs = [(a, b) for a in range(2, 31) for b in range(a, 31)]
    random.Random(0).shuffle(pairs)
    rows = ({"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs)
    data, out = tmp_path / "tasks.jsonl", tmp_path / "mine"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", MODEL, "--data", data, "--reward", "math", "--out", out]
    flags += ["--set", "eval.holdout=50", "--steps", "20"]
    subprocess.run([*REINFORGE, "train", *flags], check=True)
    before, after = (row["mean_reward_interval"] for row in Run(out).evals)
    assert after[0] > before[1]


def test_gsm8k_trains_as_it_is(shared_data, tmp_path):
    data, out = shared_data / "gsm8k/train.jsonl", tmp_path / "run"
    flags = ["--model", MODEL, "--data", data, "--reward", "math", "--out", out, "--steps", "1"]
    subprocess.run([*REINFORGE, "train", *flags, "--set", "rollout.max_tokens=48"], check=True)
    (row,) = Run(out).metrics
    assert row["ungraded"] == 0 and row["tokens_generated"] > 1000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux reports it")
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["model.adapter=lora"], marks=pytest.mark.evidence),
        pytest.param(
            ["learner.activation_checkpointing=true", "objective.terms.kl=kl"],
            marks=pytest.mark.evidence,
        ),
    ],
    ids=["full", "lora", "recomputed-with-reference"],
)
def test_the_memory_plan_predicts_the_peak(tmp_path, overrides):
    data, reward, out = tmp_path / "tasks.jsonl", tmp_path / "reward.py", tmp_path / "run"
    data.write_text("".join(json.dumps({"prompt": f"Tell story {n}."}) + "\n" for n in range(8)))
    reward.write_text("def length(completion):\n    return len(completion)\n")
    settings = ["rollout.prompts=2", "rollout.max_tokens=48", "model.device=cpu", *overrides]
    flags = ["--model", MODEL, "--data", data, "--reward", f"{reward}:length", "--out", out]
    flags += ["--steps", "2", *(word for setting in settings for word in ("--set", setting))]
    command = [sys.executable, "-c", PRINT_PEAK, *REINFORGE, "train", *flags]
    measured = int(subprocess.check_output(command))
    planned = Run(out).info["memory_plan"]["peak"]
    print(f"planned {planned / 1e9:.2f} GB, measured {measured / 1e9:.2f} GB")
    assert planned == pytest.approx(measured, rel=0.25)
    assert Run(out).metrics[-1]["logprob_gap"] < 1e-4
