"""Triton kernels without a GPU. Both managers work on ordinary `triton.jit` functions.

    with interpreted():            # launches run on CPU tensors, in this process
        result = my_operation(x)

    with compiled_for(86) as kernels:   # launches are compiled as they would be, and do not run
        my_operation(x)
    assert all(kernel.metadata.shared <= SHARED_MEMORY[86] for kernel in kernels)

They reach into Triton 3.6, whose own switch for the interpreter holds for a whole process.
"""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from reinforge.models.attention import backend

# The most bytes that one block of threads may have: a T4, an RTX 3090 or A10, and an H100.
SHARED_MEMORY = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def triton_backend():
    """Both Triton attention kernels, untried. On a CPU they run within `interpreted()`."""
    return backend.AttentionBackend(backend._tree, backend._decode, capturable=True)


@contextlib.contextmanager
def interpreted():
    """Also mends the interpreter's bfloat16, and fails an access outside the tensors given."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    rewritten = functools.cache(lambda fn: interpreter.InterpretedFunction(fn).rewrite())
    patch_lang, extents = interpreter._patch_lang, []

    def patch_all(_):
        scope = patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        return scope

    def run(self, *args, grid, warmup, **options):
        storages = [x.untyped_storage() for x in _tensors((*args, *options.values()))]
        extents[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        with np.errstate(all="ignore"):
            interpreter.GridExecutor(rewritten(self.fn), self.arg_names, grid)(*args, **options)

    def checked(access, place_of_mask):
        def method(self, pointers, *rest):
            mask = np.broadcast_to(rest[place_of_mask].data, pointers.data.shape)
            used = pointers.data[mask.astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(a <= low and high < b for a, b in extents), "outside every tensor"
            return access(self, pointers, *rest)

        return method

    builder = interpreter.InterpreterBuilder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_all)
        patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, a, k: (a, k))
        patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
        patch.setattr(JITFunction, "run", run)
        patch.setattr(JITFunction, "__call__", lambda self, *a, **k: rewritten(self.fn)(*a, **k))
        patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
        patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))
        _mend_bfloat16(patch, interpreter, tl)
        yield


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _mend_bfloat16(patch, interpreter, tl):
    """The interpreter holds it as 16-bit integers, and computes with those."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(x):
        rounded = torch.tensor(x.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(self, x, dtype):
        return (
            narrowed(widened(x)) if dtype.scalar == tl.bfloat16 else cast(self, widened(x), dtype)
        )

    def binary_op(self, a, b, operator):
        result = binary(self, widened(a), widened(b), operator)
        is_low = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return narrowed(result) if is_low else result

    patch.setattr(builder, "cast_impl", cast_impl)
    patch.setattr(builder, "binary_op", binary_op)
    patch.setattr(builder, "create_dot", lambda s, a, b, *r: dot(s, widened(a), widened(b), *r))


@contextlib.contextmanager
def compiled_for(capability):
    """Gives a list that gains each launch's `CompiledKernel`. Outputs stay unwritten."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target, kernels = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def run(self, *args, grid, warmup, **options):
        bind = create_function_from_signature(self.signature, self.params, backend)
        parsed, *source = self._pack_args(backend, options, *bind(*args, **options))
        kernels.append(triton.compile(ASTSource(self, *source), target, parsed.__dict__))
        return kernels[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield kernels
