import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from safetensors.torch import load_file
from support import tiny
from support.builders import changed, command_line, final_weights, history
from support.ci_cases import in_ci

import reinforge
from reinforge import Run, UserError

SCHEDULE = "optim.lr={steps = [0, 8], values = [0.01, 0.001]}"


@pytest.mark.parametrize("stop", [4, 6], ids=["at an epoch's end", "within an epoch"])
@pytest.mark.parametrize(
    "overrides",
    in_ci(
        [
            [],
            [
                "recipe=dapo",
                "model.adapter=lora",
                "objective.terms.kl.weight=0.1",
                "optim.epochs=2",
            ],
        ],
        [["recipe=dapo", "model.adapter=lora", "objective.terms.kl.weight=0.1", "optim.epochs=2"]],
    ),
    ids=["grpo", "dapo-lora-kl"],
)
def test_a_resumed_run_is_the_uninterrupted_one(job, tmp_path, stop, overrides):
    job = changed(job, SCHEDULE, *overrides)
    whole = reinforge.train(**job | {"steps": 8, "out": tmp_path / "whole"})
    reinforge.train(**job | {"steps": stop})
    resumed = reinforge.train(out=job["out"], steps=8, resume=True)
    assert history(resumed) == history(whole)
    assert final_weights(resumed) == final_weights(whole)


def test_float16_with_an_8_bit_optimiser_resumes_bit_for_bit(job, tmp_path):
    job = changed(job, "model.precision=float16", "optim.state_bits=8")
    whole = reinforge.train(**job | {"out": tmp_path / "whole"})
    reinforge.train(**job | {"steps": 2})
    resumed = reinforge.train(**job, resume=True)
    assert history(resumed) == history(whole)
    assert final_weights(resumed) == final_weights(whole)
    assert all(row["grad_norm"] is not None and row["loss_scale"] for row in whole.metrics)
    state = load_file(whole.checkpoint() / "optimizer.safetensors")
    assert state["lm_head.weight.root"].element_size() == 1


def test_each_epoch_visits_every_task_once_in_a_new_order(job):
    run = reinforge.train(**job | {"steps": 8})
    visits = [row["task"] for s in range(1, 9) for row in run.episodes.read("train", s)[::4]]
    assert len(set(visits[:16])) == len(set(visits[16:])) == 16
    assert visits[:16] != visits[16:]


def test_evaluation_and_checkpoint_settings_may_change_and_change_nothing(job, tmp_path):
    whole = reinforge.train(**job | {"out": tmp_path / "whole"})
    reinforge.train(**job | {"steps": 2})
    free = [f"eval.data={job['data']}", "eval.every=1", "checkpoint.every=1", "learner.memory_gb=8"]
    resumed = reinforge.train(**changed(job, *free), resume=True)
    assert [row["step"] for row in resumed.evals] == [2, 3, 4]
    assert final_weights(resumed) == final_weights(whole)


def test_a_truncated_checkpoint_falls_back_to_the_one_before(job, caplog):
    run = reinforge.train(**changed(job, "checkpoint.every=2"))
    weights = final_weights(run)
    os.truncate(run.checkpoint() / "model.safetensors", 100)
    assert final_weights(reinforge.train(out=run, resume=True)) == weights
    assert "Falling back to step 2" in caplog.text


def test_an_existing_run_or_a_foreign_folder_is_refused(job, tmp_path):
    run = reinforge.train(**job)
    with pytest.raises(UserError, match="resume=True"):
        reinforge.train(**job)
    with pytest.raises(UserError, match="not a run folder"):
        reinforge.train(**job | {"out": tmp_path}, resume=True)
    with pytest.raises(UserError, match="past steps=2"):
        reinforge.train(**job | {"steps": 2}, resume=True)
    assert (run.status, len(run.metrics)) == ("finished", 4)


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda job: changed(job, "optim.lr=0.5"), r"optim\.lr \(was 0\.01, now 0\.5\)"),
        (lambda job: changed(job, recipe="dr_grpo"), r"objective\.advantage"),
        (lambda job: changed(job, seed=1), "seed"),
        (lambda job: append(job["data"], '{"question": "9?", "answer": "9"}\n'), "training data"),
        (lambda job: append(job["reward"].rpartition(":")[0], "# more\n"), r"my_reward\.py"),
        (
            lambda job: job | {"model": tiny.save_model(job["out"].parent / "m", seed=1)},
            "the model",
        ),
    ],
)
def test_any_other_change_is_refused_by_name(job, change, named):
    run = reinforge.train(**job | {"steps": 1})
    config = run.config.read_text()
    with pytest.raises(UserError, match=f"{named}.*start_from="):
        reinforge.train(**change(job) or job, resume=True)
    assert (run.status, run.config.read_text()) == ("finished", config)


def test_a_setting_that_the_run_was_made_without_is_no_change(job):
    run = reinforge.train(**job | {"steps": 1})
    older = tomllib.loads(run.config.read_text())
    del older["optim"]["eps"], older["objective"]["surrogate"]["high"]
    run.config.write_text(tomli_w.dumps(older))
    with pytest.raises(UserError, match=r"optim\.eps \(was unset, now 0\.1\)"):
        reinforge.train(out=run, resume=True, set="optim.eps=0.1")
    assert len(reinforge.train(out=run, resume=True, steps=2).metrics) == 2


def test_an_edited_recipe_file_is_noticed(job, tmp_path):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('extends = "grpo"\n')
    reinforge.train(**job | {"steps": 1}, recipe=recipe)
    reinforge.train(**job | {"steps": 2}, recipe=recipe, resume=True)
    append(recipe, "objective.surrogate.high = 0.3\n")
    with pytest.raises(UserError, match=r"objective\.surrogate\.high"):
        reinforge.train(**job, recipe=recipe, resume=True)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("overrides", [[], ["model.adapter=lora"]], ids=["full", "lora"])
def test_from_starts_a_new_run_at_the_old_ones_weights(job, tmp_path, finished, overrides):
    first = reinforge.train(**changed(job, *overrides))
    if not finished:
        reinforge.runs.claim.set_status(first, "interrupted")
    new = {"start_from": first, "out": tmp_path / "new", "set": ["optim.lr=0"]}
    reinforge.train(**new, steps=1)
    second = reinforge.train(**new, steps=2, resume=True)
    assert [row["step"] for row in second.metrics] == [1, 2]
    assert final_weights(second) == final_weights(first)


def start(job):
    command = [sys.executable, "-m", "reinforge", *command_line(job)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)


def wait_for(process, words):
    lines = []
    for line in process.stderr:
        if words in line:
            return
        lines.append(line)
    pytest.fail(f"it never said {words!r}: {''.join(lines)}")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_and_the_folder_is_not_shared(job, tmp_path, number):
    with start(job | {"steps": 100000}) as process:
        wait_for(process, "step 2/")
        with pytest.raises(UserError, match="Another process"):
            reinforge.train(**job, resume=True)
        process.send_signal(number)
        message = process.stderr.read()
    run = Run(job["out"])
    step = len(run.metrics)
    assert (process.returncode, run.status, run.checkpoints.steps()[-1]) == (1, "interrupted", step)
    assert "--resume" in message and "Traceback" not in message
    whole = reinforge.train(**job | {"out": tmp_path / "whole", "steps": step + 2})
    resumed = reinforge.train(out=run, steps=step + 2, resume=True)
    assert final_weights(resumed) == final_weights(whole)


def test_a_changed_chat_template_is_refused(job, tmp_path):
    job["model"] = tiny.save_model(tmp_path / "model")
    reinforge.train(**job | {"steps": 1})
    append(tmp_path / "model/chat_template.jinja", "?")
    with pytest.raises(UserError, match="chat template"):
        reinforge.train(**job, resume=True)


def test_an_adapter_is_not_put_on_a_base_that_has_moved_on(job, tmp_path):
    base = reinforge.train(**job | {"steps": 1})
    adapter = reinforge.train(start_from=base, out=tmp_path / "b", set=["model.adapter.rank=2"])
    reinforge.export(adapter, tmp_path / "early", merge=True)
    reinforge.train(out=base, steps=2, resume=True)
    with pytest.raises(UserError, match="weights have changed"):
        reinforge.export(adapter, tmp_path / "late", merge=True)


def test_sql_trains_and_the_function_that_runs_it_is_kept_and_watched(job, tmp_path):
    runner = tmp_path / "runner.py"
    runner.write_text("def run(query):\n    return [(len(query) % 2,)]\n")
    rows = [{"question": "how many?", "query": "SELECT 1"}]
    job = changed(job, f"reward.sql.execute={runner}:run", reward="sql", data=rows)
    run = reinforge.train(**job | {"steps": 1})
    assert run.metrics[0]["ungraded"] == 0
    assert (run.path / "code/runner.py").read_text() == runner.read_text()
    reinforge.train(**job | {"steps": 2}, resume=True)
    append(runner, "# more\n")
    with pytest.raises(UserError, match=r"reward\.sql\.execute"):
        reinforge.train(**job, resume=True)
