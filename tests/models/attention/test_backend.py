import sys

import pytest
import torch
from support import plain_attention
from support.triton_on_cpu import interpreted, triton_backend

from reinforge.models.attention.backend import (
    AttentionBackend,
    choose_backend,
    tried_backend,
)
from reinforge.models.attention.interface import LayerShape
from reinforge.models.devices import Hardware

CPU = Hardware(torch.device("cpu"), torch.bfloat16)
PLAIN, TRITON = AttentionBackend(), triton_backend()


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    monkeypatch.setattr("reinforge.kernels.trial.outcomes", found := {})
    return found


def layer(rule):
    return LayerShape(2, 1, 16, 16, plain_attention.make_rule(rule, 2))


def test_right_kernels_serve_and_their_trial_leaves_no_trace(caplog):
    shape, state = layer("all"), torch.get_rng_state()
    with interpreted(), torch.inference_mode():
        assert tried_backend(CPU, [shape]) == TRITON
    assert not caplog.text
    assert shape.rule.sinks.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_kernel_that_is_wrong_on_one_kind_of_layer_does_not_serve(monkeypatch, caplog):
    from reinforge.models.attention import fused

    right = fused.decode_attention
    monkeypatch.setattr(
        fused, "decode_attention", lambda *a, **k: right(*a, **k | {"window": None})
    )
    with interpreted():
        assert tried_backend(CPU, [layer("plain"), layer("window")], tries_tree=False) == PLAIN
    assert "decoding attention is not used, because its results differ" in caplog.text


def test_a_kernel_with_a_wrong_gradient_does_not_serve(monkeypatch, caplog):
    from reinforge.models.attention import fused

    right = fused.tree_attention
    monkeypatch.setattr(
        fused, "tree_attention", lambda q, k, *a, **o: right(q, 2 * k - k.detach(), *a, **o)
    )
    with interpreted(), torch.no_grad():
        backend = tried_backend(CPU, [layer("plain")])
    assert backend == AttentionBackend(PLAIN.tree, TRITON.decode, capturable=True)
    assert "tree attention is not used, because its results differ" in caplog.text


def test_kernels_that_cannot_be_imported_do_not_serve(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "reinforge.models.attention.fused", None)
    assert tried_backend(CPU, [layer("plain")]) == PLAIN
    assert caplog.text.count("because it failed (ModuleNotFoundError") == 2


def test_without_triton_the_log_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose_backend(Hardware(torch.device("cuda"), torch.bfloat16), [layer("plain")]) == PLAIN
    assert "Triton is not installed" in caplog.text


def test_nothing_is_tried_in_16_bits_on_a_cpu_or_where_plain_kernels_are_asked_for(outcomes):
    for hardware in (CPU, Hardware(torch.device("cuda"), torch.bfloat16, tuned=False)):
        assert choose_backend(hardware, [layer("plain")]) == PLAIN
    assert not outcomes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "rule"),
    [
        pytest.param((32, 8, 128, 128), "plain", id="qwen3"),
        pytest.param((16, 4, 256, 256), "plain", id="qwen3.5"),
        pytest.param((64, 8, 64, 64), "all", id="gpt-oss"),
        pytest.param((8, 2, 512, 512), "ahead", id="gemma4"),
        pytest.param((16, 16, 192, 128), "plain", id="deepseek"),
    ],
)
def test_the_tuned_kernels_serve_on_this_gpu(shape, rule, outcomes):
    is_recent = torch.cuda.get_device_capability() >= (8, 0)
    hardware = Hardware(torch.device("cuda"), torch.bfloat16 if is_recent else torch.float16)
    backend = choose_backend(
        hardware, [LayerShape(*shape, plain_attention.make_rule(rule, shape[0], "cuda"))]
    )
    assert not any(outcomes.values()), outcomes
    assert backend == AttentionBackend((TRITON if is_recent else PLAIN).tree, TRITON.decode, True)
