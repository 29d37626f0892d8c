"""Faults that a long run meets. test_resume.py has those of a single stop."""

import cProfile
import gc
import json
import logging
import multiprocessing
import pstats
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support.builders import changed, final_weights, history, train_and_tell

import reinforge
from reinforge import ReinforgeError, Run, UserError


@pytest.mark.slow
@pytest.mark.parametrize("kills", [10, pytest.param(50, marks=pytest.mark.evidence)])
def test_kills_at_random_moments_change_no_bit(job, tmp_path, kills):
    settings = "checkpoint.every=1", "checkpoint.keep=1", "eval.holdout=2", "eval.every=3"
    job = changed(job, *settings, steps=(steps := 3 * kills))
    started = time.process_time()
    whole = reinforge.train(**job | {"out": tmp_path / "whole"})
    # If the cores are busy only now, the clock alone would let the run end before the last kill.
    seconds = sum(row["seconds"] for row in [*whole.metrics, *whole.pauses])
    step = min(seconds, time.process_time() - started) / steps
    processes, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    processes.set_forkserver_preload(["reinforge.training.launch", "torch._dynamo"])
    for kill in range(kills):
        ours, theirs = processes.Pipe()
        process = processes.Process(target=train_and_tell, args=(job, theirs))
        process.start()
        theirs.close()
        if kill % 5:  # or else while it starts, and restores
            ours.recv()
        time.sleep(moments.uniform(0, 2 * step if kill % 5 else 10 * step))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert kills / 5 < len(Run(job["out"]).metrics) < steps
    resumed = reinforge.train(**job, resume=True)
    assert (history(resumed), resumed.evals) == (history(whole), whole.evals)
    assert final_weights(resumed) == final_weights(whole)


def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint_whole(job, tmp_path):
    def fill_the_disk(row):  # as near as a test can: no file may grow beyond 50 kB
        if row["step"] == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    job = changed(job, "checkpoint.every=1", "checkpoint.keep=1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(ReinforgeError, match=r"checkpoint of step 2.*Free some disk space"):
            reinforge.train(**job, on_step=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [p.name for p in Run(job["out"]).checkpoints.folder.iterdir()] == ["step-000001"]
    whole = reinforge.train(**job | {"out": tmp_path / "whole"})
    assert final_weights(reinforge.train(**job, resume=True)) == final_weights(whole)


def test_a_final_model_that_cannot_be_written_is_written_by_a_resume(job, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ReinforgeError, match="the final model"):
        patch.setattr("reinforge.training.job.TrainingJob.export", full_disk)
        reinforge.train(**job)
    assert Run(job["out"]).status == "failed"
    run = reinforge.train(**job, resume=True)
    assert (run.status, len(run.metrics)) == ("finished", 4) and final_weights(run)


def test_running_out_of_memory_names_the_setting_and_the_run_goes_on_with_it(job, monkeypatch):
    def exhaust(row):
        if row["step"] == 2:
            patch.setattr(torch.Tensor, "backward", lambda *_: torch.empty(2**55))

    job = changed(job, "checkpoint.every=2")
    cure = r"Out of memory.*learner\.micro_batch_tokens"
    with monkeypatch.context() as patch, pytest.raises(ReinforgeError, match=cure):
        reinforge.train(**job, on_step=exhaust)
    run = reinforge.train(**changed(job, "learner.micro_batch_tokens=16"), resume=True)
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("early", "late"), [(200, 500), pytest.param(500, 2000, marks=pytest.mark.evidence)]
)
def test_a_long_run_takes_no_more_memory_objects_files_or_calls(job, early, late):
    process, held, profiles = psutil.Process(), [], [cProfile.Profile(), cProfile.Profile()]

    def look(row):
        if row["step"] in (early - 40, late - 40):  # calls stand for time, which is too noisy
            profiles[len(held)].enable()
        if row["step"] in (early, late):
            profiles[len(held)].disable()
            gc.collect()
            counts = process.num_fds(), process.num_threads(), len(process.children(recursive=True))
            held.append((process.memory_info().rss, len(gc.get_objects()), counts))

    small = "rollout.prompts=1", "rollout.max_tokens=3", "optim.lr=1e-5", "eval.holdout=2"
    job = changed(job, *small, "grading.in_process=false", steps=late)
    logging.disable(logging.INFO)  # pytest would keep every line
    try:
        reinforge.train(**job, on_step=look)
    finally:
        logging.disable(logging.NOTSET)
    (memory, objects, counts), (memory_later, objects_later, counts_later) = held
    assert memory_later - memory < 16e6
    assert objects_later - objects < (late - early) / 2  # one kept in each step would be twice this
    assert all(later <= earlier for earlier, later in zip(counts, counts_later, strict=True))
    calls, calls_later = (pstats.Stats(profile).total_calls for profile in profiles)
    assert calls_later < 1.2 * calls


class Planted:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_pickled_weights_are_refused_unread(job, tmp_path):
    model = Path(shutil.copytree(job["model"], tmp_path / "model"))
    weights = load_file(model / "model.safetensors") | {"planted": Planted(tmp_path / "ran")}
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        reinforge.train(**job | {"model": model})
    assert not (tmp_path / "ran").exists()


def test_a_run_folder_holds_no_pickle(job):
    run = reinforge.train(**changed(job, "eval.holdout=2", recipe="ppo", steps=1))
    kinds = {file.suffix for file in run.path.rglob("*.*") if file.is_file()} - {""}
    assert kinds <= {".json", ".jsonl", ".gz", ".toml", ".safetensors", ".py", ".jinja"}


def test_a_models_own_code_runs_only_on_request(job, tmp_path, monkeypatch):
    model = Path(shutil.copytree(job["model"], tmp_path / "own_code"))
    config = json.loads((model / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    job |= {"model": model, "steps": 1}
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        reinforge.train(**job)
    assert not (tmp_path / "ran").exists()
    assert reinforge.train(**changed(job, "model.trust_remote_code=true")).status == "finished"
    assert (tmp_path / "ran").exists()
