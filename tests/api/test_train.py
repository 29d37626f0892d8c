import asyncio
import json
import math
import os
import shutil
import statistics
import tomllib
from pathlib import Path

import datasets
import pytest
import transformers
from support import tiny
from support.builders import changed, final_weights
from support.ci_cases import in_ci

import reinforge
from reinforge import ReinforgeError, UserError


def rewards(run):
    return [row["reward"] for row in run.metrics]


@pytest.mark.parametrize(
    "overrides",
    in_ci(
        [
            ["model.adapter=lora"],
            ["model.adapter=lora", "model.bits=4"],
            ["model.precision=bfloat16"],
        ],
        [["model.adapter=lora", "model.bits=4"]],
    ),
    ids=["lora", "4-bit", "bfloat16"],
)
def test_adapters_and_low_precision_learn(job, tiny_model, overrides):
    model = tiny_model(hidden_size=64, intermediate_size=64)
    run = reinforge.train(**changed(job, *overrides, model=model, steps=14))
    assert run.info["fast_path"]
    assert statistics.mean(rewards(run)[-3:]) > statistics.mean(rewards(run)[:2]) + 0.2


def test_a_base_model_on_the_plain_path_learns(job, tiny_model):
    run = reinforge.train(**changed(job, model=tiny_model("bloom", template=None), steps=10))
    assert not run.info["fast_path"]
    assert statistics.mean(rewards(run)[-3:]) > statistics.mean(rewards(run)[:2]) + 0.2


def test_the_run_folder_keeps_the_contract(job):
    run = reinforge.train(**changed(job, "eval.holdout=4", "eval.every=3", seed=7))
    info, config = run.info, tomllib.loads(run.config.read_text())
    assert (info["format_version"], info["status"], info["seed"]) == (2, "finished", 7)
    assert {"versions", "hardware", "model_revision", "data_fingerprint"} <= info.keys()
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    assert info["learners"] == [{"pid": os.getpid(), "parameters": model.num_parameters()}]
    assert transformers.AutoTokenizer.from_pretrained(run.model).chat_template == tiny.TEMPLATE
    assert config["objective"]["surrogate"] == {"name": "clip", "low": 0.2, "high": 0.2}
    assert (run.path / "code/my_reward.py").read_text().startswith("def digits")
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    for key in ("reward", "seconds", "tokens_generated", "grad_norm", "logprob_gap"):
        assert all(row[key] >= 0 for row in run.metrics)
    assert [(row["step"], row["tasks"]) for row in run.evals] == [(0, 4), (3, 4), (4, 4)]
    episodes = run.episodes.read("train", 2)
    assert sum(row["tokens"] for row in episodes) == run.metrics[1]["tokens_generated"]
    assert statistics.mean(row["reward"] for row in episodes) == pytest.approx(rewards(run)[1])
    held_out = {row["prompt"] for row in run.episodes.read("eval", 0)}
    assert not held_out & {r["prompt"] for s in range(1, 5) for r in run.episodes.read("train", s)}
    assert {p.suffix for p in run.checkpoints.folder.glob("*/*")} == {".safetensors", ".json"}


def test_the_best_checkpoint_outlives_pruning(job):
    def peaks_at_step_2(completion):
        return len(completion) / 100 + (now["step"] == 2)

    now = {"step": 0}
    settings = ["eval.holdout=2", "eval.every=1", "checkpoint.every=1", "checkpoint.keep=1"]
    run = reinforge.train(**changed(job, *settings, reward=peaks_at_step_2), on_step=now.update)
    assert run.checkpoints.steps() == [2, 4]
    assert run.checkpoint("best").name == "step-000002"


def test_its_config_repeats_a_run_even_after_the_users_file_changed(job, tmp_path):
    first = reinforge.train(**changed(job, "strategy.batch.refill=none", recipe="dapo"))
    (tmp_path / "my_reward.py").write_text("def digits(completion):\n    return 0\n")
    second = reinforge.train(first.config, out=tmp_path / "again")
    assert final_weights(second) == final_weights(first)


def test_another_seed_gives_another_run(job, tmp_path):
    runs = [reinforge.train(**job | {"seed": seed, "out": tmp_path / str(seed)}) for seed in (0, 1)]
    assert final_weights(runs[0]) != final_weights(runs[1])


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_data_in_memory_and_several_weighted_rewards(job, tmp_path, kind):
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "bonus": n} for n in (2, 2, 2)]
    both = [job["reward"], {"name": lambda bonus: bonus, "weight": 0.5}]
    run = reinforge.train(**changed(job, data=kind(rows), reward=both, steps=1))
    (row,) = run.metrics
    assert row["reward"] == pytest.approx(row["reward/digits"] + 1)
    assert len(reinforge.read_tasks(run.path / "data/train.jsonl")) == 3
    with pytest.raises(UserError, match="Pass it again from Python"):
        reinforge.train(run.config, out=tmp_path / "again")


def test_epochs_stand_for_steps(job):
    del job["steps"]
    assert len(reinforge.train(**changed(job, "rollout.prompts=5", epochs=1)).metrics) == 4


def test_train_works_inside_a_running_event_loop(job):
    async def notebook():
        return reinforge.train(**job)

    assert asyncio.run(notebook()).status == "finished"


def test_the_models_generation_defaults_are_not_used(job, tmp_path):
    folder = shutil.copytree(job["model"], tmp_path / "model")
    shipped = {"do_sample": True, "top_k": 1, "eos_token_id": [2, 9]}
    (folder / "generation_config.json").write_text(json.dumps(shipped))
    run = reinforge.train(**changed(job, "rollout.prompts=1", model=folder, steps=1))
    assert len({row["completion"] for row in run.episodes.read("train", 1)}) == 4
    assert (run.info["sampling"]["top_k"], run.info["sampling"]["stop_ids"]) == (None, [2, 3, 9])


def test_no_two_replies_share_a_random_stream(job):
    settings = ["optim.lr=0", "rollout.stop_ids=[]", "rollout.max_tokens=12"]
    run = reinforge.train(**changed(job, *settings, data=["same"] * 4, steps=2))
    replies = [
        (r["reasoning"], r["completion"]) for s in (1, 2) for r in run.episodes.read("train", s)
    ]
    assert len(set(replies)) == 32


def test_a_trained_adapter_goes_on_training_and_is_its_own_reference(job, tmp_path):
    first = reinforge.train(**changed(job, "model.adapter=lora"))
    more = changed(job, "objective.terms.kl.weight=0.1", model=first.model, out=tmp_path / "more")
    second = reinforge.train(**more)
    assert second.metrics[0]["kl"] < 1e-9 < second.metrics[1]["kl"]
    assert final_weights(second) != final_weights(first)
    resumed = reinforge.train(**more | {"out": tmp_path / "resumed", "steps": 2})
    assert (
        reinforge.train(out=resumed, steps=4, resume=True).metrics[3]["kl"]
        == second.metrics[3]["kl"]
    )


def test_dapo_refills_groups_without_spread_and_reports_the_reward_of_all(job):
    def easy_when_odd(completion, answer):
        return 1 if int(answer) % 2 else sum(map(ord, completion)) / 1000

    run = reinforge.train(**changed(job, recipe="dapo", reward=easy_when_odd, steps=1))
    (row,), episodes = run.metrics, run.episodes.read("train", 1)
    assert row["refill_rounds"] > 1 and row["episodes_trained"] == 16 < len(episodes)
    assert all(int(episode["answer"]) % 2 == 0 for episode in episodes[:16])
    assert row["reward"] == pytest.approx(statistics.mean(e["reward"] for e in episodes))
    assert row["shaped_reward"] < row["reward"]


def test_refilling_is_bounded_and_says_so(job, caplog):
    run = reinforge.train(**changed(job, recipe="dapo", reward=lambda: 0, steps=1))
    assert (run.metrics[0]["refill_rounds"], run.metrics[0]["empty_updates"]) == (10, 1)
    assert "max_rounds" in caplog.text


def test_many_steps_without_spread_are_named_with_a_cure(job, caplog):
    reinforge.train(**changed(job, reward=lambda: 0, steps=9))
    assert caplog.text.count("no reward spread") == 1
    assert "rollout.max_tokens" in caplog.text


@pytest.mark.parametrize("failure", [lambda: None, lambda: math.nan, lambda: 1 / 0])
def test_a_failed_reward_never_counts_as_zero(job, failure):
    def sometimes(completion):
        return failure() if len(completion) % 2 else -1

    run = reinforge.train(**changed(job, reward=sometimes, steps=2))
    assert [(row["reward"], row["grad_norm"]) for row in run.metrics] == [(-1, 0)] * 2
    assert sum(row["ungraded"] for row in run.metrics) > 0


def test_sustained_grader_failure_stops_the_run_with_a_checkpoint(job):
    def breaks(completion):
        return 1 / 0 if now else len(completion)

    now = {}
    with pytest.raises(ReinforgeError, match="ZeroDivisionError"):
        reinforge.train(**changed(job, reward=breaks, steps=20), on_step=now.update)
    run = reinforge.Run(job["out"])
    assert (run.status, run.checkpoints.steps()) == ("failed", [len(run.metrics)])


def test_a_prompt_that_leaves_no_room_is_refused_or_dropped(job, caplog):
    rows = ["short", "x" * 505, "also short"]
    with pytest.raises(UserError, match=r"2.*511 tokens.*data\.overlong=drop"):
        reinforge.train(**changed(job, data=rows))
    assert not Path(job["out"]).exists()
    run = reinforge.train(**changed(job, "data.overlong=drop", data=rows, steps=1))
    assert {row["prompt"] for row in run.episodes.read("train", 1)} == {"short", "also short"}
    assert "1 of 3 prompts are too long" in caplog.text


def test_check_tries_a_batch_and_writes_nothing(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, shown, before = job.pop("out"), [], set(tmp_path.iterdir())
    result = reinforge.check(**job, show=shown.append)
    assert set(tmp_path.iterdir()) == before
    assert result.prompt == "<s>u:0+0?<|end|>a:"
    assert result.metrics["reward"] == reinforge.train(**job, out=out).metrics[0]["reward"]
    for words in (
        result.prompt,
        "Memory plan",
        "truncated",
        "groups with spread",
        "projected time",
    ):
        assert words in "\n".join(shown)
