"""The tuned kernels, and their trial. Without a GPU they run in Triton's interpreter."""

import sys

import pytest
import torch
from support.ci_cases import in_ci
from support.plain_recurrence import (
    DELTA,
    MAMBA,
    assert_near,
    check_step,
    inputs,
    loop,
    with_gradients,
)
from support.triton_on_cpu import SHARED_MEMORY, compiled_for, interpreted

from reinforge import kernels
from reinforge.kernels import trial
from reinforge.kernels.recurrent import backend, cpu_step, recurrence
from reinforge.kernels.recurrent.backend import choose_recurrence
from reinforge.kernels.recurrent.recurrence import Recurrence, RecurrenceShape

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
QWEN, GRANITE = RecurrenceShape(16, 32, 128, 128, True), RecurrenceShape(1, 48, 128, 64, False)
SMALL = RecurrenceShape(1, 2, 32, 16, True)
real_shapes = pytest.mark.parametrize("shape", [QWEN, GRANITE], ids=["qwen", "granite"])


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(trial, "outcomes", {})


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    """CPU tensors get the kernels of CUDA, interpreted, each in the first of its tile sizes."""
    import triton.language as tl
    from fla.ops.common import chunk_delta_h, chunk_h
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder

    class Counter(int):  # compiled, a loop's counter is a tensor
        def to(self, dtype):
            return self

    def bfloat16(builder, number):
        return builder.cast_impl(builder.get_fp32(number), tl.bfloat16)

    for module in (chunk_delta_h, chunk_h):
        monkeypatch.setitem(vars(module), "range", lambda *a: map(Counter, range(*a)))
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", bfloat16, raising=False)

    def untimed(self, *args, **options):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        return self.fn.run(*args, **options, **self.prune_configs(options)[0].all_kwargs())

    monkeypatch.setattr(Autotuner, "run", untimed)
    monkeypatch.setattr(backend, "_TRIAL_LENGTHS", (70, 1))
    monkeypatch.setattr(
        backend,
        "_candidates",
        lambda device, dtype, shapes: backend._cuda_candidates(dtype),
    )
    with interpreted():
        yield


@pytest.mark.parametrize("shape", [DELTA, MAMBA, RecurrenceShape(1, 2, 96, 80, True)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_triton_step_equals_a_loop(shape, dtype):
    from reinforge.kernels.recurrent.triton_step import step

    with interpreted():
        check_step(step, shape, dtype)


@real_shapes
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_triton_step_compiles_within_shared_memory(shape, capability):
    from reinforge.kernels.recurrent.triton_step import step

    tensors = inputs(shape, 2, 2, torch.float16 if capability < 80 else torch.bfloat16)
    with compiled_for(capability) as compiled:
        step(*(x if x is None else x.contiguous() for x in tensors), torch.arange(2))
    (kernel,) = compiled
    assert kernel.metadata.shared <= SHARED_MEMORY[capability]


@pytest.mark.parametrize(
    ("delta", "dtype"),
    in_ci([(True, torch.bfloat16), (False, torch.float16)], [(True, torch.bfloat16)]),
)
def test_the_cuda_kernels_pass_their_trial_and_equal_a_loop(as_if_on_cuda, delta, dtype):
    shape, random_state = SMALL._replace(delta=delta), torch.get_rng_state()
    with torch.inference_mode():
        chosen = choose_recurrence(CPU, dtype, [shape, shape])
    assert trial.outcomes == {"recurrent decoding": None, "recurrent scans": None}
    assert chosen.scan is not recurrence.scan and chosen.step is not recurrence.step
    assert torch.equal(torch.get_rng_state(), random_state)

    tensors, lengths = [*inputs(shape, 69, 2, dtype)[:5], None], [3, 66]
    tensors[2] = tensors[2].float()
    tensors[3][10] = -1e6
    with torch.inference_mode():  # what this call caches must not spoil the next
        assert chosen.scan(*tensors, lengths)[0].dtype == torch.float32
    found, expected = (with_gradients(f, tensors, lengths) for f in (chosen.scan, loop))
    assert_near(found, expected, 2 * torch.finfo(dtype).eps)


def test_a_scan_with_one_wrong_gradient_falls_back(as_if_on_cuda, monkeypatch, caplog):
    def scan(*arguments, dtype):
        out, final = recurrence.scan(*arguments)
        initial = arguments[5]
        return out, final + (initial - initial.detach())

    monkeypatch.setattr("reinforge.kernels.recurrent.fla_scan.scan", scan)
    with torch.no_grad():
        chosen = choose_recurrence(CPU, torch.bfloat16, [SMALL])
    assert chosen.scan is recurrence.scan and chosen.step is not recurrence.step
    assert "recurrent scans is not used, because its results differ" in caplog.text


def test_a_step_that_leaves_the_states_alone_falls_back(as_if_on_cuda, monkeypatch, caplog):
    def step(*arguments):
        return recurrence.step(*arguments[:5], arguments[5].clone(), arguments[6])

    monkeypatch.setattr("reinforge.kernels.recurrent.triton_step.step", step)
    assert choose_recurrence(CPU, torch.float32, [SMALL]) == Recurrence()
    assert "recurrent decoding is not used, because its results differ" in caplog.text
    assert "recurrent scans" not in trial.outcomes


def test_without_the_library_the_plain_scan_serves(as_if_on_cuda, monkeypatch, caplog):
    monkeypatch.delattr(kernels.recurrent, "fla_scan", raising=False)
    monkeypatch.delitem(sys.modules, "reinforge.kernels.recurrent.fla_scan", raising=False)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert choose_recurrence(CPU, torch.bfloat16, [SMALL]).scan is recurrence.scan
    assert "ModuleNotFoundError" in caplog.text and "fla" in caplog.text


def test_a_cpu_steps_row_by_row_only_when_states_are_large():
    assert choose_recurrence(CPU, torch.float32, [SMALL]) == Recurrence()
    assert choose_recurrence(CPU, torch.float32, [QWEN]) == Recurrence(step=cpu_step.step)


def half_precision():
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


@pytest.mark.gpu
@real_shapes
def test_the_triton_step_equals_a_loop_on_a_gpu_and_in_a_graph(shape):
    from reinforge.kernels.recurrent.triton_step import step

    check_step(step, shape, half_precision(), CUDA)
    *tensors, states = inputs(shape, 3, 5, half_precision(), CUDA)
    slots, graph = torch.zeros(3, dtype=torch.int64, device=CUDA), torch.cuda.CUDAGraph()
    step(*tensors, states, slots)  # compiles
    with torch.cuda.graph(graph):
        out = step(*tensors, states, slots)
    slots.copy_(torch.tensor([4, 1, 2]))
    expected = loop(*tensors, states[slots], [1] * 3)
    graph.replay()
    assert_near([out, states[slots]], expected, 1e-2)


@pytest.mark.gpu
@real_shapes
def test_the_plain_scan_equals_a_loop_on_a_gpu(shape):
    tensors, lengths = inputs(shape, 100, 3, device=CUDA), [1, 80, 19]
    assert_near(*(with_gradients(f, tensors, lengths) for f in (recurrence.scan, loop)), 1e-4)


@pytest.mark.gpu
@real_shapes
def test_the_tuned_kernels_serve_on_a_gpu(shape):
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    chosen = choose_recurrence(CUDA, half_precision(), [shape])
    assert trial.outcomes["recurrent decoding"] is None
    if not shape.delta and IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        # The library refuses this backward pass, unless it finds TileLang.
        reason = trial.outcomes["recurrent scans"]
        assert reason is None or "3.7.1" in reason
    else:
        assert trial.outcomes["recurrent scans"] is None
    tensors, lengths = inputs(shape, 100, 3, half_precision(), CUDA), [1, 80, 19]
    assert_near(*(with_gradients(f, tensors, lengths) for f in (chosen.scan, loop)), 3e-2)
