"""Groups, forks and turns of each architecture, against transformers' own forward."""

import functools

import pytest
import torch
from sampling.test_sampler import PROMPTS, assert_drawn_from, sample, sampler_of
from support import builders, model_checks, plain, tiny
from support.ci_cases import in_ci

from reinforge.core.records import Author, Episode, Segment
from reinforge.learner.learner import LocalLearner
from reinforge.objectives.parts.signals.per_token import SIGNALS
from reinforge.sampling.sampler import LocalSampler

CURRENT = [*tiny.RECURRENT, "gpt_oss", "gemma3n_text", "gemma4_text", "qwen3_moe"]
STOPS = frozenset(range(5))
OBSERVATION = (40, 41, 42)


def episodes_of(sampler):
    """Groups of replies. Each gets a second turn, and a fork in the middle of its first."""
    firsts = sample(sampler, PROMPTS, 2, max_tokens=7, stop_ids=STOPS)
    later = [p + reply.ids + OBSERVATION for p, reply in firsts]
    forks = [p + reply.ids[: len(reply.ids) // 2] for p, reply in firsts]
    others = sample(sampler, later + forks, max_tokens=4)
    prompts, groups = {ids: builders.prompt(ids) for ids in PROMPTS}, {ids: [] for ids in PROMPTS}
    for n, (ids, reply) in enumerate(firsts):
        first = Segment(reply.ids, Author.POLICY, prompts[ids])
        answer = Segment(OBSERVATION, Author.ENVIRONMENT, first)
        second = Segment(others[n][1].ids, Author.POLICY, answer)
        fork = forks[n][len(ids) :] + others[len(firsts) + n][1].ids
        groups[ids] += [
            Episode(builders.TASK, (second,), reward=n),
            builders.episode(prompts[ids], fork, 0.5),
        ]
    return firsts + others, builders.batch(*groups.values())


@pytest.mark.parametrize(
    "kind", in_ci(CURRENT, ["qwen3_5_text", "lfm2", "nemotron_h", "gpt_oss", "gemma4_text"])
)
def test_groups_forks_and_turns_equal_the_models_own(tiny_model, kind):
    network, model = tiny.network(tiny_model(kind)), plain.load(tiny_model(kind))
    network.keep_outputs(1000, 10**8)
    samples, batch = episodes_of(sampler_of(network))
    assert network.fast
    assert_drawn_from(model, samples)

    @functools.cache
    def logprobs_of(episode):
        return torch.cat([plain.turn_logprobs(model, turn) for turn in episode.turns])

    model_checks.assert_learns_as(network, model, batch, logprobs_of)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text"])
def test_recomputed_layers_give_the_same_gradient(tiny_model, kind):
    network, batch = tiny.network(tiny_model(kind)), builders.random_batch()
    (expected,), _ = builders.learn(network, batch)
    network.checkpoint_activations()
    (found,), _ = builders.learn(network, batch)
    plain.assert_same_gradient(found, expected, 1e-6)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_a_hybrid_computes_prompts_and_history_once(tiny_model, kind):
    sampler = sampler_of(tiny.network(tiny_model(kind)))
    samples = sample(sampler, PROMPTS, 4, max_tokens=3)
    assert sampler.tokens_computed == len([5, 6, 7, 8, 9, 10, 11, 20, 30]) + 12 * 2
    computed, (prompt, reply) = sampler.tokens_computed, samples[0]
    sample(sampler, [prompt + reply.ids + OBSERVATION], max_tokens=1)
    assert sampler.tokens_computed == computed + 1 + len(OBSERVATION)


@pytest.mark.parametrize(("tokens", "states"), [(4096, 4), (30, 7), (60, 512)])
def test_few_states_and_short_prefills_change_no_reply(tiny_model, monkeypatch, tokens, states):
    network = tiny.network(tiny_model("qwen3_5_text"))
    expected, _ = episodes_of(sampler_of(network))
    monkeypatch.setattr("reinforge.sampling.decoders.prefix.PREFILL_TOKENS", 3)
    found, _ = episodes_of(LocalSampler(network, str, tokens, states=states))
    for (_, reply), (_, roomy) in zip(found, expected, strict=True):
        assert reply.ids == roomy.ids
        assert reply.draw.logprobs == pytest.approx(roomy.draw.logprobs, abs=1e-4)


def test_rounding_that_tips_a_router_does_not_close_the_fast_path(tiny_model):
    sizes = {"num_hidden_layers": 12, "num_local_experts": 32, "num_experts_per_tok": 4}
    folder = tiny_model("gpt_oss", layer_types=None, initializer_range=0.06, **sizes)
    assert tiny.network(folder, precision="bfloat16", adapter={"name": "lora"}).fast


def test_layers_that_share_keys_hold_them_once(tiny_model):
    network = tiny.network(tiny_model("gemma4_text"))
    first, second, third, fourth = (layer.self_attn for layer in network.body.layers)
    assert network.key_sources == {third: first, fourth: second}


@pytest.mark.parametrize("kind", tiny.PLAIN)
def test_the_plain_path_runs_in_batches_with_few_logits(tiny_model, kind, monkeypatch):
    network = tiny.network(tiny_model(kind))
    sampler, passes, logits = sampler_of(network), [], []
    sample(sampler, PROMPTS[:1], max_tokens=1)  # its trial of batches
    embedding, head = network.model.get_input_embeddings(), network.model.get_output_embeddings()
    embedding.register_forward_hook(lambda _, x, __: passes.append(tuple(x[0].shape)))
    head.register_forward_hook(lambda _, __, y: logits.append(y[..., 0].numel()))
    samples = sample(sampler, PROMPTS, 4, max_tokens=3)
    assert passes == [(3, 7), (12, 1), (12, 1)]
    assert_drawn_from(plain.load(tiny_model(kind)), samples)

    monkeypatch.setattr("reinforge.models.memory.plan.LOGIT_CHUNK_BYTES", 4 * tiny.VOCABULARY * 6)
    episodes = [builders.episode(builders.prompt(ids), reply.ids) for ids, reply in samples]
    del passes[:], logits[:]
    LocalLearner(network, builders.settings().optim, 54).signals(
        episodes, {"x": SIGNALS["logprob"]}
    )
    assert len(passes) <= 3 and all(rows * width <= 54 for rows, width in passes)
    assert max(logits) <= 8


def test_logits_that_the_config_does_not_explain_come_from_the_models_own_forward(
    tiny_model, monkeypatch
):
    monkeypatch.setattr("reinforge.models.networks.network.Network._setting", lambda *_: None)
    network, model = tiny.network(tiny_model("granite")), plain.load(tiny_model("granite"))
    assert not network.head_is_known
    assert_drawn_from(model, sample(sampler_of(network), PROMPTS, 2))
    batch = builders.random_batch()
    model_checks.assert_learns_as(
        network, model, batch, lambda e: plain.turn_logprobs(model, e.turns[0])
    )
