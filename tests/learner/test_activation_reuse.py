"""The update reuses the layer outputs of sampling, and its gradient stays the same."""

import asyncio

import pytest
import torch
from learner.test_fast_path import grpo_gradient
from support import builders, plain, tiny
from torch.utils.flop_counter import FlopCounterMode

from reinforge.core.protocols import REFERENCE, Request, Signal
from reinforge.core.records import Sampling
from reinforge.kernels import products
from reinforge.learner.learner import LocalLearner
from reinforge.objectives.parts.signals.per_token import logprob
from reinforge.sampling.sampler import LocalSampler

PROMPTS = [builders.prompt([5, 6, 7, 8, 9]), builders.prompt([5, 6, 10])]


def sampled(network, tokens=1000, budget=10**8, cache=1000):
    network.keep_outputs(tokens, budget)
    sampler = LocalSampler(network, str, cache)

    async def group(prompt):
        requests = [Request(prompt.ids, Sampling(3 + n), n) for n in range(4)]
        replies = await asyncio.gather(*map(sampler.sample, requests))
        return [builders.episode(prompt, r.ids, n % 3, r.draw) for n, r in enumerate(replies)]

    async def both():
        return await asyncio.gather(*map(group, PROMPTS))

    return builders.batch(*asyncio.run(both()))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("options", [{}, {"adapter": {"name": "lora"}}], ids=["full", "lora"])
def test_the_gradient_equals_the_plain_paths(tiny_model, kind, options):
    network = tiny.network(tiny_model(kind), **options)
    batch = sampled(network, cache=14)  # so small that its slots are used again
    (gradient,), _ = builders.learn(network, batch, budget=12)
    plain.assert_same_gradient(
        gradient, grpo_gradient(plain.load(tiny_model(kind), network), batch)
    )


def arithmetic(network, batch):
    with FlopCounterMode(display=False) as counter:
        builders.learn(network, batch)
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def _trained_places(episode):
    return range(len(episode.turns[0].parent.ids), len(episode.turns[0].path_ids))


def test_it_saves_the_forward_products_that_fit(tiny_model, monkeypatch):
    monkeypatch.setattr(products, "onednn_instructions", lambda: None)  # its products are unseen
    counts = {}
    for name, limits in {"all": {}, "none": {"budget": 0}, "short": {"tokens": 9}}.items():
        network = tiny.network(tiny_model())
        batch = sampled(network, **limits)
        counts[name] = arithmetic(network, batch)
    episodes = [episode for group in batch.groups for episode in group.episodes]
    trained = [e.paths[0].path_ids for i, e in enumerate(episodes)]
    tokens = len({ids[:n] for ids in trained for n in range(1, len(ids))})
    weights = 2 * (32 * 32 * 2 + 32 * 16 * 2 + 32 * 48 * 3)
    predicted = {e.paths[0].path_ids[: n + 1] for e in episodes for n in _trained_places(e)}
    logits = 32 * tiny.VOCABULARY * len(predicted)
    assert counts["none"] - counts["all"] == 2 * (weights * tokens + logits)
    assert counts["short"] == counts["none"]


def test_other_weights_never_read_what_was_kept(tiny_model):
    network, method = tiny.network(tiny_model()), builders.objective(objective__terms__kl="kl")
    learner = LocalLearner(network, builders.settings().optim, 4096, method.aux_spec)
    builders.learn(network, builders.random_batch(), method, lr=0.05, learner=learner)
    batch = sampled(network)
    episode = batch.groups[0].episodes[-1]

    def check(model, expected):
        found = learner.signals([episode], {"x": Signal(logprob, model)})["x"][0]
        torch.testing.assert_close(found, plain.turn_logprobs(expected, episode.turns[0]))

    check(REFERENCE, plain.load(tiny_model()))
    check("policy", plain.load(tiny_model(), network))
    builders.learn(network, batch, method, lr=0.05, learner=learner)
    check("policy", plain.load(tiny_model(), network))


@pytest.mark.parametrize(
    ("instructions", "intel"), [(None, False), ("AVX2", False), ("AVX512", False), ("AVX512", True)]
)
def test_every_processors_kernels_give_the_same_gradient(
    tiny_model, instructions, intel, monkeypatch
):
    monkeypatch.setattr(products, "is_intel", lambda: intel)
    if products.onednn_instructions() is not None:
        monkeypatch.setattr(products, "onednn_instructions", lambda: instructions)
    network = tiny.network(tiny_model("qwen2"))
    batch = sampled(network)
    (gradient,), _ = builders.learn(network, batch, budget=12)
    plain.assert_same_gradient(gradient, grpo_gradient(plain.load(tiny_model("qwen2")), batch))
