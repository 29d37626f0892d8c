from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from reinforge.cluster.layout import MemorySizes, choose_layout, shortfall
from reinforge.config.settings import ClusterSettings, Settings
from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware
from reinforge.models.memory.shape import measure_shape
from reinforge.models.memory.workload import rollout_workload
from reinforge.training.backends.cluster_placement import place_on
from reinforge.training.planning.aux_models import AuxModelPlan

GB = 10**9
NODE = {"CPU": 96, "GPU": 8}


def size(billions, gpu=80):
    """Fully trained: 16 bytes a parameter in the learners, and 2 in each sampler."""
    return MemorySizes(int(16 * billions * GB), int(2 * billions * GB), gpu * GB)


def chosen(billions, nodes=(NODE,), **settings):
    layout = choose_layout(ClusterSettings(**settings), nodes, size(billions))
    learners, samplers = layout.shares["learner"], layout.shares["sampler"]
    return learners.count, samplers.count, samplers.gpus, layout.colocated


@pytest.mark.parametrize(
    ("billions", "settings", "expected"),
    [
        (8, {"gpus": 8}, (8, 8, 1, True)),  # 16 + 16 GB on each, and nothing idles
        (8, {"gpus": 8, "max_staleness": 2}, (4, 4, 1, False)),
        (14, {"gpus": 8}, (4, 4, 1, False)),  # 28 + 28 GB would crowd a shared GPU
        (20, {"gpus": 8, "max_staleness": 1}, (6, 2, 1, False)),  # 320 GB at 56 for each
        (8, {"gpus": 8, "samplers": 3}, (5, 3, 1, False)),
        (8, {"gpus": 8, "learners": 6}, (6, 2, 1, False)),
        (8, {"gpus": 8, "engine": "vllm", "sampler": {"gpus": 2}}, (8, 4, 2, True)),
        (70, {"gpus": 32, "engine": "vllm", "max_staleness": 1}, (20, 3, 4, False)),
        (1, {"gpus": 1}, (1, 1, 1, True)),
        (8, {}, (3, 1, 1, False)),  # as few as will do
        (1, {"learners": 2, "colocate": True}, (2, 2, 1, True)),
        (8, {"gpus": 8, "vllm": {"url": ["http://a:1", "http://b:1"]}}, (8, 2, 0, False)),
    ],
)
def test_gpus_are_divided_by_the_size_of_the_model(billions, settings, expected):
    assert chosen(billions, [NODE] * 4, **settings) == expected


def test_one_gpu_is_shared_by_sleeping_unless_sampling_runs_ahead():
    one = [{"CPU": 8, "GPU": 1}]
    assert chosen(1, one, learners=1) == (1, 1, 1, True)
    ahead = choose_layout(ClusterSettings(max_staleness=1), one, size(1))
    assert "needs 2 GPU, and the cluster has 1" in shortfall(ahead, one)
    with pytest.raises(UserError, match=r"cluster.gpus = 1, and this needs 2.*max_staleness=0"):
        chosen(1, one, gpus=1, max_staleness=1)


def test_a_role_with_nothing_to_hold_gets_no_workers():
    layout = choose_layout(ClusterSettings(gpus=8), [NODE], MemorySizes(GB, 0, 80 * GB))
    assert str(layout) == "8 learners (1 GPU, 1 CPU each)"


def test_a_sampler_is_bundled_with_the_learners_whose_gpus_it_uses():
    settings = ClusterSettings(gpus=4, engine="vllm", sampler={"gpus": 2})
    layout = choose_layout(settings, [NODE], size(1))
    assert [layout.bundle_of("learner", rank) for rank in range(4)] == [0, 0, 1, 1]
    assert layout.bundles() == [{"CPU": 3, "GPU": 2}] * 2


def test_many_workers_share_two_cores():
    settings = ClusterSettings(learners=3, samplers=4, reward_workers=5, env_workers=7)
    assert shortfall(choose_layout(settings, [{"CPU": 2}], MemorySizes(1, 1)), [{"CPU": 2}]) is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learner": {"cpus": 4}}, "needs 4.5 CPU, and the cluster has 4"),
        ({"learner": {"cpus": 3}}, "No node has room for a learner with 3 CPU"),
        ({"sampler": {"custom": {"fast": 1}}}, "needs 1 fast, and the cluster has 0"),
    ],
)
def test_a_shortfall_names_what_is_lacking(settings, cause):
    nodes = [{"CPU": 2}] * 2
    assert cause in shortfall(
        choose_layout(ClusterSettings(**settings), nodes, MemorySizes(1, 1)), nodes
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"colocate": True, "max_staleness": 1}, "cannot run ahead"),
        ({"sampler": {"gpus": 2}}, "Only vLLM spans GPUs"),
        ({"sampler": {"gpus": 0}, "gpus": 8}, "this run is on GPUs"),
        ({"learner": {"gpus": 0.5}, "learners": 2}, "a GPU to itself"),
        ({"learner": {"gpus": 2}}, "one GPU at most"),
        ({"engine": "builtin", "vllm": {"url": "http://a:1"}}, "is for cluster.engine = vllm"),
        ({"colocate": True, "learners": 1, "samplers": 2}, "cannot share the GPUs"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        chosen(1, **settings)


@pytest.mark.parametrize(
    ("cluster", "learners", "sampler_gb"),
    [({"engine": "vllm"}, 8, 16), ({"engine": "vllm", "max_staleness": 1}, 4, 16), ({}, 4, 32)],
)
def test_each_role_of_an_8b_model_has_its_own_memory_plan(cluster, learners, sampler_gb):
    sizes = {"intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes))
    hardware = Hardware(torch.device("cuda"), torch.bfloat16, size=80 * GB)
    settings = Settings(model={"name": "m"}, data={"source": "d"}, cluster={"gpus": 8} | cluster)
    shape = measure_shape(model, hardware, None)
    policy = SimpleNamespace(shape=shape, hardware=hardware, aux_models=AuxModelPlan())
    placement = place_on([NODE], policy, rollout_workload(settings, 512), settings)
    learner = placement.memory
    assert placement.layout.shares["learner"].count == learners
    assert learner.held["optimiser"] == pytest.approx(8 * 8.03e9 / learners, rel=0.01)
    assert placement.sampler.held["weights"] == pytest.approx(sampler_gb * GB, rel=0.01)
    assert not learner.sampling and not placement.sampler.held["optimiser"]
    shared = sum(learner.held.values()) * placement.layout.colocated
    assert learner.peak < 80 * GB and shared + placement.sampler.peak < 80 * GB
