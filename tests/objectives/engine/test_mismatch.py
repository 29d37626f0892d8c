"""The default correction for a sampler's arithmetic, against a plain loop."""

import random
import statistics
from dataclasses import replace

import pytest
import torch
from support import builders, plain, tiny

import reinforge
from reinforge.core.records import Draw, Sampling
from reinforge.objectives.engine.objective import Objective
from reinforge.sampling.sampler import LocalSampler

REWARDS, VERSION = [[1.0, 0.0, 0.25], [0.0, 0.5]], 3


@torch.no_grad()
def noisy_batch(model, **fields):
    rng, groups = random.Random(0), []
    for index, rewards in enumerate(REWARDS):
        context, episodes = builders.prompt([5 + index, 20, 21]), []
        for row, reward in enumerate(rewards):
            ids = [rng.randrange(5, tiny.VOCABULARY) for _ in range(4 + row)]
            true = plain.logprobs(model, context.ids, ids).tolist()
            noisy = tuple(value + rng.gauss(0, 0.7) for value in true)
            draw = Draw(Sampling(16), noisy, (1.0,) * len(ids), (VERSION,) * len(ids), exact=False)
            episodes.append(builders.episode(context, ids, reward, replace(draw, **fields)))
        groups.append(episodes)
    return replace(builders.batch(*groups), published=VERSION)


def plain_grpo(model, batch, weight):
    loss = 0
    for group in batch.groups:
        rewards = [episode.reward for episode in group.episodes]
        for episode in group.episodes:
            (turn,) = episode.turns
            advantage = episode.reward - statistics.mean(rewards)
            advantage /= statistics.stdev(rewards) + 1e-6
            for now, drawn in zip(
                plain.turn_logprobs(model, turn), turn.draw.logprobs, strict=True
            ):
                factor = weight((now - drawn).exp().item())
                loss -= factor * advantage * now / episode.length / sum(map(len, REWARDS))
    return plain.gradient(model, loss)


CASES = {
    "by default": ({}, {}, lambda w: min(w, 2)),
    "turned off": ({"objective__correct_mismatch": False}, {}, lambda w: 1),
    "another correction": (
        {"objective__correction": "masked_mismatch"},
        {},
        lambda w: w * (0.5 <= w <= 2),
    ),
    "a ratio to the sampler": (
        {
            "objective__ratio": "sampler_ratio",
            "objective__surrogate__low": 1.0,
            "objective__surrogate__high": 1e9,
        },
        {},
        lambda w: w,
    ),
    "exact draws": ({}, {"exact": True}, lambda w: 1),
    "another context": ({}, {"context": hash((1, 2))}, lambda w: 1),
    "greedy": ({}, {"sampling": Sampling(16, temperature=0.0)}, lambda w: 1),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_a_plain_loop(tiny_model, case):
    overrides, fields, weight = CASES[case]
    model = plain.load(tiny_model())
    batch = noisy_batch(model, **fields)
    (found,), _ = builders.learn(tiny.network(tiny_model()), batch, builders.objective(**overrides))
    plain.assert_same_gradient(found, plain_grpo(model, batch, weight))


def test_replies_from_an_earlier_step_are_not_weighted(tiny_model):
    model = plain.load(tiny_model())
    batch = replace(noisy_batch(model), published=VERSION + 1)
    (found,), _ = builders.learn(tiny.network(tiny_model()), batch)
    plain.assert_same_gradient(found, plain_grpo(model, batch, lambda w: 1))


@pytest.mark.parametrize(("age", "cap"), [(0, 2), (1, 5)])
def test_running_ahead_corrects_once_and_keeps_no_copies(tiny_model, age, cap):
    """The weight for staleness is against the sampler's figure, so it holds the mismatch."""
    model, chosen = plain.load(tiny_model()), builders.settings()
    method = Objective(chosen.objective, chosen.optim, 16, max_staleness=2)
    batch = replace(noisy_batch(model), version=VERSION + age, published=VERSION + age)
    (found,), _ = builders.learn(tiny.network(tiny_model()), batch, method)
    plain.assert_same_gradient(found, plain_grpo(model, batch, lambda w: min(w, cap)))
    assert not method.aux_spec.models


@pytest.mark.parametrize("recipe", ["grpo", "rloo"])
def test_later_updates_are_corrected_as_by_the_named_part(tiny_model, recipe):
    batch, options = noisy_batch(plain.load(tiny_model())), {"optim__updates_per_batch": 2}
    methods = [
        builders.objective(recipe, **options, **more)
        for more in ({}, {"objective__correction": "truncated_mismatch"})
    ]
    found, named = (builders.learn(tiny.network(tiny_model()), batch, m, lr=1e-2) for m in methods)
    torch.testing.assert_close(found[0], named[0])
    assert found[1][1]["corrected"] == named[1][1]["corrected"] > 0


def test_exact_draws_keep_their_gradient_bit_for_bit(tiny_model):
    batch = noisy_batch(plain.load(tiny_model()), exact=True)
    on, off = (
        builders.learn(
            tiny.network(tiny_model()), batch, builders.objective(objective__correct_mismatch=on)
        )
        for on in (True, False)
    )
    torch.testing.assert_close(on[0], off[0], rtol=0, atol=0)
    assert "corrected" not in on[1][0]


def test_a_run_corrects_every_step_of_an_inexact_sampler(job, monkeypatch):
    sample = LocalSampler.sample

    async def understating(self, request):
        reply = await sample(self, request)
        logprobs = tuple(value - 1 for value in reply.draw.logprobs)  # so that w is e, over the cap
        return replace(reply, draw=replace(reply.draw, logprobs=logprobs, exact=False))

    exact = reinforge.train(**job | {"steps": 1, "out": job["out"].with_name("exact")}).metrics
    monkeypatch.setattr(LocalSampler, "sample", understating)
    corrected = reinforge.train(**job | {"steps": 2}).metrics
    assert [row["corrected"] for row in corrected] == [1, 1]
    assert corrected[0]["grad_norm"] == pytest.approx(2 * exact[0]["grad_norm"], rel=1e-4)
