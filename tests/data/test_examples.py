"""Reading replies: TRL's formats and others, what is dropped, and what is refused."""

import json
from collections import Counter

import numpy as np
import pytest

from reinforge import UserError, read_tasks
from reinforge.data.conversation import OfflineReply
from reinforge.data.identity import digest
from reinforge.training.planning.inputs import load_data, reading_settings


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def read(rows, recipe, **settings):
    dropped = Counter()
    own = {f"data.{key}": value for key, value in settings.items()}
    return load_data(reading_settings(rows, own, recipe=recipe), dropped), dropped


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, "q"),
        ({"Question": "q", "Chosen": "yes", "Rejected": "no"}, "q"),
        ({"prompt": [user("q")], "chosen": [bot("yes")], "rejected": [bot("no")]}, [user("q")]),
        ({"chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")]}, [user("q")]),
        (
            {"prompt": "q", "chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")]}
            | {"messages": [user("q"), bot("yes")]},
            [user("q")],
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}]}
            | {
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            [user("q")],
        ),
        ({"input": "q", "output_1": "yes", "output_2": "no", "label": 1}, "q"),
        ({"input": "q", "output_1": "no", "output_2": "yes", "label": "2"}, "q"),
        ({"prompt": "q", "response_a": "no", "response_b": "yes", "winner": "model_b"}, "q"),
    ],
)
def test_the_layouts_of_a_pair(row, prompt):
    (example,), _ = read([row], "dpo")
    assert example.prompt == prompt and not example.whole
    assert [(r.role, r.text) for r in example.replies] == [("chosen", "yes"), ("rejected", "no")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "q", "completion": "7", "answer": "other"}, "q"),
        ({"prompt": [user("q")], "completion": [bot("7")]}, [user("q")]),
        ({"question": "q", "answer": 7}, "q"),
        ({"instruction": "q", "output": "7"}, "q"),
        ({"messages": [user("q"), bot("7"), user("thanks")]}, [user("q")]),
        ({"prompt": "q", "messages": [user("q"), bot("7")]}, [user("q")]),
        ({"text": "7", "label": 0}, "7"),
    ],
)
def test_the_layouts_of_a_demonstration(row, prompt):
    (example,), _ = read([row], "sft")
    assert (example.prompt, example.replies[0].text) == (prompt, "7")
    assert example.whole == ("text" in row)


def test_the_system_prompt_and_the_template_reach_a_prompt_within_the_replies():
    row = {"chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")]}
    (example,), _ = read([row], "dpo", system="be brief", template="Say: {prompt}")
    assert example.prompt == [{"role": "system", "content": "be brief"}, user("Say: q")]


def test_scored_replies_to_one_prompt_come_together(tmp_path):
    file = tmp_path / "scored.csv"
    file.write_text("prompt,completion,reward\na,x,1\nb,y,0.5\na,z,0\n")
    scores = [[(r.text, r.score) for r in e.replies] for e in read_tasks(file, recipe="a_lol")]
    assert scores == [[("x", 1), ("z", 0)], [("y", 0.5)]]


def test_empty_identical_and_tied_pairs_are_dropped_and_counted():
    sides = [("q", "a", "b", 1), ("q", " ", "b", 1), ("", "a", "b", 1), ("q", "a", None, 2)]
    sides += [("q", "a", "a", 1), ("q", "a", "b", "tie")]
    rows = [dict(zip(("input", "output_1", "output_2", "label"), s, strict=True)) for s in sides]
    examples, dropped = read(rows, "dpo")
    assert len(examples) == 1 and dropped == {"empty": 3, "identical": 1, "tied": 1}
    with pytest.raises(UserError, match=r"No example .* is left to learn from: 3 empty, 1 ident"):
        read(rows[1:], "dpo")


@pytest.mark.parametrize(
    ("recipe", "rows", "message"),
    [
        ("dpo", [{"input": "q", "output_1": "a", "output_2": "b", "label": 0}], "Write 1 or a"),
        (
            "dpo",
            [{"chosen": [user("q"), bot("a")], "rejected": [user("r"), bot("b")]}],
            "start diff",
        ),
        ("dpo", [{"prompt": "q", "chosen": ["a"], "rejected": "b"}], r"row 1: the reply \('chosen"),
        ("a_lol", [{"prompt": "q", "completion": "a", "reward": "high"}], "Write a number"),
        (
            "kto",
            [{"prompt": "q", "completion": "a", "label": v} for v in (True, "no", "ture")],
            "row 3: label is 'ture'",
        ),
        ("sft", [{"prompt": "q"}], "no replies to imitate"),
        ("sft", [{"prompt": "q", "completion": "\ud83d"}], "half of a Unicode"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row(recipe, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows, recipe)


@pytest.mark.parametrize("name", ["llmbar_natural", "mtbench_human_200"])
def test_real_preferences_load_as_they_are(shared_data, name):
    file = shared_data / "preference" / f"{name}.json"
    rows = json.loads(file.read_text())
    examples, dropped = read(str(file), "dpo")
    winners = [row[f"output_{row['label']}"] for row in rows if row["output_1"] != row["output_2"]]
    assert len(examples) + dropped.total() == len(rows) and dropped.total() < 3
    assert {example.replies[0].text for example in examples} <= set(winners)
    assert examples[0].replies[0].text == winners[0]


def test_a_chat_that_a_data_frame_holds_as_an_array_is_a_prompt():
    chat = [{"role": "system", "content": "Be brief."}, user("q")]
    examples, _ = read([{"prompt": np.array(chat), "chosen": "yes", "rejected": "no"}], "dpo")
    assert [example.prompt for example in examples] == [chat]


def test_a_reply_has_the_digest_that_stored_runs_were_written_with():
    assert digest([OfflineReply("4", score=1.0)]) == "e498469e04224dd5"
