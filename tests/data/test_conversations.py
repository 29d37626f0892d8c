"""Other trainers' rows, and the columns beside a prompt, are read alike by every recipe."""

import csv
import json
from collections import Counter

import pytest

from reinforge import UserError, read_tasks
from reinforge.config.settings import DataSettings
from reinforge.data.tasks import load_tasks
from reinforge.rewards.verifiers.choice import choice
from reinforge.training.planning.inputs import load_data, reading_settings


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def user(text):
    return said("user", text)


def bot(text, **more):
    return said("assistant", text, **more)


def one(row, recipe=None, reward=None, **settings):
    own = {f"data.{key}": value for key, value in settings.items()}
    (task,) = read_tasks([row], recipe=recipe, reward=reward, set=own)
    return task


STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": STOCK}]
PEN = {"name": "stock", "arguments": {"item": "pen"}}
CALL = {"id": "call00000", "type": "function", "function": PEN}
REPLIES = {
    None: {"answer": "14"},
    "sft": {"output": "14"},
    "dpo": {"chosen": "14", "rejected": "15"},
    "kto": {"output": "14", "kto_tag": True},
}
EARLIER = [said("system", "Digits only."), user("3+4?"), bot("7")]


@pytest.mark.parametrize("recipe", REPLIES)
@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize(
    "asked",
    [
        {"system": "Digits only.", "history": [["3+4?", "7"]], "instruction": "Doubled?"},
        {"System Prompt": "Digits only.", "chat_history": EARLIER[1:], "question": "Doubled?"},
        {"history": EARLIER, "prompt": [user("Doubled?")]},
        {"messages": [said("developer", "Digits only."), *EARLIER[1:], user("Doubled?")]},
        {
            "system": "Digits only.",
            "conversations": [
                {"from": side, "value": text}
                for side, text in (("human", "3+4?"), ("gpt", "7"), ("human", "Doubled?"))
            ],
        },
    ],
)
def test_every_recipe_reads_the_same_conversation(tmp_path, asked, as_csv, recipe):
    rows = [asked | REPLIES[recipe] | {"tools": [STOCK], "chat_template_kwargs": {"think": False}}]
    if as_csv:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in rows[0].values()]
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], cells])
    (task,) = read_tasks(tmp_path / "a.csv" if as_csv else rows, recipe=recipe)
    assert task.prompt == [*EARLIER, user("Doubled?")]
    assert task.template_args == {"tools": TOOLS, "think": False}
    assert (task.replies[0].text if recipe else task.answer) == "14"


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["car", "apple"], "answer": 1},
        {"Options": '["car", "apple"]', "answer": "1"},
        {"options": ["A)car", "B)apple"], "correct": "B", "rationale": "Apples grow."},
        {"options": {"B": "apple", "A": "car", "C": None}, "answer_idx": "B"},
        {"choices": {"text": ["car", "apple"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"text": "car", "ok": 0}, {"text": "apple", "ok": 1}], "answer": "apple"},
        {"endings": ["car", "apple"], "label": "1"},
        {"A": "car", "B": "apple", "C": "", "answer": "B", "solution": "Apples grow."},
        {"option_a": "car", "option_b": "apple", "answer": "b"},
        {"option1": "car", "option2": "apple", "answer": 2},
    ],
)
def test_options_are_shown_with_the_letters_that_choice_grades(columns):
    task = one({"question": "Which is a fruit?"} | columns)
    assert task.prompt == "Which is a fruit?\nA. car\nB. apple"
    row = {**task.columns, "answer": task.answer}
    assert [choice(reply, **row).value for reply in ("A", "B", "apple")] == [0, 1, 1]


def test_a_number_that_could_count_from_0_or_1_is_refused():
    row = {"question": "Fruit?", "option1": "car", "option2": "apple", "answer": 1}
    assert "could mean ['A', 'B']" in choice("A", **row).detail
    with pytest.raises(UserError, match="Write its letter"):
        one(row, "sft")


def test_an_index_is_imitated_as_its_letter():
    row = {"question": "Fruit?", "choices": ["car", "apple"], "answer": 1}
    assert one(row, "sft").replies[0].text == "B"


WHO = {"question": "Who?", "answer": "Ann"}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (WHO | {"context": "Ann wrote it."}, "Ann wrote it.\n\nWho?"),
        ({"question": "Ann?", "passage": "Ann did.", "answer": True}, "Ann did.\n\nAnn?"),
        (
            WHO | {"article": "Ann did.", "options": ["Ann", "Bo"]},
            "Ann did.\n\nWho?\nA. Ann\nB. Bo",
        ),
        (WHO | {"contexts": '["One.", "Two."]'}, "One.\n\nTwo.\n\nWho?"),
        (WHO | {"context": {"title": ["T"], "sentences": [["a.", "b."]]}}, "T\na. b.\n\nWho?"),
        (WHO | {"passages": [{"passage_text": "One.", "is_selected": 1}]}, "One.\n\nWho?"),
        ({"instruction": "Who?", "context": "", "response": "Ann"}, "Who?"),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add 1 2: 3"}, "Add.\n1 2"),
        ({"instruction": "Add.", "input": "", "output": "3"}, "Add."),
        ({"instruction": "", "input": "1 + 2", "output": "3"}, "1 + 2"),
        ({"ctx": "He", "endings": ["ran", "sat"], "label": "0"}, "He\nA. ran\nB. sat"),
        ({"prompt": "Ann did. Who?", "context": "Ann did."}, "Ann did. Who?"),
        ({"prompt": "(A) x (B) y?", "choices": ["x", "y"]}, "(A) x (B) y?"),
        ({"prompt": "x or y?", "choices": ["x", "y"]}, "x or y?\nA. x\nB. y"),
        ({"prompt": "2 + 3?", "a": 2, "b": 3, "answer": 5}, "2 + 3?"),
        ({"prompt": "Sum?", "a": 2, "b": 3, "c": 4, "d": 5, "answer": 14}, "Sum?"),
        ({"prompt": "Join.", "a": "foo", "b": "bar", "answer": "foobar"}, "Join."),
        ({"prompt": "2 + 3?", "op1": 2, "op2": 3, "answer": 5}, "2 + 3?"),
        ({"prompt": "2 + 3?", "sol1": "It is 5.", "sol2": "Five.", "answer": "5"}, "2 + 3?"),
        ({"prompt": "2 + 3?", "sol1": "It is 5.", "sol2": "Five."}, "2 + 3?"),
        ({"prompt": "Write a story.", "story": "Once..."}, "Write a story."),
        ({"prompt": "Go.", "options": {"size": 3, "seed": 1}, "tools": ["search"]}, "Go."),
        (WHO | dict.fromkeys(["solution", "rationale", "explanation", "support"], "Ann."), "Who?"),
    ],
)
def test_the_model_is_shown_what_the_task_needs_and_nothing_else(row, prompt):
    task = one(row)
    assert (task.prompt, task.template_args) == (prompt, {})


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"template": "{prompt} Go."}, "Text.\n\nWho?\nA. Ann\nB. Bo Go."),
        ({"template": "{prompt} ({context})"}, "Who?\nA. Ann\nB. Bo (Text.)"),
        ({"template": "{question}"}, "Who?"),
        (
            {"template": "{prompt} {lettered_choices}", "reward": "choice"},
            "Text.\n\nWho? A. Ann\nB. Bo",
        ),
        ({"hidden_columns": "context"}, "Who?\nA. Ann\nB. Bo"),
        ({"answer_column": "context"}, "Who?\nA. Ann\nB. Bo"),
        ({"version": 1}, "Who?"),
    ],
)
def test_settings_place_or_hide_a_column(settings, prompt):
    assert one(WHO | {"context": "Text.", "choices": ["Ann", "Bo"]}, **settings).prompt == prompt


def test_a_misspelt_hidden_column_is_refused():
    with pytest.raises(UserError, match=r"no column 'contxt' .* Did you mean 'context'"):
        one(WHO | {"context": "Ann."}, hidden_columns="contxt")


@pytest.mark.parametrize("ending", [[user("Who?")], [user("Who?"), bot("Ann")]])
def test_a_history_that_runs_on_to_the_answer_is_cut_before_the_question(ending):
    assert one(WHO | {"history": [*EARLIER, *ending]}).prompt == [*EARLIER, user("Who?")]


@pytest.mark.parametrize(
    "row", [{"instruction": "2+2?", "output": "5"}, {"messages": [user("2+2?"), bot("5")]}]
)
def test_a_bad_reply_is_no_answer_for_a_reward(row):
    assert [one(row | {"kto_tag": tag}).answer for tag in (False, True)] == [None, "5"]


def test_the_policy_is_not_shown_a_judges_reference():
    settings = {"reward.judge.name": "judge", "reward.judge.reference": "context"}
    assert read_tasks([WHO | {"context": "Ann."}], set=settings)[0].prompt == "Who?"


def test_a_rows_system_prompt_beats_the_setting():
    task = one({"system": "Answer in French.", "prompt": "Hi"}, system="Be brief.")
    assert task.prompt == [said("system", "Answer in French."), user("Hi")]


@pytest.mark.parametrize(
    "calling",
    [
        bot("", tool_calls=[{"function": PEN | {"arguments": '{"item": "pen"}'}}]),
        {"role": "assistant", "tool_calls": json.dumps([PEN])},
        bot(None, function_call=PEN | {"arguments": '{"item": "pen"}'}),
        {"from": "function_call", "value": json.dumps(PEN)},
        {"from": "function_call", "value": f"<tool_call>{json.dumps([PEN])}</tool_call>"},
    ],
)
def test_a_call_has_one_form(calling):
    asked = [user("Pens?"), calling]
    example = one({"messages": [*asked, {"from": "observation", "value": "12"}, bot("12.")]}, "sft")
    result = said("tool", "12", name="stock", tool_call_id="call00000")
    assert example.prompt == [user("Pens?"), bot("", tool_calls=[CALL]), result] and example.history
    assert one({"messages": asked}).answer == [PEN]


@pytest.mark.parametrize(
    "reply",
    [
        *(bot("4", **{key: "Add."}) for key in ("reasoning_content", "reasoning", "thinking")),
        bot(
            [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}], tool_calls=[]
        ),
    ],
)
def test_reasoning_has_one_form(reply):
    example = one({"messages": [user("2+2?"), reply]}, "sft")
    assert example.replies[0].content == [bot("4", reasoning_content="Add.")]


def test_the_assistant_may_speak_twice_in_a_row():
    chat = [user("Pens?"), bot("I will look."), bot("", tool_calls=[CALL])]
    assert one({"messages": chat}, "sft").prompt == chat[:2]


def test_a_chat_ends_at_its_last_message_with_weight():
    rows = [[user("a"), bot("b", weight=1.0), user("c"), bot("d", weight=0)]]
    rows = [{"messages": chat} for chat in (*rows, [user("a"), bot("b", weight=0)])]
    (example,) = load_data(reading_settings(rows, recipe="sft"), dropped := Counter())
    assert (example.prompt, example.replies[0].text) == ([user("a")], "b")
    assert dropped == {"with weight 0": 1} and one(rows[1]).answer is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("a"), bot("b", weight=0)]}, "1 with weight 0. Give `weight` 1"),
        ({"prompt": "a", "completion": [bot("b", weight=0)]}, "1 with weight 0"),
        ({"messages": [user("a"), bot("b", weight=0.5)]}, "message 2: .* has weight = 0.5"),
        ({"messages": [user("a"), bot("", tool_calls=[PEN | {"arguments": "{"}])]}, "tool call"),
        ({"prompt": "a", "completion": "b", "tools": '[{"name": '}, "`tools` must be a list"),
        ({"prompt": "a", "completion": "b", "chat_template_kwargs": "x"}, "must be an object"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        one(row, "sft")


@pytest.mark.parametrize("name", ["kto_tag", "label"])
def test_alpaca_rows_with_a_verdict_are_good_and_bad_replies(name):
    rows = [{"instruction": "2+2?", "output": "5", name: False}]
    rows.append({"instruction": "3+3?", "output": "6", name: True})
    replies = [reply for task in read_tasks(rows, recipe="kto") for reply in task.replies]
    assert [(r.text, r.role) for r in replies] == [("5", "rejected"), ("6", "chosen")]


@pytest.mark.parametrize("recipe", [None, "dpo"])
@pytest.mark.parametrize(
    "row",
    [
        {"tools": TOOLS, "chosen": [*EARLIER[:2], bot("7")], "rejected": [*EARLIER[:2], bot("8")]},
        {"input": {"messages": EARLIER[:2], "tools": TOOLS}}
        | {"preferred_output": [bot("7")], "non_preferred_output": [bot("8")]},
        {"system": "Digits only.", "tools": json.dumps([STOCK])}
        | {"conversations": [{"from": "human", "value": "3+4?"}]}
        | {"chosen": '{"from": "gpt", "value": "7"}', "rejected": {"from": "gpt", "value": "8"}},
    ],
)
def test_a_pair_has_the_same_prompt_in_rl(row, recipe):
    task = one(row, recipe)
    assert (task.prompt, task.template_args) == (EARLIER[:2], {"tools": TOOLS})
    assert not recipe or [reply.text for reply in task.replies] == ["7", "8"]


def test_verls_columns_may_be_json_in_cells():
    row = {"prompt": json.dumps([user("1+1?")]), "reward_model": '{"ground_truth": "2"}'}
    assert (one(row).prompt, one(row).answer) == ([user("1+1?")], "2")


def test_replies_under_different_tools_are_not_compared():
    rows = [{"prompt": "a", "completion": "b", "reward": 1, "tools": t} for t in (TOOLS, None)]
    assert len(read_tasks(rows, recipe="a_lol")) == 2


def test_a_stored_run_keeps_its_prompts_and_ids():
    """The ids are those that the last release gave."""
    calling = bot("", tool_calls=[{"function": PEN | {"arguments": "{}"}}], reasoning="x")
    chat = [said("developer", "d"), user("a"), calling, said("tool", "b"), user("c"), bot("d")]
    row = {"messages": chat, "system": "s", "context": "t", "choices": ["x", "y"], "tools": [STOCK]}
    (task,) = load_tasks(DataSettings(source=[row], version=1))
    assert (task.prompt, task.template_args, task.id) == (chat[:-1], {}, "f2b7025a466bdb7d")
    example = one(row, "sft", version=1)
    assert (example.template_args, example.id) == ({"tools": [STOCK]}, "0f229aedaabc69f7")


def test_a_stored_run_keeps_its_lettered_choices():
    row = {"question": "Fruit?", "options": ["A)car", "B)apple"], "answer": "B"}
    settings = {"reward": "choice", "template": "{lettered_choices}"}
    assert one(row, version=1, **settings).prompt == "A. A)car\nB. B)apple"
    assert one(row, **settings).prompt == "A. car\nB. apple"
