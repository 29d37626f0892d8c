"""The metrics and the rows of episodes with several turns."""

import json

from pytest import approx
from support import scripted_turns
from support.grading import TASK, grade, rewards

from reinforge.core.records import CallStatus, Episode, Exchange, Finish, Group, Task, ToolCall
from reinforge.strategies.logs.summary import episode_rows, group_metrics


def episode(*exchanges, finish=Finish.STOP, **fields):
    return Episode(TASK, (), finish, exchanges=exchanges, tools=("a", "b"), **fields)


def calling(*statuses, name="a", **fields):
    return Exchange(
        "", calls=tuple(ToolCall(name, {}, "", CallStatus(s)) for s in statuses), **fields
    )


def test_turns_calls_and_each_limit_are_counted():
    episodes = (
        episode(
            calling("ok", "timeout", shortened=True),
            Exchange("", cut=True, rewritten=True),
            finish=Finish.LENGTH,
        ),
        episode(calling("unknown", name="made up"), calling("not_run"), finish=Finish.TURNS),
        episode(calling("ok"), calling(), calling(cut=True), out_of_room=True),
        episode(finish=Finish.CRASH, error="it broke"),
    )
    metrics = group_metrics([Group(episodes)])
    expected = {
        "turns": 7 / 4, "tool_calls": 5 / 4, "tool_calls/a": 1, "tool_calls/b": 0, "crashed": 1 / 4,
        "calls/ok": 2 / 5, "calls/timeout": 1 / 5, "calls/unknown": 1 / 5, "calls/not_run": 1 / 5,
        "calls/malformed": 0, "calls/error": 0, "history_rewritten": 1 / 4, "limit/turns": 1 / 4,
        "limit/turn_tokens": 2 / 4, "limit/episode_tokens": 1 / 4, "limit/observation": 1 / 4,
        "limit/tool_time": 1 / 4,
    }  # fmt: skip
    single = group_metrics([Group((Episode(TASK, ()),))])
    assert {name: metrics[name] for name in metrics.keys() - single.keys()} == approx(expected)
    assert list(episode_rows([Group(episodes)]))[3]["error"] == "it broke"


def test_a_row_is_bounded_however_long_the_episode_and_keeps_its_ends():
    huge = "x" * 50_000
    turn = Exchange(huge, huge, (ToolCall(huge, {huge: huge}, huge),) * 20, huge, 0.0)
    (row,) = episode_rows([Group((episode(Exchange("first"), *[turn] * 98, Exchange("last")),))])
    assert len(json.dumps(row)) < 60_000
    assert (row["turn_count"], row["call_count"]) == (100, 98 * 20)
    first, second, *_, last = row["exchanges"]
    assert (first, last) == ({"turn": 0, "text": "first"}, {"turn": 99, "text": "last"})
    assert (len(second["calls"]), second["more_calls"], second["reward"]) == (2, 18, 0)


def test_no_text_that_a_grader_reads_holds_a_tools_result():
    def lookup(query: str):
        return "<answer>7</answer>"

    def sees_it(completion, reasoning, full_reply):
        return "7" in completion + reasoning + full_reply

    task = Task("t", "Answer like <answer>7</answer>.", "7")
    grader = rewards(it={"name": "exact", "extract": True}, seen=sees_it)
    silent, answering = (
        scripted_turns.play(["<lookup>x</lookup>", last], task, tool=[lookup])[0]
        for last in ("I give up.", "<answer>7</answer>")
    )
    assert silent.calls[0].result == "<answer>7</answer>"
    assert [e.reward for e in grade(grader, silent, answering)] == [0, 2]
