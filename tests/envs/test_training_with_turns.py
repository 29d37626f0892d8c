"""Many turns through `train` and `eval`, on a tiny model."""

import itertools
import json
import subprocess
import sys

import pytest
from support import builders, plain, tiny
from training.test_custom_parts import rloo_gradient, train_one_step

import reinforge
from reinforge.sampling.sampler import LocalSampler
from reinforge.strategies.explore.independent import independent_replies

FORGETFUL = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.revindex < 3 else '' }}")


class Digits:
    def __init__(self, *, turns: int = 3):
        self.left = turns

    def reset(self, task):
        return task.prompt

    def step(self, text):
        self.left -= 1
        return f"you said {len(text)}", sum(map(str.isdigit, text)) / 18, not self.left


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("template", [tiny.TEMPLATE, FORGETFUL], ids=["appends", "rewrites"])
def test_log_probabilities_and_gradients_equal_the_plain_path(
    job, tiny_model, template, budget, monkeypatch
):
    contexts, sample = {}, LocalSampler.sample

    async def recording(self, request):
        reply = await sample(self, request)
        contexts[reply.draw] = request.ids
        return reply

    monkeypatch.setattr(LocalSampler, "sample", recording)
    job |= {"model": tiny_model(template=template), "env": Digits, "reward": None}
    model, gradient, groups = train_one_step(job, budget, independent_replies)

    def turns(episode):
        return [(contexts[turn.draw], turn.ids) for turn in episode.turns]

    episodes = [episode for group in groups for episode in group.episodes]
    assert {len(episode.turns) for episode in episodes} == {3}
    assert {len(episode.paths) for episode in episodes} == {1 if template == tiny.TEMPLATE else 3}
    plain.assert_same_gradient(gradient, rloo_gradient(model, groups, turns))
    for turn in episodes[0].turns:
        expected = plain.logprobs(model, contexts[turn.draw], turn.ids).tolist()
        assert turn.draw.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("budget", [16, 4096])
def test_cost_grows_with_new_tokens_and_not_with_history(job, budget, monkeypatch):
    from reinforge.models.networks.network import Network

    computed, trunk, groups = {True: 0, False: 0}, Network.text_trunk, []

    def counting(self, ids, *rest):
        computed[builders.torch.is_inference_mode_enabled()] += len(ids) * self.fast
        return trunk(self, ids, *rest)

    async def explore(task, replies, rollouts):
        groups.append(await independent_replies(task, replies, rollouts))
        return groups[-1]

    monkeypatch.setattr(Network, "text_trunk", counting)
    own = {"env.turns": 12, "rollout.max_turns": 12, "strategy.explore": explore}
    own["learner.micro_batch_tokens"] = budget
    reinforge.train(**builders.changed(job, own, env=Digits, reward=None, steps=1))
    once = sum(len(e.paths[0].path_ids) for group in groups for e in group.episodes)
    assert 0.8 * once < computed[True] <= once and computed[False] <= once + 40  # for the probes


def test_text_that_the_policy_did_not_write_earns_nothing(job):
    class Telling(Digits):
        def step(self, text):
            return "answer: 7777777777", None, super().step(text)[2]

    def credulous(completion, full_reply):
        return float("7777777777" in completion + full_reply)

    run = reinforge.train(**job | {"env": Telling, "reward": credulous, "steps": 1})
    assert run.metrics[0]["reward"] == 0


def test_a_crash_loses_one_episode_and_sustained_failure_stops_with_a_checkpoint(job):
    made = itertools.count()

    class Fragile(Digits):
        def __init__(self, step):
            super().__init__()
            self.fails = step == 3 or next(made) == 5

        def step(self, text):
            assert not self.fails, "the server is gone"
            return super().step(text)

    with pytest.raises(reinforge.ReinforgeError, match="the server is gone"):
        reinforge.train(**builders.changed(job, "rollout.prompts=16", env=Fragile, reward=None))
    run = reinforge.Run(job["out"])
    assert [row["ungraded"] for row in run.metrics] == [1 / 64, 0]
    assert [path.name[-1] for path in (run.path / "checkpoints").iterdir()] == ["2"]


AGENT = """
from openai import OpenAI

def run(task, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    messages, reward = [{"role": "user", "content": task.prompt}], 0
    for _ in range(2):
        message = client.chat.completions.create(model="m", messages=messages).choices[0].message
        messages += [message, {"role": "user", "content": "more"}]
        reward += sum(map(str.isdigit, message.content)) / 12
    return reward

import openai
HTTP = openai.DefaultHttpxClient()  # making one for each episode is slow
"""


def test_an_openai_agent_trains_and_improves(job, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    job |= {"agent": f"{tmp_path}/agent.py:run", "reward": None, "steps": 10}
    run = reinforge.train(
        **builders.changed(job, builders.RECOMPUTED, "eval.holdout=4", "eval.samples=4")
    )
    before, after = (row["mean_reward"] for row in run.evals)
    assert before < 0.3 and after > before + 0.4
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4
    assert (run.path / "code/agent.py").read_text() == AGENT
    assert not any(b"sk-" in file.read_bytes() for file in run.path.rglob("*.json*"))


@pytest.mark.slow
def test_the_commands_take_an_environment_without_data(job, tmp_path):
    (tmp_path / "world.py").write_text(
        "class Quiet:\n"
        "    def reset(self, task):\n        print('chatter')\n        return 'say nothing'\n"
        "    def step(self, text):\n        return '', 0.25, True\n"
    )
    flags = ["--env", "world.py:Quiet", "--set", "rollout.max_tokens=4", "--set", "data.size=3"]
    command = [sys.executable, "-m", "reinforge", "eval", job["model"], *flags, "--json"]
    result = json.loads(subprocess.run(command, cwd=tmp_path, stdout=-1, check=True).stdout)
    assert (result["tasks"], result["mean_reward"]) == (3, 0.25)
    shown = []
    reinforge.check(
        model=job["model"], env=f"{tmp_path}/world.py:Quiet", set=job["set"], show=shown.append
    )
    assert "u:say nothing<|end|>a:" in shown[0]
