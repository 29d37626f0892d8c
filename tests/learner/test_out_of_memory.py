import weakref

import pytest
import torch
from support import builders, plain, tiny

from reinforge.learner.learner import LocalLearner
from reinforge.models.devices import Hardware
from reinforge.models.layers.checkpointing import is_checkpointed
from reinforge.objectives.parts.signals.per_token import SIGNALS


def fail_when(network, is_too_much):
    """In the backward pass, when the later layers' gradients have been added already."""

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(_module, _inputs, output):
        if is_too_much(output.shape[-2]):
            output.register_hook(fail) if output.requires_grad else fail(None)

    network.model.model.embed_tokens.register_forward_hook(watch)


@pytest.fixture
def expected(tiny_model):
    (gradient,), _ = builders.learn(tiny.network(tiny_model()), builders.random_batch())
    return gradient


def test_the_micro_batch_shrinks_and_stays_so_after_a_resume(
    tiny_model, expected, caplog, tmp_path
):
    network = tiny.network(tiny_model())
    fail_when(network, lambda tokens: tokens > 32)
    learner = LocalLearner(network, builders.settings().optim, 128)
    (found,), _ = builders.learn(network, builders.random_batch(), learner=learner)
    plain.assert_same_gradient(found, expected)
    assert "learner.micro_batch_tokens=32" in caplog.text
    assert not is_checkpointed(network.model)

    learner.save(tmp_path)
    for planned, fails in ((128, False), (256, True)):
        caplog.clear()
        resumed = LocalLearner(network, builders.settings().optim, planned)
        resumed.load(tmp_path)
        builders.learn(network, builders.random_batch(), learner=resumed)
        assert ("Out of memory" in caplog.text) == fails


@pytest.mark.parametrize("offloaded", [False, True])
def test_then_layers_are_recomputed_and_offloaded(tiny_model, expected, monkeypatch, offloaded):
    monkeypatch.setattr(Hardware, "can_offload", True)
    network = tiny.network(tiny_model())
    fail_when(network, lambda _: not is_checkpointed(network.model, offloaded=offloaded))
    (found,), _ = builders.learn(network, builders.random_batch(), budget=16)
    plain.assert_same_gradient(found, expected)
    assert is_checkpointed(network.model, offloaded=True) == offloaded


def test_with_nothing_left_to_give_up_the_error_is_raised(tiny_model):
    network = tiny.network(tiny_model())
    fail_when(network, lambda _: True)
    with pytest.raises(torch.OutOfMemoryError):
        builders.learn(network, builders.random_batch(), budget=16)


def test_a_pass_without_gradients_shrinks_too(tiny_model):
    network, episode_list = tiny.network(tiny_model()), builders.random_batch().groups[0].episodes
    fail_when(network, lambda tokens: tokens > 21)
    learner = LocalLearner(network, builders.settings().optim, 128)
    found = learner.signals(episode_list, {"logprob": SIGNALS["logprob"]})["logprob"]
    for row, episode in zip(found, episode_list, strict=True):
        expected = plain.turn_logprobs(plain.load(tiny_model()), episode.turns[0]).detach()
        torch.testing.assert_close(row[: len(expected)].float(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offload", [False, True])
def test_an_offloaded_input_is_freed_until_the_backward_pass(tiny_model, expected, offload, device):
    network = tiny.network(tiny_model(), device=device, precision="float32")
    network.checkpoint_activations(offload)
    inputs, alive, model = [], [], network.model.model
    model.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    model.norm.register_forward_hook(lambda *_: alive.append(inputs[0]() is not None))
    (found,), _ = builders.learn(network, builders.random_batch())
    plain.assert_same_gradient(found, expected, tolerance=1e-3)
    assert alive == [not offload]
