"""Times sampling and the update of each architecture beside a dense model of its size.

The models are the tests' tiny random ones, optionally widened. The dense one is a Llama with as
many layers and parameters, and the two take turns.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from transformers import ProcessorMixin

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import builders, tiny

from reinforge.config.settings import ModelSettings
from reinforge.core import images
from reinforge.core.protocols import Request
from reinforge.core.records import Sampling, Task
from reinforge.learner.learner import LocalLearner
from reinforge.models.files.image_processor import ImageProcessor
from reinforge.models.files.source import open_model
from reinforge.models.networks.network import Network
from reinforge.models.text.chat import Chat
from reinforge.sampling.sampler import LocalSampler

TEXT = [*tiny.RECURRENT, "gpt_oss", "gemma3n_text", "gemma4_text", "qwen3_moe"]
VISION = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
PROMPTS, GROUP, PROMPT_TOKENS, REPLY_TOKENS = 4, 8, 96, 64
WIDTHS = ("hidden_size", "intermediate_size", "head_dim", "d_head", "d_state", "state_size")


def widened(kind: str, scale: int) -> dict[str, int]:
    sizes = tiny.ARCHITECTURES[kind].items()
    return {key: scale * size for key, size in sizes if key.endswith(WIDTHS)}


@contextlib.contextmanager
def model(kind: str, scale: int, folder: str) -> Iterator[tuple[Network, list[tuple[int, ...]]]]:
    """With its prompts. A vision-language model's have an image each."""
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefgh"), PROMPT_TOKENS)) for _ in range(PROMPTS)]
    with contextlib.ExitStack() as patches:
        if kind in TEXT:
            tiny.save_model(folder, kind, **widened(kind, scale))
        elif kind == "gemma3":
            tiny.save_vision(folder, kind)
        else:  # as in the tests, these processors are given none for video
            patches.enter_context(
                mock.patch.object(ProcessorMixin, "check_argument_for_proper_class")
            )
            save = tiny.save_gemma4_vision if kind == "gemma4" else tiny.save_qwen_vision
            patches.enter_context(
                mock.patch.object(ImageProcessor, "processor", save(folder, kind))
            )
        if kind in VISION:
            pictures = random.integers(256, size=(PROMPTS, 32, 32, 3), dtype=np.uint8)
            marks = [images.register(images.as_uri(Image.fromarray(x))) for x in pictures]
            texts = [mark + text for mark, text in zip(marks, texts, strict=True)]
        chat = Chat(open_model(ModelSettings(name=folder)))
        yield tiny.loaded(folder), [tuple(chat.encode(Task("", text))) for text in texts]


def dense_like(network: Network, folder: str) -> Network:
    config = network.model.config.get_text_config()
    width, layers = config.hidden_size, len(network.body.layers)
    per_layer = sum(p.numel() for p in network.body.layers.parameters()) // layers
    inner = max((per_layer - 3 * width**2) // (3 * width), 8)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
    return tiny.loaded(tiny.save_model(folder, "llama", **sizes))


def seconds(network: Network, prompts: list[tuple[int, ...]]) -> Iterator[tuple[float, float]]:
    """Of sampling and of the update, step after step."""
    sampler = LocalSampler(network, str, 16384)
    learner = LocalLearner(network, builders.settings().optim, 2048)
    contexts, method = [builders.prompt(ids) for ids in prompts], builders.objective()

    async def group(ids: tuple[int, ...]) -> list:
        requests = (Request(ids, Sampling(REPLY_TOKENS), seed) for seed in range(GROUP))
        return await asyncio.gather(*map(sampler.sample, requests))

    async def groups() -> list:
        await sampler.release()
        return await asyncio.gather(*map(group, prompts))

    while True:
        started, replies = time.perf_counter(), asyncio.run(groups())
        sampled = time.perf_counter()
        episodes = [
            [builders.episode(context, reply.ids, n) for n, reply in enumerate(own)]
            for context, own in zip(contexts, replies, strict=True)
        ]
        for loss in method.updates(builders.batch(*episodes), 1, learner.signals):
            learner.update(loss, 0.0)
        yield sampled - started, time.perf_counter() - sampled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="of the text models' widths")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kind", action="append", choices=TEXT + VISION)
    args = parser.parse_args()
    print("| Architecture | Sampling | The update | A whole step |\n|---|---|---|---|")
    for kind in args.kind or TEXT + VISION * (args.scale == 1):
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory() as other,
            model(kind, args.scale, folder) as (network, prompts),
        ):
            assert network.fast
            as_text = [tuple(token % tiny.VOCABULARY for token in ids) for ids in prompts]
            steps = zip(
                seconds(network, prompts), seconds(dense_like(network, other), as_text), strict=True
            )
            _, *timed = (next(steps) for _ in range(1 + args.repeats))  # the first warms up
        ratios = [(a / c, b / d, (a + b) / (c + d)) for (a, b), (c, d) in timed]
        cells = [f"{statistics.median(column):.1f}x" for column in zip(*ratios, strict=True)]
        print(f"| {kind}{' with images' * (kind in VISION)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
