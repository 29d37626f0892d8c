"""Times Reinforge's GRPO steps through its public interface, and counts the arithmetic needed."""

import tempfile
import time

import numpy as np
import torch
from transformers import AutoConfig
from workloads import (
    LORA,
    OBSERVATION,
    Workload,
    arguments,
    chat_rows,
    checksum,
    report,
    wait_for_turn,
)

import reinforge
from reinforge.api.demo import SETTINGS as DEMO
from reinforge.kernels.products import product
from reinforge.models.layers.activation_cache import ActivationCache


class Busy:
    """Every episode has the same number of turns."""

    def __init__(self, *, turns: int) -> None:
        self.left = turns

    def reset(self, task: reinforge.Task) -> str:
        return task.prompt[0]["content"]

    def step(self, text: str) -> tuple[str, float, bool]:
        self.left -= 1
        return OBSERVATION, checksum(text), not self.left


def forward_flops(groups: list[reinforge.Group], workload: Workload) -> tuple[float, float, float]:
    """Of the layers, attention and the output layer, with each distinct prefix counted once."""
    config = AutoConfig.from_pretrained(workload.model)
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = config.num_key_value_heads * config.head_dim
    weights = layers * width * (2 * width + 2 * keys + 3 * config.intermediate_size)
    turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
    read, predicting = set(), set()
    for ids, own in ((turn.path_ids, len(turn.ids)) for turn in turns):
        prefixes = [(n, hash(ids[:n])) for n in range(1, len(ids))]
        read.update(prefixes)
        predicting.update(prefixes[-own:])
    attention = 4 * layers * width * sum(n for n, _ in read)
    return 2 * weights * len(read), attention, 2 * width * config.vocab_size * len(predicting)


def product_rate() -> float:
    """FLOP/s of a large product, on whichever of PyTorch's and our kernels is faster."""
    x, times = torch.ones(2048, 2048), []
    for multiply in (torch.mm, product) * 4:
        started = time.perf_counter()
        multiply(x, x)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def main() -> None:
    workload, args = arguments()
    drawn: list[reinforge.Group] = []

    def watch(groups: list[reinforge.Group]) -> list[reinforge.Group]:
        drawn[:] = groups
        return groups

    def counting(cache: ActivationCache, rows: np.ndarray) -> object:
        reused.append(2 * len(rows) * sum(layer.weight.numel() for layer in cache.layers))
        return replaying(cache, rows)

    replaying, reused = ActivationCache.replaying, list[int]()
    ActivationCache.replaying = counting

    def on_step(metrics: dict) -> None:
        layers, attention, head = forward_flops([g for g in drawn if g.has_spread], workload)
        # Backward: two products for each one forward, or one where the weights are frozen.
        update = (2 if workload.lora else 3) * (layers + head) + 3 * attention
        update -= min(sum(reused), layers + head)
        reused.clear()
        sampling, rate = sum(forward_flops(drawn, workload)), product_rate()
        report(
            metrics["seconds"],
            metrics["tokens_generated"],
            sampling_seconds=metrics["seconds_rollout"],
            sampling_share=sampling / metrics["seconds_rollout"] / rate,
            update_share=update / metrics["seconds_update"] / rate,
            rate=rate,
            flops=sampling + update,
        )
        if metrics["step"] == args.steps:
            raise SystemExit(0)  # nothing is to be saved
        wait_for_turn()

    settings = {
        "model": {"device": "cpu", "precision": "float32"},
        "rollout.prompts": workload.prompts,
        "rollout.group_size": workload.group_size,
        "rollout.max_tokens": workload.max_tokens,
        "optim.lr": workload.learning_rate,
        "data.shuffle": False,
        "strategy.batch.watch": watch,
    }
    if workload.lora:
        settings["model.adapter"] = {"name": "lora", **LORA}
    if workload.turns > 1:
        settings |= {"env": {"name": Busy, "turns": workload.turns}}
        settings |= {"rollout.max_turns": workload.turns}
    elif workload.is_demo:
        settings |= {key: value for key, value in DEMO.items() if key.startswith("reward.")}
    else:
        settings["reward.checksum"] = checksum
    wait_for_turn()
    with tempfile.TemporaryDirectory() as out:
        reinforge.train(
            model=workload.model,
            data=chat_rows(args.data, workload),
            recipe="grpo",
            out=out,
            steps=args.steps + 1,
            set=[settings, *args.set],
            on_step=on_step,
        )


if __name__ == "__main__":
    main()
