from dataclasses import replace

from support.builders import TASK, batch, episode, prompt

from reinforge.core.records import Author, Episode, Role, Segment
from reinforge.strategies.logs import tokens
from reinforge.strategies.logs.tokens import token_rows


def letters(ids):
    return "".join(chr(ord("a") + index) for index in ids)


def test_a_group_with_spread_comes_first_and_dropped_ones_are_marked():
    context = prompt([0])
    flat, varied = ([episode(context, [1], r) for r in rewards] for rewards in ((1, 1), (0, 1)))
    drawn = replace(batch(flat, varied), dropped=batch(flat).groups)
    rows = [(row["group"], "dropped" in row) for row in token_rows(drawn, {}, letters)]
    assert rows == [(1, False), (0, False), (2, True)]


def test_turns_keep_their_observations_and_forks_their_shared_start():
    first = Segment((1, 2), Author.POLICY, prompt([0]))
    heard = Segment((3, 4), Author.ENVIRONMENT, first)
    one, two = (Episode(TASK, (Segment((n,), Author.POLICY, heard),)) for n in (5, 6))
    trace = {one: {"advantage": [0.5, 0.5, 0.5], "ratio": [1.23456, 1.0]}}
    (row,) = token_rows(batch([one, replace(two, role=Role.BASELINE)]), trace, letters)
    reply = row["replies"][0]
    assert reply["pieces"] == ["b", "c", "f"] and reply["turns"][1]["observation"] == "de"
    assert (reply["values"]["advantage"], reply["values"]["ratio"]) == (0.5, [1.235, 1, None])
    assert [segment["parent"] for segment in row["segments"]] == [None, 0, 1, 2, 2]
    assert row["replies"][1]["role"] == "baseline"


def test_a_huge_group_keeps_short_replies_whole_and_the_start_of_long_ones(monkeypatch):
    monkeypatch.setattr(tokens, "GROUP_TOKENS", 22)
    context = prompt([0])
    (row,) = token_rows(batch([episode(context, [1] * n) for n in (2, 50, 90)]), {}, letters)
    assert [(len(r["pieces"]), r["tokens"]) for r in row["replies"]] == [(2, 2), (10, 50), (10, 90)]
    assert [len(segment["ids"]) for segment in row["segments"]] == [1, 2, 10, 10]
