"""Signals on the fast path, against transformers' own outputs."""

import asyncio

import pytest
import torch
from support import builders, plain, tiny

from reinforge.core.protocols import Request
from reinforge.core.records import Sampling
from reinforge.learner.learner import LocalLearner
from reinforge.objectives.parts.signals.per_token import READERS, SIGNALS
from reinforge.sampling.sampler import LocalSampler


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_each_signal_equals_the_plain_path(tiny_model, kind):
    episodes = [e for g in builders.random_batch((2, 2), 200, 9).groups for e in g.episodes]
    learner = LocalLearner(tiny.network(tiny_model(kind)), builders.settings().optim, 4096)
    found = learner.signals(episodes, {name: SIGNALS[name] for name in READERS})
    model = plain.load(tiny_model(kind))
    for row, episode in enumerate(episodes):
        ids, count = episode.paths[0].path_ids, episode.length
        with torch.no_grad():
            out = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
        logits, own = out.logits[0, -count - 1 : -1], {k: v[row, :count] for k, v in found.items()}
        maps = torch.cat(out.attentions)[:, :, -count - 1 : -1]  # [layers, heads, tokens, keys]
        expected = {
            "log_normalizer": logits.logsumexp(-1),
            "mean_logprob": logits.log_softmax(-1).mean(-1),
            "top_ids": logits.topk(32).indices,
            "top_logprobs": logits.log_softmax(-1).topk(32).values,
            "hidden": out.hidden_states[-1][0, -count - 1 : -1],
            "attention_entropy": torch.special.entr(maps).sum(-1).mean((0, 1)),
            "attention_weights": maps.mean((0, 1)).topk(32).values,
        }
        torch.testing.assert_close({k: own[k] for k in expected}, expected, atol=1e-4, rtol=0)
        sources = torch.arange(len(ids) - count, len(ids))[:, None] - own["attention_distances"]
        torch.testing.assert_close(maps.mean((0, 1)).gather(1, sources), own["attention_weights"])


def test_entropy_and_the_log_normaliser_carry_their_gradients(tiny_model):
    def term(entropy, log_normalizer, hidden):
        return entropy + log_normalizer**2 + hidden[..., 0]

    method = builders.objective("rloo", objective__surrogate="none", objective__terms__own=term)
    batch, model, loss = builders.random_batch(), plain.load(tiny_model()), 0
    (gradient,), _ = builders.learn(tiny.network(tiny_model()), batch, method, budget=30)
    for episode in (e for group in batch.groups for e in group.episodes):
        out = model(torch.tensor([episode.paths[0].path_ids[:-1]]), output_hidden_states=True)
        logits, hidden = (x[0, -episode.length :] for x in (out.logits, out.hidden_states[-1]))
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        loss += (entropy + logits.logsumexp(-1) ** 2 + hidden[:, 0]).sum() / 9
    plain.assert_same_gradient(gradient, plain.gradient(model, loss))


def test_a_temperature_that_follows_the_entropy_is_scored_as_it_was_drawn(tiny_model):
    network, model, prompt = tiny.network(tiny_model()), plain.load(tiny_model()), (5, 6, 7)
    sampling = Sampling(8, temperature=0.8, temperature_rule=lambda entropy: entropy / 2)
    reply = asyncio.run(LocalSampler(network, str, 100).sample(Request(prompt, sampling, 0)))
    base = plain.distributions(model, prompt, reply.ids, 0.8).detach()
    factors = torch.distributions.Categorical(logits=base).entropy()[:, None] / 2
    expected = (base / factors).log_softmax(-1)[range(8), reply.ids]
    episode = builders.episode(builders.prompt(prompt), reply.ids, draw=reply.draw)
    learner = LocalLearner(network, builders.settings().optim, 100)
    scored = learner.signals([episode], {"logprob": SIGNALS["logprob"]})["logprob"][0]
    torch.testing.assert_close([torch.tensor(reply.draw.logprobs), scored], [expected] * 2)


def test_a_tail_without_weight_is_not_computed_and_changes_nothing(tiny_model):
    def first_two(position):
        return position < 2

    def looks_ahead(ratio, advantage):
        return ratio * advantage

    network, seen, gradients = tiny.network(tiny_model()), [], []
    network.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].numel())
    )
    context = builders.prompt([5, 6])
    batch = builders.batch(
        [builders.episode(context, [7] * 9, 1), builders.episode(context, [8] * 5, 0)]
    )
    for surrogate in ("unclipped", looks_ahead):
        method = builders.objective(
            objective__weights__early=first_two, objective__surrogate=surrogate
        )
        gradients += builders.learn(network, batch, method)[0]
    assert seen == [2 + 1 + 1, 2 + 8 + 4]
    plain.assert_same_gradient(*gradients)
