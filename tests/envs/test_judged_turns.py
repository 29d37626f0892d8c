"""Judges of episodes with many turns, and outages of the services behind tools."""

import re
import threading

import pytest
from envs.agents.test_openai_agents import asking, user
from support.grading import MockServer, completion, grade, rewards
from support.scripted_turns import play
from support.tool_calls import serving

from reinforge.core.records import Finish, Task

TASK = Task("t", [{"role": "system", "content": "Be brief."}, user("Episode 7")])
OPENING = "system: Be brief.\n\nuser: Ask me for the code."


class Two:
    def reset(self, task):
        self.said = iter(["The code is 4711.", "The policy never reads this."])
        return "Ask me for the code."

    def step(self, text):
        return next(self.said), 0, text == "4711"


def shown(*episodes, name="judge", **settings):
    """The blocks of the judge's first question."""
    with MockServer(lambda _: "?") as server, rewards(it=server.judge(name, **settings)) as grader:
        grade(grader, *episodes)
    found = re.findall(r"<(\w+)-(\w{8})>\n(.*?)\n</\1-\2>", server.questions[0], re.DOTALL)
    return {name: text for name, _, text in found}


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "judge"},
        {"name": "judge_steps"},
        {"name": "judge_principles", "principles": ["kind"]},
        {"name": "judge_rubric", "rubric": ["It is right."]},
        {"name": "judge_rubric", "rubric": [{"text": "it", "verifier": "exact", "answer": "1"}]},
    ],
)
def test_a_judge_sees_what_the_policy_saw_of_an_environment(settings):
    episode, _ = play(["Code?", "4711"], TASK, env=Two)
    texts = list(shown(episode, **settings).values())
    assert texts == [OPENING, "Code?", "The code is 4711.", "4711"]


@pytest.mark.parametrize("name", ["judge_ranking", "judge_strategies"])
def test_episodes_that_end_alike_are_told_apart_by_their_earlier_turns(name):
    episodes = [play([first, "4711"], TASK, env=Two)[0] for first in ("Code?", "Give it!")]
    blocks = shown(*episodes, name=name)
    assert {blocks[f"reply{n}_message1_assistant"] for n in (1, 2)} == {"Code?", "Give it!"}
    assert (blocks["task"], blocks["reply2_message2_user"]) == (OPENING, "The code is 4711.")


def test_episodes_that_open_differently_each_bring_their_task():
    episodes = [play(["Code?", "4711"], task, env=Two)[0] for task in (TASK, Task("t", "Go."))]
    blocks = shown(*episodes, name="judge_ranking")
    assert {blocks[f"reply{n}_message1_task"] for n in (1, 2)} == {OPENING, "Ask me for the code."}


def test_a_judge_sees_the_results_of_tools():
    def code(door: str):
        return "4711"

    blocks = shown(play(["<code>front</code>", "Done."], tool=[code])[0])
    assert blocks["message2_tool"] == 'code({"door": "front"})\nStatus: ok\nResult: 4711'


def test_a_judge_sees_the_messages_that_an_agent_wrote():
    def agent(task, base_url, api_key):
        ask = asking(base_url, api_key)
        ask(user("Ask me."), ask(user("Ask me.")).message, user("It is 4711."))
        ask(user("Sum it up."))

    blocks = shown(play(["Code?", "Thanks.", "4711"], agent=agent)[0])
    assert "only the messages that follow" in blocks.pop("message4_note")
    assert list(blocks.values()) == [
        "Ask me.",
        "Code?",
        "It is 4711.",
        "Thanks.",
        "Sum it up.",
        "4711",
    ]


def test_a_silent_retriever_loses_the_episode():
    release = threading.Event()

    def respond(body):
        if body["queries"] != ["test"]:
            release.wait()
        return 200, {"result": [[]]}

    with serving(respond) as url:
        tool = [{"name": "search", "url": url}]
        episode, _ = play(["<search>a</search>", "b"], tool=tool, rollout__tool_timeout=0.3)
        release.set()
    assert episode.finish is Finish.CRASH and "gave no results" in episode.error


def test_a_simulator_that_is_cut_off_while_it_thinks_loses_the_episode():
    with MockServer(lambda _: completion("<think>Doc 1: a", "length")) as server:
        episode, _ = play(["<search>a</search>", "b"], tool=[server.judge("simulated_search")])
    assert episode.finish is Finish.CRASH and "max_tokens" in episode.error
