"""Values under Triton's interpreter and on a GPU, and compilation for GPUs that are not here."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import plain_attention
from support.ci_cases import in_ci
from support.triton_on_cpu import SHARED_MEMORY, compiled_for, interpreted, triton_backend
from torch.utils.checkpoint import checkpoint

from reinforge.models.attention.interface import DecodeBatch
from reinforge.models.tree import Branch, build_tree

BACKEND = triton_backend()
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with interpreted() if request.param == "cpu" else contextlib.nullcontext():
        yield torch.device(request.param)


def pretend(monkeypatch, capability, processors=100):
    from reinforge.kernels.attention.blocks import Limits

    limits = Limits(capability, SHARED_MEMORY[capability], processors)
    for name in ("decode", "tree"):
        monkeypatch.setattr(
            f"reinforge.kernels.attention.{name}_attention.limits_of", lambda _: limits
        )


@torch.no_grad()
def assert_decodes(groups, device, rule="plain", heads=(2, 1), widths=(16, 16), dtype=F32):
    batch, branches, slots = plain_attention.decode_batch(groups, device=device)
    operands = (*plain_attention.tensors(branches, slots, heads, widths, dtype, device),)
    rule = plain_attention.make_rule(rule, heads[0], device)
    found = BACKEND.decode(batch)(None, *operands, rule)
    plain_attention.assert_near(found, plain_attention.loop(branches, *operands, rule), dtype)


@pytest.mark.parametrize(
    ("rule", "heads", "widths", "dtype"),
    [
        ("plain", (6, 2), (16, 16), F32),
        ("window", (2, 2), (64, 64), F16),
        ("all", (3, 1), (24, 40), F32),
        ("softcap", (2, 1), (192, 128), BF16),
        ("sinks", (20, 1), (512, 512), BF16),
    ],
)
def test_decoding_equals_a_loop(device, rule, heads, widths, dtype):
    groups = [(70, [1, 9, 35]), (0, [1]), (11, [4])]
    assert_decodes(groups, device, rule, heads, widths, dtype)


@pytest.mark.parametrize("processors", [1, 4])
def test_decoding_splits_long_rows(device, processors, monkeypatch):
    if device.type == "cpu":
        pretend(monkeypatch, 86, processors)
    assert_decodes([(530, [1, 300])], device, dtype=F16)


def test_decoding_a_group_that_fills_several_blocks_of_queries(device):
    assert_decodes([(3, [2]), (9, [1, 2, 3, 4, 5] * 2 + [6]), (4, [1, 1])], device, heads=(12, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, F32])
def test_decoding_large_groups_at_a_real_shape(dtype):
    groups = [(500, [1, 700, 1500]), (130, list(range(1, 257))), (200, [40] * 8)]
    assert_decodes(groups, "cuda", heads=(32, 8), widths=(128, 128), dtype=dtype)


def test_a_row_of_padding_needs_no_group(device):
    batch, branches, slots = plain_attention.decode_batch(
        [(20, [2, 3]), (0, [1]), (0, [1])], device=device
    )
    batch.group_sizes[2:] = 0
    operands = (
        *plain_attention.tensors(branches, slots, (2, 1), device=device),
        plain_attention.make_rule("plain", 2),
    )
    plain_attention.assert_near(
        BACKEND.decode(batch)(None, *operands), plain_attention.loop(branches, *operands)
    )


def test_decoding_reads_beyond_32_bit_offsets(device, tmp_path):
    batch, branches, slots = plain_attention.decode_batch([(3, [1, 2])], device=device)
    q, k, v = plain_attention.tensors(branches, slots, (2, 1), dtype=F16, device=device)
    stride = 2**31 // int(branches[0].path.max()) // 16 * 16 + 16
    size = (int(max(branch.path.max() for branch in branches)) + 1) * stride
    if device.type == "cpu":  # the pages of a file that are never touched take no room
        store = torch.from_file(str(tmp_path / "cache"), shared=True, size=size, dtype=F16)
    else:
        store = torch.empty(size, dtype=F16, device=device)
    far = store.view(-1, 1, stride)[..., :32]
    far.copy_(torch.cat([k, v], 2)[: len(far)])
    rule = plain_attention.make_rule("plain", 2)
    found = BACKEND.decode(batch)(None, q, far[..., :16], far[..., 16:], rule)
    plain_attention.assert_near(found, plain_attention.loop(branches, q, k, v, rule), F16)


@pytest.mark.gpu
def test_a_graph_replays_decoding_with_other_rows():
    first, _, _ = plain_attention.decode_batch([(5, [1, 2]), (0, [3, 900])], device="cuda")
    second, branches, slots = plain_attention.decode_batch(
        [(0, [1]), (400, [7, 90, 500])], device="cuda"
    )
    q, k, v = plain_attention.tensors(branches, slots, (8, 2), (64, 64), F16, "cuda")
    batch, rule = (
        DecodeBatch(*(x.clone() for x in vars(first).values())),
        plain_attention.make_rule("plain", 8),
    )
    attend, graph = BACKEND.decode(batch), torch.cuda.CUDAGraph()
    attend(None, q, k, v, rule)
    with torch.cuda.graph(graph):
        output = attend(None, q, k, v, rule)
    for name, values in vars(second).items():
        getattr(batch, name).copy_(values)
    graph.replay()
    plain_attention.assert_near(output, plain_attention.loop(branches, q, k, v, rule), F16)
    assert torch.equal(output, attend(None, q, k, v, rule))


@pytest.mark.parametrize(
    ("tree", "rule", "heads", "widths", "dtype"),
    [
        (plain_attention.update_tree, "plain", (4, 2), (16, 16), F32),
        (plain_attention.update_tree, "all", (2, 1), (24, 40), F32),
        (plain_attention.update_tree, "ahead", (1, 1), (192, 128), BF16),
        (plain_attention.prefill_tree, "all", (2, 2), (64, 64), F16),
        (plain_attention.prefill_tree, "sinks", (2, 1), (16, 16), F32),
    ],
)
def test_tree_attention_equals_a_loop(device, tree, rule, heads, widths, dtype):
    if device.type == "cuda" and dtype == F32:  # there, this kernel serves only 16 bits
        dtype = F16
    branches, slots = tree()
    operands = plain_attention.tensors(branches, slots, heads, widths, dtype, device)
    rule = plain_attention.make_rule(rule, heads[0], device)
    plain_attention.assert_same_values_and_gradients(
        BACKEND.tree(branches, device), branches, *operands, rule
    )


def test_tree_attention_under_checkpointing(device):
    dtype = F32 if device.type == "cpu" else F16
    branches = [Branch(np.arange(20), 20), Branch(np.r_[:5, 20:30], 10)]
    operands, attend = (
        plain_attention.tensors(branches, 30, (2, 1), dtype=dtype, device=device),
        BACKEND.tree(branches, device),
    )
    plain_attention.assert_same_values_and_gradients(
        lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False),
        branches,
        *operands,
        plain_attention.make_rule("sinks", 2, device),
    )


@pytest.mark.parametrize("seed", range(20))
def test_schedules_of_random_trees_visit_every_visible_pair_once(seed):
    random = np.random.default_rng(seed)
    sequences = [np.arange(random.integers(1, 90))]
    for label in range(1, 7):
        parent = sequences[random.integers(label)]
        start = parent[: random.integers(len(parent) + 1)]
        sequences.append(np.r_[start, np.full(random.integers(1, 60), 100 + label)])
    tree = build_tree(sequences)
    branches = plain_attention.with_images(
        [tree.branches[i] for i in random.permutation(len(tree.branches))]
    )
    rule, count = plain_attention.make_rule(["plain", "all"][seed % 2], 1), len(tree.ids)
    # With equal scores, and each key's value its own axis, an output shows which keys were seen.
    zeros = torch.zeros(count, 1, 1)
    expected = (
        plain_attention.loop(branches, zeros, zeros, torch.eye(count)[:, None], rule)[:, 0].detach()
        > 0
    )
    mask = BACKEND.tree(branches, torch.device("cpu")).mask(rule)
    (rank, first, last), (position, lowest, highest) = mask.queries[..., None], mask.keys
    pairs = (first <= position) & (position <= last) & (lowest <= rank) & (rank <= highest)
    for holds_keys in (False, True):
        programs, visits = mask.schedule(8, 4, holds_keys)
        partly, seen = pairs.T if holds_keys else pairs, torch.zeros(pairs.shape, dtype=torch.int32)
        for block, start, middle, end in programs.tolist():
            for visit, other in enumerate(visits[start:end].tolist(), start):
                place = slice(8 * block, 8 * block + 8), slice(4 * other, 4 * other + 4)
                seen[place] += 1 if visit < middle else partly[place]
        seen = seen.T if holds_keys else seen
        assert torch.equal(seen[:count, :count], expected.int())
        assert not seen[:count, count:].any() or holds_keys  # which stores no padded key


def test_blocks_of_other_branches_and_outside_the_window_are_not_visited():
    prompt = np.arange(256)
    branches = build_tree([np.r_[prompt, np.full(256, 1000 + i)] for i in range(8)]).branches
    attend, rule = (
        BACKEND.tree(branches, torch.device("cpu")),
        plain_attention.make_rule("plain", 1),
    )
    some, whole = attend.mask(rule).blocks(64, 64)
    # Four blocks make a triangle of 10, with 4 on its diagonal. A reply also sees the prompt's 16.
    assert (some.sum(), (some & ~whole).sum()) == (10 + 8 * (10 + 16), 9 * 4)
    some, _ = attend.mask(replace(rule, window=64)).blocks(64, 64)
    assert some.sum() == 2 * 36 - 1


@pytest.mark.parametrize(
    ("capability", "widths", "dtype", "rule"),
    in_ci(
        [
            (75, (512, 512), F32, "plain"),
            (86, (512, 512), BF16, "all"),
            (90, (128, 128), BF16, "plain"),
        ],
        [(86, (512, 512), BF16, "all")],
    ),
)
def test_decoding_compiles_within_shared_memory(monkeypatch, capability, widths, dtype, rule):
    pretend(monkeypatch, capability)
    with compiled_for(capability) as kernels:
        for groups in ([(3, [1, 2])], [(300, [11] * 16)]):
            batch, branches, slots = plain_attention.decode_batch(groups)
            operands = plain_attention.tensors(branches, slots, (4, 1), widths, dtype)
            BACKEND.decode(batch)(None, *operands, plain_attention.make_rule(rule, 4))
    assert len({kernel.hash for kernel in kernels}) == 2  # no size is compiled in
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(
    ("capability", "widths", "dtype", "rule"),
    in_ci(
        [
            (75, (32, 32), F16, "plain"),
            (86, (256, 256), BF16, "all"),
            (90, (128, 128), BF16, "plain"),
        ],
        [(86, (256, 256), BF16, "all")],
    ),
)
def test_tree_attention_compiles_within_shared_memory(monkeypatch, capability, widths, dtype, rule):
    pretend(monkeypatch, capability)
    with compiled_for(capability) as kernels:
        for branches, slots in (plain_attention.update_tree(), ([Branch(np.arange(16), 1)], 16)):
            operands = [
                x.requires_grad_()
                for x in plain_attention.tensors(branches, slots, (2, 1), widths, dtype)
            ]
            attend = BACKEND.tree(branches, torch.device("cpu"))
            attend(None, *operands, plain_attention.make_rule(rule, 2)).sum().backward()
    assert len({kernel.hash for kernel in kernels}) == 3  # no length is compiled in
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
