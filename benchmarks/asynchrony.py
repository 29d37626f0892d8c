"""Trains a tiny model to use a slow tool on a local Ray, with and without running ahead.

The model starts from imitating a careless user of the tool, and must learn to name the room that
the tool gave. A call sleeps for a log-normal time, which is the same in both runs of a seed. The
runs take turns, so each has the processor to itself.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import reinforge

ROOMS, CALL = "ABCD", "<lookup>guest</lookup>"
PROMPTS, GROUP, HELD_OUT = 8, 4, 256
SPREAD = 1.0  # of the logarithm of a call's time: one call in 100 takes ten times the median
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
SETTINGS = {
    "rollout": {"prompts": PROMPTS, "group_size": GROUP, "max_tokens": 1, "max_turns": 2},
    "rollout.describe_tools": False,
    "optim.lr": 5e-4,
    "eval": {"holdout": HELD_OUT, "samples": 1, "every": 10_000},
    "checkpoint.every": 10_000,
    "grading.in_process": True,
    "model.device": "cpu",
}
calls: Counter[str] = Counter()  # for each guest, in this run


async def lookup(guest: str, task: reinforge.Task, median: float) -> str:
    """The guest's room."""
    calls[task.id] += 1
    chance = random.Random(f"{task.id} {calls[task.id]}")
    await asyncio.sleep(median * chance.lognormvariate(0, SPREAD))
    return task.answer


def found(completion: str, answer: str) -> bool:
    return completion == answer


def tiny_model(folder: Path, seed: int) -> str:
    words = ["</s>", "<unk>", *"0123456789", *ROOMS]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=core, eos_token="</s>")
    tokenizer.add_tokens([CALL, "<result>", "</result>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=4, bos_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config)
    imitate(model, tokenizer, random.Random(seed))
    model.save_pretrained(folder)
    return str(folder)


def imitate(model: Any, tokenizer: Any, chance: random.Random) -> None:
    """The examples all call the tool, and two in five then name the right room."""
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(80):
        guests = chance.sample(range(1000, 10_000), len(ROOMS))
        texts = [
            f"{guest}</s>{CALL}</s><result>{room}</result></s>{named}"
            for guest, room in zip(guests, ROOMS, strict=True)
            for named in ROOMS + room
        ]
        ids = tokenizer(texts, return_tensors="pt").input_ids
        is_its_own = ids == tokenizer.convert_tokens_to_ids(CALL)
        is_its_own[:, -1] = True
        model(ids, labels=ids.where(is_its_own, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train(folder: Path, seed: int, steps: int, median: float, more: dict) -> reinforge.Run:
    chance, guests = random.Random(seed), range(1000, 1000 + steps * PROMPTS + HELD_OUT)
    calls.clear()
    return reinforge.train(
        model=tiny_model(folder / "model", seed),
        data=[{"prompt": str(guest), "answer": chance.choice(ROOMS)} for guest in guests],
        tool=lookup,
        reward=found,
        out=folder / "run",
        steps=steps,
        seed=seed,
        set=SETTINGS | {"tool.lookup.median": median} | more,
    )


def figures(run: reinforge.Run) -> dict[str, float]:
    rows = run.metrics
    return {
        "episodes/s": len(rows) * PROMPTS * GROUP / sum(row["seconds"] for row in rows),
        "staleness": statistics.mean(row.get("staleness_mean", 0) for row in rows),
        "most": max(row.get("staleness_max", 0) for row in rows),
        "mean reward": statistics.mean(row["reward"] for row in rows),
        "held out before": run.evals[0]["mean_reward"],
        "after": run.evals[-1]["mean_reward"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--median", type=float, default=0.2, help="of a call, in seconds")
    parser.add_argument("--max-staleness", type=int, default=2)
    args = parser.parse_args()
    for seed in args.seeds:
        speeds = []
        for bound in (0, args.max_staleness):
            with tempfile.TemporaryDirectory() as folder:
                cluster = {"cluster.max_staleness": bound}
                own = figures(train(Path(folder), seed, args.steps, args.median, cluster))
            shown = ", ".join(f"{name} {value:.3g}" for name, value in own.items())
            print(f"Seed {seed}, max_staleness {bound}: {shown}", flush=True)
            assert own["most"] <= bound
            speeds.append(own["episodes/s"])
        print(f"Seed {seed}: {speeds[1] / speeds[0]:.2f} x the synchronous throughput", flush=True)


if __name__ == "__main__":
    main()
