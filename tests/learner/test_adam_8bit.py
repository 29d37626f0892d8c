import pytest
import torch
from safetensors.torch import load_file

from reinforge.config.settings import OptimSettings
from reinforge.learner.optimizer import Optimizer
from reinforge.learner.ranks import SingleRank

SHAPES = {"matrix": (8, 256), "experts": (2, 3, 64), "vector": (16,)}
OPTIONS = {"betas": (0.9, 0.999), "eps": 1e-12, "weight_decay": 0.1}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fresh(bits, device="cpu"):
    weights = {
        k: torch.zeros(shape, device=device, requires_grad=True) for k, shape in SHAPES.items()
    }
    settings = OptimSettings(state_bits=bits, max_grad_norm=0, **OPTIONS)
    return weights, Optimizer(weights, settings, SingleRank())


def set_gradients(weights, step):
    """Noisy and shrinking, over four orders of magnitude in a row; one column is always 0."""
    generator = torch.Generator().manual_seed(step)
    for weight in weights.values():
        sizes = torch.logspace(-4, 0, weight.shape[-1]) * 0.99**step
        sizes[1] = 0
        gradient = sizes * (0.3 + torch.randn(weight.shape, generator=generator))
        weight.grad = gradient.to(weight.device)


def train(weights, optimizer, steps):
    for step in steps:
        set_gradients(weights, step)
        optimizer.step(1e-3, optimizer.gradient_norm())


def assert_follows_adamw(weights, steps):
    expected, _ = fresh(32)
    adam = torch.optim.AdamW(expected.values(), lr=1e-3, **OPTIONS)
    for step in range(steps):
        set_gradients(expected, step)
        adam.step()
    for name, weight in expected.items():
        assert (weights[name].cpu() - weight).norm() < 0.05 * weight.norm()
        assert not weights[name][..., 1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_it_follows_adamw_in_about_a_quarter_of_the_bytes(tmp_path, device, monkeypatch):
    monkeypatch.setattr("reinforge.learner.adam_8bit._BLOCK", 1000)
    weights, optimizer = fresh(8, device)
    train(weights, optimizer, range(200))
    assert_follows_adamw(weights, 200)
    optimizer.save(tmp_path / "state")
    held = sum(x.nbytes for x in load_file(tmp_path / "state").values())
    assert held < 0.28 * 8 * sum(weight.numel() for weight in weights.values())


@pytest.mark.parametrize(("before", "after"), [(8, 8), (8, 32), (32, 8)])
def test_it_resumes_bit_for_bit_and_from_the_other_size(tmp_path, before, after):
    weights, optimizer = fresh(before)
    train(weights, optimizer, range(10))
    optimizer.save(tmp_path / "state")
    copies, resumed = fresh(after)
    for name, weight in weights.items():
        copies[name].data.copy_(weight)
    resumed.load(tmp_path / "state")
    train(copies, resumed, range(10, 20))
    assert_follows_adamw(copies, 20)
    train(weights, optimizer, range(10, 20))
    assert torch.equal(copies["matrix"], weights["matrix"]) == (before == after)
