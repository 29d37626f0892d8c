"""From other trainers' rows to the text that a model with Qwen2.5's template is trained on."""

import json
import logging
import re
from pathlib import Path

import pytest
import transformers
import trl
from support import offline_data, tiny

import reinforge

END = "<|im_end|>"
PEN = '{"name": "stock", "arguments": {"item": "pen"}}'
CALLED = f"<tool_call>\n{PEN}\n</tool_call>{END}"
TOOLS = [{"type": "function", "function": {"name": "stock"}}]
SAMPLING = {"rollout.prompts": 1, "rollout.group_size": 2, "rollout.max_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    core = tiny.byte_tokenizer()
    core.add_special_tokens(["<|im_start|>", END])
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=core, eos_token=END, chat_template=template
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    folder = tmp_path_factory.mktemp("qwen")
    tiny.save_model(folder, eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def check(model, tmp_path):
    """Gives the first prompt that `train --check` shows, and the turns that are trained."""

    def run(*rows, settings=None, **flags):
        shown, data = [], offline_data.write(tmp_path / "rows.jsonl", rows)
        settings = offline_data.SMALL | (SAMPLING if "reward" in flags else {}) | (settings or {})
        result = reinforge.check(model=model, data=data, set=settings, show=shown.append, **flags)
        replies = [text.partition("\n")[2] for text in shown if text.startswith("Trained on")]
        return result.prompt, [t.strip() for reply in replies for t in reply.split("[...]")]

    return run


def turns_in(prompt):
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def test_arguments_that_are_json_text_are_trained_as_an_object(check):
    call = {"type": "function", "function": {"name": "stock", "arguments": '{"item": "pen"}'}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    row = {"messages": [{"role": "user", "content": "Pens?"}, calling]}
    assert check(row, recipe="sft")[1] == [CALLED]


def test_system_and_history_columns_are_in_the_prompt(check):
    row = {"system": "Digits only.", "history": [["3+4?", "7"]], "instruction": "Doubled?"}
    prompt, trained = check(row | {"output": "14"}, recipe="sft")
    said = [("system", "Digits only."), ("user", "3+4?"), ("assistant", "7"), ("user", "Doubled?")]
    assert (turns_in(prompt), trained) == (said, [f"14{END}"])


def test_sharegpts_call_and_last_reply_are_trained(check):
    said = {"human": "Pens?", "function_call": PEN, "observation": "12", "gpt": "Twelve."}
    row = {"conversations": [{"from": side, "value": text} for side, text in said.items()]}
    prompt, trained = check(row | {"system": "Count.", "tools": json.dumps(TOOLS)}, recipe="sft")
    assert trained == [CALLED, f"Twelve.{END}"]
    assert turns_in(prompt)[0][1].startswith("Count.") and json.dumps(TOOLS[0]) in prompt


@pytest.mark.parametrize(("version", "replies"), [(2, "4"), (1, "54")])
def test_a_message_of_weight_0_is_not_trained_on(check, version, replies):
    messages = [
        {"role": "user", "content": "2+2?"},
        {"role": "assistant", "content": "5", "weight": 0},
        {"role": "user", "content": "Try again."},
        {"role": "assistant", "content": "4", "weight": 1},
    ]
    _, trained = check({"messages": messages}, recipe="sft", settings={"data.version": version})
    assert trained == [text + END for text in replies]


@pytest.mark.parametrize("name", ["kto_tag", "label"])
def test_kto_learns_from_alpaca_rows_with_a_verdict(model, tmp_path, name):
    rows = [{"instruction": "2+2?", "output": "5", name: False}]
    rows.append({"instruction": "3+3?", "output": "6", name: True})
    run = offline_data.train("kto", model, rows, tmp_path / "run", 1)
    assert (run.info["examples"], run.info["dropped"]) == (2, {})


def test_rl_shows_a_rows_tools(check):
    row = {"prompt": "Pens?", "tools": TOOLS, "answer": [{"name": "stock", "arguments": {}}]}
    prompt, _ = check(row, reward="tool_calls")
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in prompt


@pytest.mark.parametrize(
    ("row", "reward", "said"),
    [
        (
            {"question": "Fruit?", "choices": ["car", "apple"], "answer": 1},
            "choice",
            [("user", "Fruit?\nA. car\nB. apple")],
        ),
        (
            {"question": "Who wrote it?", "context": "Ann wrote it.", "answer": "Ann"},
            "exact",
            [("user", "Ann wrote it.\n\nWho wrote it?")],
        ),
        (
            {"system": "Answer in French.", "prompt": "Hi"},
            offline_data.digits,
            [("system", "Answer in French."), ("user", "Hi")],
        ),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "math", [("user", "Add.\n1 2")]),
    ],
)
def test_rl_shows_the_columns_that_the_task_needs(check, caplog, row, reward, said):
    prompt, _ = check(row, reward=reward)
    assert turns_in(prompt)[-len(said) :] == said
    assert "is not shown" not in caplog.text


def by_level(completion, hard_level):
    return len(completion) * hard_level


def test_a_column_that_nothing_reads_is_named(check, caplog):
    row = {"question": "Who?", "Hard Level": 2, "table": "x", "rationale": "It is Ann."}
    with caplog.at_level(logging.WARNING, "reinforge"):
        prompt, _ = check(row, reward=by_level)
    assert "no reward reads, the columns 'table', 'rationale'." in caplog.text
    assert "Ann" not in prompt


def test_a_column_that_a_part_declares_is_not_called_unused(check, caplog):
    @reinforge.needs(columns=["level"])
    def hard_only(groups):
        return [group for group in groups if group.episodes[0].task["level"] == "hard"]

    row = {"prompt": "Room?", "answer": "4", "level": "hard", "guest": "Ann"}
    check(row, reward="exact", settings={"strategy.batch.hard_only": hard_only})
    assert "no reward reads, the column 'guest'." in caplog.text


def test_a_column_is_not_called_unused_if_a_tool_is_given_the_task(check, caplog):
    def lookup(name: str, task) -> str:
        """Finds a guest."""
        return task["guest"]

    check({"prompt": "Room?", "answer": "4", "guest": "Ann"}, reward="exact", tool=lookup)
    assert "is not shown" not in caplog.text
