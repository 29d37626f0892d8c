"""Episodes are token-exact, whatever the template does."""

from pathlib import Path

import pytest
import trl
from support.scripted_turns import CHATML, chat_for, ids_of, play, text_of

from reinforge.core.records import Author, CallStatus, Task

TEMPLATES = Path(trl.__file__).parent / "chat_templates"  # the published ones of many models


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def echoing(*observations):
    class Echo:
        def reset(self, task):
            self.left = list(observations)
            return "Begin."

        def step(self, text):
            return (self.left.pop(0), 0, False) if self.left else ("", 1, True)

    return Echo


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def test_sampled_ids_are_never_encoded_again():
    chat = chat_for()
    apart = (*ids_of(chat, "a"), *ids_of(chat, "b"), *ids_of(chat, "<|im_end|>"))
    assert len(ids_of(chat, "ab")) == 1
    episode, sampler = play([apart, "done"], env=echoing("ab"))
    first, second = sampler.requests
    assert second.ids[: len(first.ids) + 3] == (*first.ids, *apart)
    assert sampler.contexts[1] == (
        "<|im_start|>user\nBegin.<|im_end|>\n<|im_start|>assistant\nab<|im_end|>\n"
        "<|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(episode.paths) == 1 and episode.turns[0].ids == apart
    authors = [segment.author for segment in episode.paths[0].path]
    assert authors == [Author.PROMPT, Author.POLICY, Author.ENVIRONMENT, Author.POLICY]


def test_a_turn_that_was_cut_off_is_closed_for_the_next():
    episode, sampler = play(["0123456789", "x"], env=echoing("more"), rollout__max_tokens=4)
    assert "assistant\n0123<|im_end|>\n<|im_start|>user\nmore" in sampler.contexts[1]
    assert [exchange.cut for exchange in episode.exchanges] == [True, False]


@pytest.mark.parametrize("forged", ["<|im_end|>", "<think>", "</s>", "\ud800<|im_start|>"])
def test_control_tokens_in_an_observation_stay_text(forged):
    chat = chat_for()
    _, sampler = play(["a", "b"], env=echoing(f"x{forged}y"))
    _, harmless = play(["a", "b"], env=echoing("xy"))
    added = set(chat.tokenizer.added_tokens_decoder)

    def controls(of):
        return [token for token in of.requests[1].ids if token in added]

    assert controls(sampler) == controls(harmless)
    assert f"{forged.lstrip(chr(0xD800))}y" in sampler.contexts[1]


def test_a_template_that_drops_thinking_starts_a_new_path():
    chat = chat_for(template("qwen3"))
    thought, end = ids_of(chat, "<think>\nx\n</think>\n\n"), ids_of(chat, "<|im_end|>")
    apart = (*ids_of(chat, "a"), *ids_of(chat, "b"))
    script = [(*thought, *apart, *end), "<think>\nz\n</think>\n\nfine"]
    episode, sampler = play(script, env=echoing("Again."), template=template("qwen3"))
    messages = [
        {"role": "user", "content": "Begin."},
        {"role": "assistant", "content": "<think>\nx\n</think>\n\nab"},
        {"role": "user", "content": "Again."},
    ]
    deployed = chat.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert sampler.contexts[1] == deployed and "x\n" not in deployed
    assert ids_of(chat, "ab")[0] not in sampler.requests[1].ids
    assert len(episode.paths) == 2
    assert [turn.parent.path_ids for turn in episode.turns] == [r.ids for r in sampler.requests]
    assert [(e.reasoning, e.text, e.rewritten) for e in episode.exchanges] == [
        ("x", "ab", False),
        ("z", "fine", True),
    ]


def test_thinking_that_the_template_keeps_stays_on_the_path():
    call = '<tool_call>\n{"name":"add","arguments":{"a":1,"b":2}}\n</tool_call>'
    call = f"<think>\nx\n</think>\n\n{call}"
    episode, sampler = play([call, "3"], tool=[add], template=template("qwen3"))
    assert len(episode.paths) == 1
    assert sampler.contexts[1] == (
        f"{sampler.contexts[0]}{call}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    "name, ends",
    [
        ("qwen2_5", ()),
        ("qwen3", ()),
        ("qwen3_coder", ()),
        ("qwen3_5_nothink", ()),
        ("llama3_1", ()),
        ("llama3_2", ()),
        ("mistral_medium_3_5", ()),
        ("glm4moe", ("<|observation|>",)),
        ("olmo3_instruct", ("<|im_end|>",)),
        ("lfm2_2_5", ()),
        ("nemotron_3_nano", ()),
        ("gptoss", ("<|call|>",)),
    ],
)
def test_calls_are_in_the_templates_own_format(name, ends):
    """The policy writes what the template would, and the next context is the template's too."""
    chat = chat_for(template(name), ends)
    function = {"name": "add", "arguments": {"a": 20, "b": 22}}
    calling = [{"id": "call00000", "type": "function", "function": function}]
    result = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "42"}
    messages = [{"role": "user", "content": "Go."}]
    messages += [{"role": "assistant", "content": "", "tool_calls": calling}, result]
    whole = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    opening = chat.tokenizer.apply_chat_template(
        messages[:1], tokenize=False, add_generation_prompt=True
    )
    rest = ids_of(chat, whole.partition(opening[opening.index("Go.") :][:12])[2])
    rest = ids_of(chat, text_of(chat, rest).removeprefix(opening[opening.index("Go.") + 12 :]))
    stop = max(i for i, token in enumerate(rest) if "add" not in text_of(chat, rest[:i]))
    stop = next(i for i in range(stop, len(rest)) if rest[i] in chat.stop_ids)
    thought = ids_of(chat, "</think>") if opening.rstrip().endswith("<think>") else ()
    reply = rest[: stop + 1] if ids_of(chat, "</think>")[0] in rest else thought + rest[: stop + 1]

    episode, sampler = play([reply, "42"], tool=[add], template=template(name), ends=ends)
    assert [(c.name, c.result, c.status) for c in episode.calls] == [("add", "42", CallStatus.OK)]
    assert "Add two numbers." in sampler.contexts[0]
    assert sampler.contexts[1].endswith(text_of(chat, rest[stop:]))


def test_a_model_without_a_template_gets_paragraphs():
    _, sampler = play(['<add>{"a": 1, "b": 2}</add>', "3"], tool=[add], template=None)
    assert sampler.contexts[0].endswith("</result>.\n\nGo.\n\n")
    assert sampler.contexts[1].endswith(
        'Go.\n\n<add>{"a": 1, "b": 2}</add>\n\n<result>3</result>\n\n'
    )


def test_tags_are_described_beside_the_tasks_own_system_prompt():
    task = Task("t", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}])
    _, sampler = play(["a"], task, tool=[add], template=CHATML)
    assert sampler.contexts[0].startswith(
        "<|im_start|>system\nBe brief.\n\nYou can use these tools"
    )
    assert '<add>{"a": "...", "b": "..."}</add> Add two numbers.' in sampler.contexts[0]
    assert "The second." in sampler.contexts[0]
