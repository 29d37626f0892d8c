import pytest
import torch
from support import plain_attention, tiny

from reinforge.kernels import decoding_cpu
from reinforge.models.attention.backend import AttentionBackend, choose_backend, decode_in_c
from reinforge.models.attention.interface import LayerShape
from reinforge.models.devices import Hardware

pytestmark = pytest.mark.skipif(not decoding_cpu.has_compiler(), reason="needs GCC on Linux")
GROUPS = [(130, [1, 9, 62, 63]), (0, [1]), (24, [3, 40]), (0, [12, 2])]
CPU = Hardware(torch.device("cpu"), torch.float32)
LAYERS = [LayerShape(2, 1, 16, 16, plain_attention.make_rule("all", 2))]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize("widths", [(64, 64), (192, 128), (6, 6), (27, 77)])
@pytest.mark.parametrize("heads", [(6, 2), (3, 3)])
@torch.no_grad()
def test_attention_equals_a_loop(heads, widths):
    batch, branches, slots = plain_attention.decode_batch(GROUPS)
    tensors = plain_attention.tensors(branches, slots, heads, widths)
    for name in plain_attention.RULES:
        rule = plain_attention.make_rule(name, heads[0])
        found = decode_in_c(batch)(None, *tensors, rule)
        plain_attention.assert_near(found, plain_attention.loop(branches, *tensors, rule))


def test_attention_takes_scores_that_are_far_apart_and_hands_on_nan():
    batch, branches, slots = plain_attention.decode_batch(GROUPS)
    (q, k, v), rule = (
        plain_attention.tensors(branches, slots),
        plain_attention.make_rule("plain", 4),
    )
    q[1], q[2] = 500 * q[1], torch.nan
    found, expected = (
        decode_in_c(batch)(None, q, k, v, rule),
        plain_attention.loop(branches, q, k, v, rule),
    )
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(1, 6), (5, 70), (300, 64)])
def test_the_operators_between_products_equal_their_formulas(rows, width):
    x = (30 * noise(rows, 5, width))[:, :3]  # with gaps, as queries and keys are beside values
    exact, weight, (cos, sin) = x.double(), noise(3, width), noise(2, rows, 1, width)
    normed = exact / (exact.square().mean(-1, keepdim=True) + 9).sqrt() * weight
    plain_attention.assert_near(decoding_cpu.rms_norm(x, weight, 9), normed)
    plain_attention.assert_near(decoding_cpu.rms_norm(x[:, 1], weight[1], 9), normed[:, 1])
    plain_attention.assert_near(
        decoding_cpu.rotate(x, cos, sin), exact * cos + exact.roll(width // 2, 2) * sin
    )
    gated = exact[:, 0] * exact[:, 0].sigmoid() * exact[:, 1]
    found = decoding_cpu.gate(x[:, :2].flatten(1))
    torch.testing.assert_close(found.double(), gated, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 33, 49, 96, 97])
@pytest.mark.parametrize(("outputs", "width"), [(5, 3), (24, 16), (301, 130)])
def test_the_product_equals_that_in_float64(rows, outputs, width):
    x, weight, bias = noise(1, rows, 2 * width)[..., ::2], noise(outputs, width), noise(outputs)
    expected = x.double() @ weight.double().t() + bias
    plain_attention.assert_near(decoding_cpu.product(x, weight, bias), expected)


def test_they_serve_a_model_on_a_cpu(tiny_model):
    assert tiny.network(tiny_model()).attention.decode is decode_in_c


def test_without_a_working_compiler_the_plain_kernel_serves(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("reinforge.kernels.trial.outcomes", {})
    monkeypatch.setattr(decoding_cpu, "_library", decoding_cpu._library.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose_backend(CPU, LAYERS) == AttentionBackend()
    (tmp_path / "gcc").write_text("#!/bin/sh\necho cannot find libgomp >&2; exit 1")
    (tmp_path / "gcc").chmod(0o755)
    assert choose_backend(CPU, LAYERS) == AttentionBackend()
    assert "cannot find libgomp" in caplog.text
