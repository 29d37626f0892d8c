"""Grouped products against a product for each row, and 4 bits against bitsandbytes."""

import contextlib

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from support.ci_cases import in_ci
from support.triton_on_cpu import SHARED_MEMORY, compiled_for, interpreted

from reinforge.kernels.four_bit import quantize
from reinforge.kernels.grouped import grouped_product

FEW, MANY = (0, 19, 1, 0, 3), (70, 0, 64, 2, 0)  # rows of each group
LAYOUTS = {
    "rows": lambda w: w,
    "columns": lambda w: w.mT.contiguous().mT,  # gpt-oss
    "interleaved": lambda w: w.permute(1, 2, 0).contiguous().permute(2, 0, 1),  # LoRA's B
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FORMS = ["loop", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rounded_by_bitsandbytes(stack):
    padded = torch.nn.functional.pad(stack, (0, -stack.shape[-1] % 32))
    whole = dequantize_4bit(*quantize_4bit(padded, blocksize=32, quant_type="nf4"))
    return whole[..., : stack.shape[-1]]


def test_4_bits_round_as_bitsandbytes_does():
    stack = random(3, 5, 72).bfloat16().float()
    stack[0, 0] = 0
    found = torch.stack([quantize(stack, "nf4").matrix(index) for index in range(3)])
    torch.testing.assert_close(found, rounded_by_bitsandbytes(stack))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("counts", "layout", "sizes", "dtype"),
    [
        (FEW, "rows", (72, 40), torch.float32),
        (MANY, "rows", (136, 70), torch.bfloat16),
        (FEW, "columns", (40, 72), torch.float16),
        (MANY, "columns", (40, 72), torch.float32),
        (FEW, "interleaved", (70, 1), torch.float32),
        (MANY, "interleaved", (70, 2), torch.bfloat16),
        (FEW, "4-bit", (72, 100), torch.float32),
        (MANY, "4-bit", (72, 160), torch.bfloat16),
    ],
)
def test_values_and_gradients_match_a_product_for_each_row(form, counts, layout, sizes, dtype):
    device, is_dense = "cuda" if form == "cuda" else "cpu", layout != "4-bit"
    groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    x, slope = random(len(groups), sizes[1]), random(len(groups), sizes[0])
    weight = random(len(counts), *sizes).bfloat16().float()
    exact = [x.clone(), weight.clone() if is_dense else rounded_by_bitsandbytes(weight)]
    y = torch.einsum("ri,roi->ro", exact[0].requires_grad_(), exact[1].requires_grad_()[groups])
    expected = [y, *torch.autograd.grad(y, exact[: 1 + is_dense], slope)]

    x, weight = x.to(device, dtype).requires_grad_(), weight.to(device)
    stack = LAYOUTS[layout](weight).requires_grad_() if is_dense else quantize(weight, "nf4")
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    with interpreted() if form == "interpreted" else contextlib.nullcontext():
        y = grouped_product(x, stack, ends, triton=form != "loop")
        found = [y, *torch.autograd.grad(y, [x, stack][: 1 + is_dense], slope.to(y))]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.cpu() - theirs).norm() < TOLERANCES[dtype] * theirs.norm()


@pytest.mark.parametrize("capability", in_ci(SHARED_MEMORY, [75]))
def test_the_kernels_compile_within_shared_memory(capability, monkeypatch):
    monkeypatch.setattr(
        "reinforge.kernels.grouped_triton.has_tensor_cores", lambda _: capability >= 80
    )
    dtype = torch.float16 if capability == 75 else torch.bfloat16
    trained = torch.zeros(4, 128, 128, requires_grad=True)
    cases = [(200, trained), (200, quantize(trained, "nf4")), (8, trained.detach().to(dtype))]
    with compiled_for(capability) as kernels:
        for rows, stack in cases:
            x = torch.zeros(rows, 128, dtype=dtype, requires_grad=rows > 8)
            y = grouped_product(x, stack, torch.full((4,), rows, dtype=torch.int32), triton=True)
            if y.requires_grad:
                y.backward(y.detach())
    assert len(kernels) == 6
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
