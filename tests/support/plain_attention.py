"""Attention as a plain loop over tokens, in float64, and inputs to compare kernels on."""

import numpy as np
import torch

from reinforge.models.attention.interface import DecodeBatch, Rule
from reinforge.models.tree import Branch, build_tree

RULES = {
    "plain": {},
    "window": {"window": 7},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "ahead": {"looks_ahead": True},
    "all": {"window": 21, "softcap": 2.0, "sinks": True, "looks_ahead": True},
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def make_rule(name, heads, device="cpu"):
    options = {"scale": 0.3, "window": None, "softcap": None} | RULES[name]
    if options.get("sinks"):
        options["sinks"] = torch.linspace(-1, 3, heads, device=device).requires_grad_()
    return Rule(**options)


def loop(branches, q, k, v, rule):
    q, k, v = (x.double().cpu() for x in (q, k, v))
    sharing, rows = q.shape[1] // k.shape[1], []
    for branch in branches:
        for index in range(branch.new):
            position = len(branch.path) - branch.new + index
            ahead = branch.ahead[index] if rule.looks_ahead and branch.ahead is not None else 0
            first = max(0, position + 1 - rule.window) if rule.window else 0
            seen = torch.as_tensor(branch.path[first : position + ahead + 1])
            keys, values = (x[seen].repeat_interleave(sharing, 1) for x in (k, v))
            scores = (keys * q[len(rows)]).sum(-1) * rule.scale
            if rule.softcap:
                scores = torch.tanh(scores / rule.softcap) * rule.softcap
            if rule.sinks is not None:
                scores = torch.cat([scores, rule.sinks.double().cpu()[None]])
            rows.append((scores.softmax(0)[: len(seen), :, None] * values).sum(0))
    return torch.stack(rows)


def tensors(branches, slots, heads=(4, 2), widths=(16, 16), dtype=torch.float32, device="cpu"):
    """q, k and v. The slots that no path has are NaN, but for the first."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(sum(b.new for b in branches), heads[0], widths[0], generator=generator)
    k, v = (torch.randn(slots, heads[1], width, generator=generator) for width in widths)
    unused = np.setdiff1d(np.arange(1, slots), np.concatenate([b.path for b in branches]))
    k[unused] = v[unused] = torch.nan
    return [x.to(device, dtype) for x in (q, k, v)]


def with_images(branches):
    """Each long branch holds an image: tokens that all see to its end."""
    result = []
    for branch in branches:
        ahead, size = np.zeros(branch.new, dtype=np.int64), branch.new * 4 // 5
        ahead[2 : 2 + size] = np.arange(size)[::-1][: max(0, branch.new - 2)]
        result.append(Branch(branch.path, branch.new, ahead if branch.new > 10 else None))
    return result


def update_tree(length=150):
    """Branches and their number of tokens: forks of forks, a mere prefix, and a second root."""
    a, b, c, d = np.random.default_rng(0).integers(1000, size=(4, length))
    fork = np.concatenate([a[: length // 10], b[: length // 3]])
    sequences = [a, fork, np.concatenate([fork[: length // 4], c[:9]]), a[:5], d[: length // 4]]
    tree = build_tree([*sequences, np.concatenate([a[:-1], [1001]])])
    return with_images(tree.branches), len(tree.ids)


def prefill_tree():
    """Branches and the cache's size. Paths start in what is cached, and slots are in any order."""
    slots = np.random.default_rng(0).permutation(np.arange(1, 400))
    cached, first = slots[:70], slots[70:110]
    branches = [
        Branch(np.concatenate([cached, first]), 40),
        Branch(slots[200:219], 19),
        Branch(np.concatenate([cached[:33], slots[110:125]]), 15),
        Branch(np.concatenate([cached, first[:1], slots[130:150]]), 3),
        Branch(slots[300:301], 1),
    ]
    return with_images(branches), 400


def decode_batch(groups, spare=5, device="cpu"):
    """A batch, its rows as branches, and the cache's size, for (shared, [further lengths]) each."""
    size = 20 + sum(shared + sum(further) for shared, further in groups)
    free = iter(np.random.default_rng(0).permutation(np.arange(1, size)))
    paths, shared_lengths, sizes = [], [], []
    for shared, further in groups:
        start = [next(free) for _ in range(shared)]
        paths += [np.array(start + [next(free) for _ in range(n)]) for n in further]
        shared_lengths += [shared] * len(further)
        sizes += [len(further)] + [0] * (len(further) - 1)
    slots = np.full((len(paths), max(map(len, paths)) + spare), next(free))  # it holds NaN
    for row, path in zip(slots, paths, strict=True):
        row[: len(path)] = path
    arrays = slots, [len(path) for path in paths], shared_lengths, sizes
    batch = DecodeBatch(*(torch.tensor(a, dtype=torch.int32, device=device) for a in arrays))
    return batch, [Branch(path, 1) for path in paths], size


def assert_near(found, expected, dtype=torch.float32):
    assert found.shape == expected.shape
    error = (found.double().cpu() - expected.double().cpu()).abs().max()
    assert error <= TOLERANCES[dtype] * expected.abs().max().item()


def assert_same_values_and_gradients(attend, branches, q, k, v, rule):
    leaves = [x.requires_grad_() for x in (q, k, v, rule.sinks) if x is not None]
    found, expected = attend(None, q, k, v, rule), loop(branches, q, k, v, rule)
    assert found.dtype == q.dtype
    assert_near(found, expected, q.dtype)
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found)
    gradients = [torch.autograd.grad(x, leaves, upstream.to(x)) for x in (found, expected)]
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, q.dtype)
