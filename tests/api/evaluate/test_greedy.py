import json
from pathlib import Path
from statistics import fmean

import pytest
import transformers
from support.builders import changed

import reinforge
from reinforge.cli.main import main


def test_the_greedy_score_is_that_of_transformers_greedy_replies(job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    expected, calls = [], []

    def code(completion):
        calls.append(completion)
        return sum(map(ord, completion.strip()))

    for line in Path(job["data"]).read_text().splitlines():
        chat = [{"role": "user", "content": json.loads(line)["question"]}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**given, do_sample=False, max_new_tokens=3)
        expected.append(code(tokenizer.decode(ids[0, given["input_ids"].shape[1] :], True)))

    def scored(*settings):
        calls.clear()
        usual = ["rollout.max_tokens=3", "model.device=cpu", "grading.in_process=true", *settings]
        found = reinforge.evaluate(
            job["model"], data=job["data"], reward=code, samples=2, set=usual
        )
        return found.as_json(), len(calls)

    (both, count), (sampled, fewer) = scored(), scored("eval.greedy=false")
    assert both["greedy_reward"] == pytest.approx(fmean(expected)) != both["mean_reward"]
    assert {key: value for key, value in both.items() if "greedy" not in key} == sampled
    assert count == fewer + 16
    greedy, once = scored("eval.temperature=0")
    assert greedy["greedy_reward"] == greedy["mean_reward"] == both["greedy_reward"]
    assert once == fewer


def test_it_leaves_training_alone_and_joins_a_run_that_lacked_it(job, tmp_path, caplog, capsys):
    job = changed(job, "eval.holdout=4", "eval.every=1", steps=3)
    whole = reinforge.train(**job | {"out": tmp_path / "whole"})
    assert f"greedy {whole.evals[-1]['greedy_reward']:.3f}" in caplog.text
    run = reinforge.train(**changed(job, "eval.greedy=false", steps=2))
    run.config.write_text(run.config.read_text().replace("greedy = false\n", ""))
    assert "Greedy reward" not in reinforge.report(run).read_text()
    reinforge.train(out=run, resume=True, steps=3)
    assert ["greedy_reward" in row for row in run.evals] == [False, False, False, True]
    for name in ("reward", "grad_norm", "tokens_generated"):
        assert [row[name] for row in run.metrics] == [row[name] for row in whole.metrics]
    assert [row["mean_reward"] for row in run.evals] == [row["mean_reward"] for row in whole.evals]
    assert "Greedy reward" in reinforge.report(run).read_text()
    with pytest.raises(SystemExit, match="0"):
        main(["eval", str(run.path), "--against", "base"])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "greedy reward" in line)
    before, after = (whole.evals[i]["greedy_reward"] for i in (0, -1))
    assert all(text in line for text in (f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"))
