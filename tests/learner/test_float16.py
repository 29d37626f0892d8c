import math

import pytest
import torch
from support import builders, plain, tiny

from reinforge.config.settings import ModelSettings
from reinforge.learner.learner import LocalLearner
from reinforge.learner.loss_scale import LossScale
from reinforge.models.devices import choose_hardware

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def weighted(factor):
    return builders.objective(
        objective__surrogate=lambda ratio, advantage: factor * ratio * advantage
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", [4096, 8], ids=["whole", "a reply at a time"])
@pytest.mark.parametrize("factor", [1e-6, 1e3], ids=["would underflow", "overflows"])
def test_the_gradient_is_that_of_float32(tiny_model, factor, budget, device):
    batch, method = builders.random_batch(), weighted(factor)
    (expected,), _ = builders.learn(tiny.network(tiny_model()), batch, method)
    network = tiny.network(tiny_model(), precision="float16", device=device)
    (found,), (report,) = builders.learn(network, batch, method, budget)
    plain.assert_same_gradient(found, expected, tolerance=0.02)
    assert (report["loss_scale"] < 2**16) == (factor > 1)


def test_the_scale_is_resumed(tiny_model, tmp_path):
    networks = [tiny.network(tiny_model(), precision="float16") for _ in range(2)]
    first, resumed = (LocalLearner(x, builders.settings().optim, 4096) for x in networks)
    _, (before,) = builders.learn(
        networks[0], builders.random_batch(), weighted(1e3), learner=first
    )
    first.save(tmp_path)
    resumed.load(tmp_path)
    _, (after,) = builders.learn(networks[1], builders.random_batch(), learner=resumed)
    assert after["loss_scale"] == before["loss_scale"] < 2**16


def test_the_scale_doubles_after_a_hundred_clean_updates():
    scales = [LossScale(8.0)]
    for _ in range(200):
        scales.append(scales[-1].after_clean_update())
    assert [scales[index].value for index in (99, 100, 199, 200)] == [8, 16, 16, 32]


def test_a_loss_that_is_not_finite_is_tried_once_and_leaves_the_scale(tiny_model, caplog):
    network, passes = tiny.network(tiny_model(), precision="float16"), []
    network.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    gradients, (report,) = builders.learn(network, builders.random_batch(), weighted(math.inf))
    assert (gradients, report["grad_norm"], report["loss_scale"]) == ([], None, 2**16)
    assert len(passes) == 1
    assert "model.precision=float32" in caplog.text


@pytest.mark.parametrize(
    ("has_bfloat16", "model_type", "expected"),
    [
        (True, "gemma3", torch.bfloat16),
        (False, "qwen3", torch.float16),
        (False, "gemma3_text", torch.float32),
        (False, None, torch.float32),
    ],
)
def test_auto_takes_float16_where_it_is_safe(monkeypatch, has_bfloat16, model_type, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert choose_hardware(ModelSettings(name="any"), model_type).dtype == expected
