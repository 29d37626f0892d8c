"""What the tests of each kind of model share."""

import asyncio
import statistics

import torch

from reinforge.core.protocols import Request
from reinforge.core.records import Sampling
from reinforge.learner.learner import LocalLearner
from reinforge.objectives.parts.signals.per_token import SIGNALS
from reinforge.sampling.sampler import LocalSampler
from support import builders, plain


def own_model(auto_class, folder, like):
    """transformers' model, with the adapter, the trained weights and the frozen ones of `like`."""
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if like.wrapper is not like.model:
        import peft

        model = peft.get_peft_model(model, like.wrapper.peft_config["default"]).get_base_model()
    theirs = dict(like.model.named_parameters())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(theirs[name].requires_grad)
        if parameter.requires_grad:
            parameter.data.copy_(theirs[name])
    return model.eval()


def assert_learns_as(network, model, batch, logprobs_of, budget=4096):
    """The log-probabilities and GRPO's gradient are those from `logprobs_of(episode)`."""
    episodes = [episode for group in batch.groups for episode in group.episodes]
    learner = LocalLearner(network, builders.settings().optim, budget)
    found = dict(
        zip(episodes, learner.signals(episodes, {"x": SIGNALS["logprob"]})["x"], strict=True)
    )
    loss = 0
    for group in batch.groups:
        rewards = [episode.reward for episode in group.episodes]
        mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-6
        for episode in group.episodes:
            expected = logprobs_of(episode)
            torch.testing.assert_close(found[episode][: len(expected)], expected, atol=1e-4, rtol=0)
            loss -= (episode.reward - mean) / spread * expected.mean() / len(episodes)
    (gradient,), _ = builders.learn(network, batch, budget=budget)
    plain.assert_same_gradient(gradient, plain.gradient(model, loss))


def sample(network, prompts, cache_tokens=4096, lengths=(6, 2, 4, 1)):
    """A reply to each prompt. Their lengths differ, so rows leave the batch at different times."""
    sampler = LocalSampler(network, str, cache_tokens)
    requests = [
        Request(tuple(ids), Sampling(lengths[seed % len(lengths)]), seed)
        for seed, ids in enumerate(prompts)
    ]

    async def all_of_them():
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(all_of_them())


def rows_seen(module):
    """Fills with the batch size of each call."""
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(len(output[0])))
    return seen
