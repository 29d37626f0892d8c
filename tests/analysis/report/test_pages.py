import json
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import tiny
from support.builders import changed

import reinforge
from reinforge import UserError
from reinforge.api.report import report


def page_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def column(reply, name):
    value = reply["values"][name]
    return value if isinstance(value, list) else [value] * len(reply["pieces"])


def test_the_tokens_carry_what_the_objective_made_of_them(job):
    late = {"objective.select.late": lambda position: position >= 2}
    run = reinforge.train(**changed(job, late, "optim.updates_per_batch=2", recipe="dr_grpo"))
    steps = page_data(report(run))["steps"]
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    groups, texts = steps[1]["groups"], run.episodes.read("train", 2)
    replies = [reply for group in groups for reply in group["replies"]]
    for index, (reply, text) in enumerate(zip(replies, texts, strict=True)):
        mean = sum(row["reward"] for row in texts if row["group"] == index // 4) / 4
        assert reply["values"]["advantage"] == pytest.approx(text["reward"] - mean, abs=1e-3)
        assert column(reply, "selected") == [0, 0, 1, 1, 1, 1][: text["tokens"]]
        assert text["completion"] in "".join(reply["pieces"])
    first, second = (
        {r for reply in half if "ratio" in reply["values"] for r in column(reply, "ratio")}
        for half in (replies[:8], replies[8:])
    )
    assert first == {1} and len(second) > 5
    entropies = [value for reply in replies for value in column(reply, "entropy")]
    assert sum(entropies) / len(entropies) == pytest.approx(run.metrics[1]["entropy"], rel=1e-3)


@pytest.mark.parametrize("overrides", [["rollout.temperature=0.7"], ["model.adapter=lora"]])
def test_divergence_is_against_the_starting_models_own_forward(job, overrides):
    run = reinforge.train(**changed(job, *overrides))
    assert "start_logprob" not in json.dumps(page_data(report(run)))
    steps = page_data(report(run, divergence=True))["steps"]
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"]).eval()
    tokenizer, temperature = tiny.tokenizer(), run.info["sampling"]["temperature"]
    for group in run.episodes.read("tokens", 4):
        prompt = tokenizer.encode(f"u:{group['prompt']}<|end|>a:")
        for reply in group["replies"]:
            ids = group["segments"][reply["turns"][0]["segment"]]["ids"]
            logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            expected = (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()
            assert column(reply, "start_logprob") == pytest.approx(expected, rel=1e-3)

    def largest(step):
        replies = [reply for group in step["groups"] for reply in group["replies"]]
        return max(math.dist(column(r, "logprob"), column(r, "start_logprob")) for r in replies)

    assert largest(steps[0]) < 0.005 and largest(steps[-1]) > 0.1


def test_divergence_refuses_a_starting_model_that_changed_or_is_gone(job, tmp_path):
    folder = shutil.copytree(job["model"], tmp_path / "model")
    run = reinforge.train(**changed(job, model=folder, steps=1))
    tiny.save_model(folder, seed=1)
    with pytest.raises(UserError, match="has changed since"):
        report(run, divergence=True)
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="which is gone"):
        report(run, divergence=True)
    assert report(run).exists()


def test_a_run_in_progress_has_a_report_and_the_command_needs_no_torch(job, tmp_path):
    def look(row):
        if row["step"] == 9:
            command = ["-X", "importtime", "-m", "reinforge", "report", job["out"], "--out", out]
            seen.append(subprocess.run([sys.executable, *command], capture_output=True, text=True))

    out, seen = tmp_path / "pages/now.html", []
    reinforge.train(**changed(job, reward=lambda: 0, steps=10), on_step=look)
    assert seen[0].returncode == 0 and not re.search(r"\| +torch\b", seen[0].stderr)
    assert "No reward spread" in seen[0].stdout and str(out) in seen[0].stdout
    for words in ("step 9 of 10", "The run is not finished", 'data-diagnosis="no_spread"'):
        assert words in out.read_text()


def test_what_cannot_be_reported_is_named(tmp_path):
    with pytest.raises(UserError, match="not the folder of a run or of a study"):
        report(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 1, "status": "running"}')
    with pytest.raises(UserError, match="has not finished a step"):
        report(tmp_path)
    with pytest.raises(UserError, match="is a folder"):
        report(tmp_path, tmp_path)


def test_the_page_of_ten_thousand_steps_stays_under_ten_megabytes(tmp_path):
    make_run = runpy.run_path(Path(__file__).parents[3] / "benchmarks/report.py")["make_run"]
    path = report(make_run(tmp_path / "run"))
    steps = [step["step"] for step in page_data(path)["steps"]]
    assert path.stat().st_size < 10e6
    assert len(steps) > 30 and (steps[0], steps[-1]) == (1, 10_000)
