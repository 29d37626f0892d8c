import math

import pytest
import torch
from support import builders, plain, tiny

from reinforge.core.errors import UserError
from reinforge.learner.learner import LocalLearner
from reinforge.models.networks.network import trainable


def weights(network):
    return {name: p.detach().clone() for name, p in trainable(network.model).items()}


def test_the_second_update_has_the_clipped_gradient_of_a_plain_loop(tiny_model):
    network, batch = tiny.network(tiny_model()), builders.random_batch((4, 4))
    method = builders.objective("dr_grpo", optim__updates_per_batch=2, rollout__max_tokens=10)
    learner = LocalLearner(network, builders.settings().optim, 30)
    updates = method.updates(batch, 1, learner.signals)
    learner.update(next(updates), lr=0.01)
    old, new = plain.load(tiny_model()), plain.load(tiny_model(), like=network)
    with builders.gradients_applied(network.model) as gradients:
        report = learner.update(next(updates), lr=0.01)

    episodes, loss = batch.groups[1].episodes, 0
    for episode in episodes:
        advantage = episode.reward - sum(e.reward for e in episodes) / 4
        turn = episode.turns[0]
        ratio = (plain.turn_logprobs(new, turn) - plain.turn_logprobs(old, turn).detach()).exp()
        loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum() / 40
    assert 0 < report["clipped"] < 1
    plain.assert_same_gradient(gradients[0], plain.gradient(new, loss))


def test_kl_to_the_reference_has_the_gradient_of_a_plain_loop(tiny_model):
    network, batch = tiny.network(tiny_model()), builders.random_batch()
    method = builders.objective(objective__surrogate="none", objective__terms__kl__weight=0.5)
    learner = LocalLearner(network, builders.settings().optim, 30, method.aux_spec)
    builders.learn(network, batch, lr=0.01, learner=learner)
    (gradient,), _ = builders.learn(network, batch, method, learner=learner)

    reference, model, loss = plain.load(tiny_model()), plain.load(tiny_model(), network), 0
    for turn in (e.turns[0] for group in batch.groups for e in group.episodes):
        log_u = plain.turn_logprobs(reference, turn).detach() - plain.turn_logprobs(model, turn)
        loss += 0.5 * (log_u.exp() - 1 - log_u).mean() / 9
    plain.assert_same_gradient(gradient, plain.gradient(model, loss))


def test_one_update_makes_one_pass_and_skips_groups_without_spread(tiny_model):
    network, seen = tiny.network(tiny_model()), []
    network.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].numel())
    )
    flat, spread = builders.prompt([5] * 20), builders.prompt([6, 7])
    batch = builders.batch(
        [builders.episode(flat, [8, 9], 0.1) for _ in range(3)],
        [builders.episode(spread, [8, 9], 0), builders.episode(spread, [10, 11], 1)],
    )
    builders.learn(network, batch)
    assert seen == [4]


def test_a_batch_with_nothing_to_learn_takes_a_zero_gradient(tiny_model):
    network, context = tiny.network(tiny_model()), builders.prompt([5])
    before = weights(network)
    _, (report,) = builders.learn(
        network, builders.batch([builders.episode(context, [6], 1)] * 2), lr=0.1
    )
    assert (report["loss"], report["grad_norm"], report["episodes_trained"]) == (0, 0, 0)
    torch.testing.assert_close(weights(network), before, atol=0, rtol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_is_never_applied(tiny_model, poison):
    network = tiny.network(tiny_model())
    before, learner = weights(network), LocalLearner(network, builders.settings().optim, 4096)
    method = builders.objective(
        objective__surrogate=lambda ratio, advantage: ratio * advantage * poison
    )
    gradients, (report,) = builders.learn(
        network, builders.random_batch(), method, lr=0.1, learner=learner
    )
    assert (gradients, report["grad_norm"]) == ([], None)
    torch.testing.assert_close(weights(network), before, atol=0, rtol=0)
    _, (report,) = builders.learn(network, builders.random_batch(), learner=learner)
    assert math.isfinite(report["grad_norm"])


def test_the_norm_is_reported_before_clipping(tiny_model):
    network = tiny.network(tiny_model())
    (whole,), _ = builders.learn(network, builders.random_batch())
    learner = LocalLearner(network, builders.settings(optim__max_grad_norm=0.01).optim, 4096)
    (clipped,), (report,) = builders.learn(network, builders.random_batch(), learner=learner)
    norms = [torch.cat([g.flatten() for g in d.values()]).norm().item() for d in (whole, clipped)]
    assert norms == pytest.approx([report["grad_norm"], 0.01], rel=1e-4)


def test_small_updates_survive_a_bfloat16_model(tiny_model, tmp_path):
    plain.load(tiny_model()).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    network = tiny.network(str(tmp_path), precision="bfloat16")
    builders.learn(network, builders.random_batch(), lr=1e-6)
    moved = (network.model.model.norm.weight - 1).abs()  # Adam's first step is lr in size
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-6), atol=1.2e-7, rtol=0)


def test_a_model_with_nothing_to_train_is_refused(tiny_model):
    network = tiny.network(tiny_model())
    network.model.requires_grad_(False)
    with pytest.raises(UserError, match="no trainable parameter"):
        LocalLearner(network, builders.settings().optim, 100)


def test_a_checkpoint_without_optimiser_moments_is_an_error_k2(tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    network = tiny.network(tiny_model())
    learner = LocalLearner(network, builders.settings().optim, 4096)
    builders.learn(network, builders.random_batch(), learner=learner)
    learner.save(tmp_path)
    state = {k: v.clone() for k, v in load_file(tmp_path / "optimizer.safetensors").items()}
    del state["model.norm.weight.exp_avg"]
    save_file(state, tmp_path / "optimizer.safetensors")
    with pytest.raises(UserError, match=r"model\.norm\.weight\.exp_avg"):
        learner.load(tmp_path)
