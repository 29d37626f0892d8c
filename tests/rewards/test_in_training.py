"""Rewards and shaping inside real runs of a tiny model."""

import threading

import pytest
from support.grading import MockServer

import reinforge
from reinforge.core.scores import Place, Score
from reinforge.sampling.sampler import LocalSampler

RECIPES = "long_cot autothink curiosity rlsp par clip_delta confclip uniqueness rlrr"


def weights(run):
    return (run.path / "model" / "model.safetensors").read_bytes()


def changed(job, *settings, **flags):
    return job | flags | {"set": [*job["set"], *settings]}


@pytest.mark.parametrize("kind", ["function", "judge"])
def test_rewards_run_while_sampling_continues(job, monkeypatch, kind):
    """The first reward cannot end until the engine has finished a reply after it began."""
    began, sampled_since, sample = threading.Event(), threading.Event(), LocalSampler.sample
    requests, overlapped = [], []

    async def staggered(self, request):
        requests.append(request)
        if len(requests) == 16:  # the last reply of the last group goes on until a reward begins
            for _ in range(2000):
                was_running = began.is_set()
                await sample(self, request)
                if was_running:
                    sampled_since.set()
                    break
        return await sample(self, request)

    def reward(completion):
        if "<reply" in completion or kind == "function":
            began.set()
            overlapped.append(sampled_since.wait(30))
        return 1 if kind == "function" else "Score: 1"

    monkeypatch.setattr(LocalSampler, "sample", staggered)
    with MockServer(reward) as server:
        reinforge.train(
            **changed(job, reward=[server.judge() if kind == "judge" else reward], steps=1)
        )
    assert overlapped and all(overlapped)


def test_a_shaper_with_memory_resumes_bit_for_bit_whichever_group_is_graded_first(job, tmp_path):
    def run(name, steps, workers, resume=False):
        settings = "grading.in_process=false", f"grading.workers={workers}"
        flags = {"out": tmp_path / name, "steps": steps, "recipe": "curiosity", "resume": resume}
        return reinforge.train(**changed(job, *settings, **flags))

    whole = run("whole", 4, workers=1)
    run("parts", 2, workers=2)
    assert weights(run("parts", 4, workers=2, resume=True)) == weights(whole)
    assert all(0 < row["shaping/novelty"] <= 1 for row in whole.metrics)


def test_scores_on_tokens_alone_teach_the_model(job):
    def digits(completion):
        spots = [index for index, character in enumerate(completion) if character.isdigit()]
        return [Score(1, place=Place.span(index, index + 1)) for index in spots]

    run = reinforge.train(**changed(job, reward=digits, steps=12))
    counts = [row["reward/digits/placed"] for row in run.metrics]
    assert counts[-1] > counts[0] + 2


@pytest.mark.parametrize("recipe", RECIPES.split())
def test_a_recipe_trains_and_logs_its_shapers(job, recipe):
    (row,) = reinforge.train(**changed(job, recipe=recipe, steps=1)).metrics
    assert row["grad_norm"] > 0
    assert any(name.startswith("shaping/") for name in row)


def test_a_judges_key_is_nowhere_in_the_run_folder(job, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-made-up-for-this-test")
    with MockServer(lambda question: f"{secret}\nScore: {len(question) % 10}") as server:
        run = reinforge.train(
            **changed(job, reward=[server.judge(api_key_env="OPENAI_API_KEY")], steps=1)
        )
        again = reinforge.train(out=run.path, resume=True, steps=2)
    assert server.headers[0]["Authorization"] == f"Bearer {secret}"
    assert again.metrics[1]["ungraded"] == 0
    assert not any(secret.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
