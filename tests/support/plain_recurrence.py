"""Inputs for a linear recurrence, and its definition as a loop over tokens in float64."""

import torch

from reinforge.kernels.recurrent.recurrence import RecurrenceShape

DELTA, MAMBA = RecurrenceShape(2, 4, 8, 6, True), RecurrenceShape(1, 3, 8, 6, False)


def inputs(shape, tokens, states, dtype=torch.float32, device="cpu"):
    """q, k, v, log_decay, beta and states. Only the states are contiguous."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(*size, generator=generator).to(device)

    qk = normal(tokens, shape.key_heads, 2, shape.key_width)
    q, k = torch.nn.functional.normalize(qk, dim=-1).to(dtype).unbind(2)
    v = normal(shape.heads, shape.value_width, tokens).to(dtype).permute(2, 0, 1)
    rates = torch.logspace(-3, 0, shape.heads, device=device)  # some heads remember many chunks
    log_decay = -normal(shape.heads, tokens).abs().T * rates
    beta = normal(shape.heads, tokens).sigmoid().to(dtype).T if shape.delta else None
    return [q, k, v, log_decay, beta, normal(states, *shape[1:4])]


def loop(q, k, v, log_decay, beta, initial, lengths):
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    tokens = zip(q, k, v.double(), log_decay.double(), v if beta is None else beta, strict=True)
    outputs, finals = [], []
    for i, length in enumerate(lengths):
        state = q.new_zeros(*q.shape[1:], v.shape[2]) if initial is None else initial[i].double()
        for _ in range(length):
            query, key, u, rate, strength = next(tokens)
            state = state * rate.exp()[:, None, None]
            if beta is not None:
                u = strength[:, None] * (u - (state * key[..., None]).sum(1))
            state = state + key[..., None] * u[:, None]
            outputs.append((state * query[..., None]).sum(1))
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


def with_gradients(scan, tensors, lengths):
    """Outputs, final states, and the gradients of a random function of both."""
    leaves = [x if x is None else x.detach().requires_grad_() for x in tensors]
    results = scan(*leaves, lengths)
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in results)
    return [*results, *torch.autograd.grad(loss, [x for x in leaves if x is not None])]


def assert_near(found, expected, tolerance=1e-5):
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape
        error = (a.double() - b.double()).norm() / (b.double().norm() + 1e-12)
        assert error < tolerance, f"result {i} is off by {error:.2g}"


def check_step(step, shape, dtype, device="cpu"):
    """Two rows are padding, whose slot holds NaN. The states are a view, as of one layer."""
    *tensors, before = inputs(shape, 5, 6, dtype, device)
    before[0] = torch.nan
    states = torch.stack([before, before], 1)[:, 1]
    slots = torch.tensor([4, 0, 1, 0, 3], device=device)
    out = step(*tensors, states, slots)
    expected, final = loop(*tensors, before[slots], [1] * 5)
    real = slots > 0
    assert out.dtype == dtype
    assert_near([out[real]], [expected[real]], max(1e-5, torch.finfo(dtype).eps))
    assert_near([states[slots[real]]], [final[real]])
    assert torch.equal(states[[2, 5]], before[[2, 5]])
