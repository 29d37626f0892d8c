"""The fast path against transformers' own forward, one sequence at a time."""

import statistics

import pytest
import torch
from support import builders, plain, tiny
from support.ci_cases import in_ci

from reinforge.learner.learner import LocalLearner
from reinforge.models.memory import plan
from reinforge.objectives.parts.signals.per_token import SIGNALS

LORA = {"adapter": {"name": "lora", "rank": 4}}


def grpo_gradient(model, batch):
    episodes, loss = sum(len(group.episodes) for group in batch.groups), 0
    for group in batch.groups:
        rewards = [episode.reward for episode in group.episodes]
        for episode in group.episodes:
            advantage = (episode.reward - statistics.mean(rewards)) / (
                statistics.stdev(rewards) + 1e-6
            )
            loss -= advantage * plain.turn_logprobs(model, episode.turns[0]).mean() / episodes
    return plain.gradient(model, loss)


def measure(network, episodes, name="logprob"):
    learner = LocalLearner(network, builders.settings().optim, 4096)
    return learner.signals(episodes, {name: SIGNALS[name]})[name]


@pytest.mark.parametrize(
    ("kind", "lora"),
    [(kind, False) for kind in tiny.ARCHITECTURES]
    + in_ci(
        [(kind, True) for kind in tiny.ARCHITECTURES],
        [(kind, True) for kind in ("llama", "gpt2", "qwen3_moe", "qwen3_5_text", "mamba")],
    ),
)
def test_log_probabilities_and_gradients_equal_the_plain_path(tiny_model, kind, lora):
    options = LORA if lora else {}
    if lora and kind == "mamba":
        options = {"adapter": LORA["adapter"] | {"targets": ["in_proj"]}}
    network = tiny.network(tiny_model(kind), **options)
    model, batch = plain.load(tiny_model(kind), like=network), builders.random_batch()
    assert network.fast == (kind not in tiny.PLAIN)

    episodes = [episode for group in batch.groups for episode in group.episodes]
    for found, episode in zip(measure(network, episodes), episodes, strict=True):
        expected = plain.turn_logprobs(model, episode.turns[0])
        torch.testing.assert_close(found[: len(expected)], expected, atol=1e-4, rtol=0)
    (gradient,), _ = builders.learn(network, batch)
    plain.assert_same_gradient(gradient, grpo_gradient(model, batch))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3_text"])
def test_sequences_longer_than_an_attention_tile_equal_the_plain_path(tiny_model, kind):
    batch = builders.random_batch((3, 2), prompt_length=300, reply_length=150)
    (gradient,), _ = builders.learn(tiny.network(tiny_model(kind)), batch)
    plain.assert_same_gradient(gradient, grpo_gradient(plain.load(tiny_model(kind)), batch))


@pytest.mark.parametrize("budget", [1, 20, 35, 60, 4096])
def test_the_gradient_is_the_same_for_every_micro_batch_budget(tiny_model, budget):
    batch = builders.random_batch()
    (gradient,), _ = builders.learn(tiny.network(tiny_model()), batch, budget=budget)
    plain.assert_same_gradient(gradient, grpo_gradient(plain.load(tiny_model()), batch), 1e-5)


@pytest.mark.parametrize("options", [{}, LORA], ids=["full", "lora"])
def test_recomputing_layers_and_logits_changes_no_gradient(tiny_model, monkeypatch, options):
    monkeypatch.setattr(plan, "LOGIT_CHUNK_BYTES", 4 * tiny.VOCABULARY * 5)
    monkeypatch.setattr(
        "reinforge.learner.signals.logit_chunks._BLOCK_BYTES", {"cpu": 4 * tiny.VOCABULARY}
    )
    network, batch, calls = tiny.network(tiny_model(), **options), builders.random_batch(), []
    network.checkpoint_activations()
    network.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    (gradient,), _ = builders.learn(network, batch)
    assert len(calls) == 2
    plain.assert_same_gradient(gradient, grpo_gradient(plain.load(tiny_model(), network), batch))


def test_the_kernels_of_other_devices_give_the_same_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr("reinforge.models.attention.interface.is_fused", lambda *_: False)
    monkeypatch.setattr("reinforge.kernels.products.onednn_instructions", lambda: None)
    batch = builders.random_batch()
    (gradient,), _ = builders.learn(tiny.network(tiny_model("gemma3_text")), batch)
    plain.assert_same_gradient(
        gradient, grpo_gradient(plain.load(tiny_model("gemma3_text")), batch)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_each_device_and_precision_is_near_the_plain_path(tiny_model, device, precision, tolerance):
    network = tiny.network(tiny_model(), device=device, precision=precision)
    (gradient,), _ = builders.learn(network, builders.random_batch())
    assert network.fast
    expected = grpo_gradient(plain.load(tiny_model()), builders.random_batch())
    plain.assert_same_gradient(gradient, expected, tolerance)


def test_an_adapter_over_4_bits_has_the_gradient_of_the_rounded_model(tiny_model):
    folder, batch = tiny_model(hidden_size=64, intermediate_size=64), builders.random_batch()
    network = tiny.network(folder, bits=4, **LORA)
    (gradient,), _ = builders.learn(network, batch)
    expected = grpo_gradient(plain.load(folder, network, four_bits=True), batch)
    plain.assert_same_gradient(gradient, expected)


def test_entropy_equals_the_plain_path(tiny_model):
    episode = builders.episode(builders.prompt([5, 6, 7]), [8, 9, 10])
    logprobs = plain.distributions(plain.load(tiny_model()), [5, 6, 7], [8, 9, 10])
    found = measure(tiny.network(tiny_model()), [episode], "entropy")[0]
    torch.testing.assert_close(found, torch.distributions.Categorical(logits=logprobs).entropy())


def test_a_shared_prefix_is_computed_once(tiny_model):
    network, seen = tiny.network(tiny_model()), []
    network.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].numel())
    )
    first, second = builders.prompt([5, 6, 7, 8]), builders.prompt([5, 6, 9])
    episodes = [builders.episode(first, r) for r in ([10, 11, 12], [10, 13, 14], [10, 11, 12])]
    measure(network, [*episodes, builders.episode(second, [15, 16])])
    assert seen == [len([5, 6, 7, 8, 10, 11, 13, 9, 15])]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_scores_do_not_depend_on_neighbours(tiny_model, kind):
    network, own = tiny.network(tiny_model(kind)), builders.episode(builders.prompt([15]), [6, 7])
    alone = plain.turn_logprobs(plain.load(tiny_model(kind)), own.turns[0])
    for ids in ([5, 9, 9, 9], [7, 8], [30] * 40):
        neighbour = builders.episode(builders.prompt(ids), ids)
        torch.testing.assert_close(measure(network, [neighbour, own])[1, :2], alone)


def test_an_end_token_that_is_also_the_padding_is_trained(tiny_model):
    folder, context = tiny_model(pad_token_id=tiny.END), builders.prompt([5])
    batch = builders.batch(
        [builders.episode(context, [7, 8, tiny.END], 1), builders.episode(context, [9] * 5, 0)]
    )
    (gradient,), _ = builders.learn(tiny.network(folder), batch)
    plain.assert_same_gradient(gradient, grpo_gradient(plain.load(folder), batch))


def test_a_model_without_tree_attention_says_so(tiny_model, caplog):
    tiny.network(tiny_model("mamba"))
    assert "plain path" in caplog.text
