"""The product's own networks on fake tensors, which have shapes and no data, and their peak memory.

Every value that the host reads is 0, or true, so probes pass and every token is drawn as id 0.
Triton's kernels allocate what they would, and are not launched.
"""

import contextlib
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reinforge.kernels import trial
from reinforge.kernels.recurrent import backend
from reinforge.learner.signals import logit_chunks
from reinforge.models.devices import Hardware
from reinforge.models.loading import load
from support.triton_on_cpu import triton_backend


class Meter(TorchDispatchMode):
    """The bytes of all storages that are alive, and the most there were since `peak` was set."""

    def __init__(self):
        super().__init__()
        self.alive = self.peak = 0
        self._known = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:  # two calls in three, so it is kept short
            return args[0].fake_device
        if operator is torch.ops.aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 0
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and id(tensor.untyped_storage()) not in self._known:
                self._add(tensor.untyped_storage())
        return result

    def _add(self, storage):
        self._known.add(id(storage))
        self.alive += storage.nbytes()
        self.peak = max(self.peak, self.alive)
        weakref.finalize(storage, self._remove, id(storage), storage.nbytes())

    def _remove(self, key, size):
        self._known.remove(key)
        self.alive -= size


@contextlib.contextmanager
def metered():
    from triton.runtime.jit import JITFunction

    def zeros(tensor):
        return np.zeros(tensor.shape, np.float32 if tensor.is_floating_point() else np.int64)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda *_, **__: None)
        patch.setattr(FakeTensor, "numpy", zeros, raising=False)
        patch.setattr(FakeTensor, "tolist", lambda tensor: zeros(tensor).tolist())
        patch.setattr(FakeTensor, "data_ptr", lambda x: id(x.untyped_storage()), raising=False)
        patch.setattr(trial, "_mismatch", lambda *_: None)
        patch.setattr(trial, "outcomes", {})
        patch.setattr(backend, "_candidates", lambda *_: (None, None))  # not a CPU's
        patch.setattr(logit_chunks, "_BLOCK_BYTES", {})  # a GPU's
        with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
            yield meter


def network(skeleton, source, longest):
    """Within `metered`: in bfloat16, with a GPU's attention."""
    model = load.inner(skeleton)
    fakes = {}
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            if old not in fakes:
                dtype = torch.float32 if old.requires_grad else torch.bfloat16
                fakes[old] = nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
            setattr(module, name, fakes[old])
        for name, old in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))
    fakes.clear()
    for module in model.base_model.modules() if source.settings.bits else ():
        if type(module) is nn.Linear and not module.weight.requires_grad:
            module.__class__ = _Linear4bit
            module.pack()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "load_model", lambda *_, **__: skeleton)
        result = load.load_network(
            source, Hardware(torch.device("cpu"), torch.bfloat16), 0, longest
        )
    result.attention = triton_backend()
    return result


class _Linear4bit(nn.Linear):
    """It holds and allocates what bitsandbytes' layer does, whose parameters cannot be fake."""

    def pack(self):
        count = self.weight.numel()
        self.weight = nn.Parameter(torch.empty(count // 2, 1, dtype=torch.uint8), False)
        self.scales = torch.empty(count // 64)

    def forward(self, x):
        return _Dequantized.apply(x, (self.out_features, self.in_features))


class _Dequantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape):
        ctx.shape = shape
        return nn.functional.linear(x, torch.empty(shape, dtype=torch.bfloat16))

    @staticmethod
    def backward(ctx, grad):
        return grad @ grad.new_empty(ctx.shape), None
