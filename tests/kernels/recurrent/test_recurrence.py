import pytest
import torch
from support.plain_recurrence import (
    DELTA,
    MAMBA,
    assert_near,
    check_step,
    inputs,
    loop,
    with_gradients,
)
from torch._subclasses import FakeTensorMode

from reinforge.kernels.recurrent import cpu_step, recurrence
from reinforge.kernels.recurrent.recurrence import RecurrenceShape, scan, step

both_rules = pytest.mark.parametrize("shape", [DELTA, MAMBA], ids=["delta", "mamba"])


@both_rules
@pytest.mark.parametrize("lengths", [[1], [64, 65], [3, 200, 1, 70, 20, 129, 1, 16, 64]], ids=str)
@pytest.mark.parametrize("from_zeros", [False, True])
def test_scan_and_its_gradients_equal_a_loop(shape, lengths, from_zeros, monkeypatch):
    monkeypatch.setattr(recurrence, "_ROUND_TOKENS", 200)
    monkeypatch.setattr(recurrence, "_SPAN_TOKENS", 350)
    tensors = inputs(shape, sum(lengths), len(lengths))
    if from_zeros:
        tensors[5] = None
    assert_near(with_gradients(scan, tensors, lengths), with_gradients(loop, tensors, lengths))


@both_rules
def test_weak_decay_after_strong_decay_is_not_rounded_away(shape):
    tensors = inputs(shape, 100, 1)
    tensors[3][[2, 30, 70]] = torch.tensor([-1e6, -torch.inf, -200])[:, None]
    assert_near(with_gradients(scan, tensors, [100]), with_gradients(loop, tensors, [100]))


@both_rules
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_state_stays_in_float32_under_autocast(shape, dtype):
    tensors = inputs(shape, 90, 2, dtype)
    with torch.autocast("cpu", dtype):
        found = with_gradients(scan, tensors, [70, 20])
    expected = with_gradients(loop, tensors, [70, 20])
    assert (found[0].dtype, found[1].dtype) == (dtype, torch.float32)
    assert_near(found[1:2], expected[1:2])
    assert_near(found, expected, 1e-2)


@both_rules
@pytest.mark.parametrize("step", [step, cpu_step.step], ids=["plain", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_step_advances_the_named_slots_whatever_padding_holds(shape, step, dtype):
    with torch.autocast("cpu", torch.bfloat16):
        check_step(step, shape, dtype)


def test_scan_equals_transformers_gated_delta_rule():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    def theirs(q, k, v, log_decay, beta, initial, lengths):
        batch = (x.unflatten(0, (2, -1)) for x in (q * q.shape[2] ** 0.5, k, v, log_decay, beta))
        out, final = torch_chunk_gated_delta_rule(
            *batch, initial_state=initial, output_final_state=True
        )
        return out.flatten(0, 1), final

    tensors = inputs(DELTA, 200, 2)
    assert_near(*(with_gradients(f, tensors, [100, 100]) for f in (scan, theirs)))


def test_scan_equals_transformers_mamba2():
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import mamba2_chunk_scan

    def theirs(q, k, v, log_decay, beta, initial, lengths):
        # With A = -1, the time step is the negated log decay, and it also multiplies the input.
        x, dt, b, c = (
            x.unflatten(0, (2, -1)) for x in (v / -log_decay[..., None], -log_decay, k, q)
        )
        out, final = mamba2_chunk_scan(
            x, dt, -torch.ones(4), b, c, 32, initial_states=initial.mT, return_final_states=True
        )
        return out.flatten(0, 1), final.mT

    tensors = inputs(DELTA._replace(delta=False), 200, 2)
    tensors[3] -= 0.02
    assert_near(*(with_gradients(f, tensors, [100, 100]) for f in (scan, theirs)))


@both_rules
def test_neither_kernel_reads_a_tensor_on_the_host(shape):
    with FakeTensorMode():
        *tensors, states = inputs(shape, 100, 3)
        found = with_gradients(scan, [*tensors, states], [1, 90, 9])
        out = step(*tensors, states, torch.zeros(100, dtype=torch.int64))
    assert found[0].shape == out.shape == tensors[2].shape
    assert found[1].shape == states.shape


def test_the_backward_pass_keeps_little_more_than_the_inputs():
    lengths = [1500, 1, 1, 300, 700, 2]
    tensors = [x.requires_grad_() for x in inputs(RecurrenceShape(1, 2, 32, 32, True), 2504, 6)]
    kept = {}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        scan(*tensors, lengths)
    assert 1 < sum(kept.values()) / sum(x.nbytes for x in tensors) < 1.2
