"""Every chat template that trl ships: a chat is rendered, trained and read back."""

import asyncio
import functools
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import trl
from support import builders, tiny
from support.scripted_turns import Scripted, chat_for, ids_of, play, text_of

import reinforge
from reinforge import Task, UserError
from reinforge.config.settings import ModelSettings
from reinforge.core.records import ToolCall
from reinforge.envs.single_turn import run_episode
from reinforge.models.text.chat import Chat
from reinforge.models.text.demonstrations import demonstration
from reinforge.models.text.reasoning import read_written
from reinforge.rewards.grader import Grader
from reinforge.rewards.verifiers.tool_use import tool_calls

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = r"<\|[\w.\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
TYPES = {"item": "string", "shelf": "string", "count": "integer"}
PROPERTIES = {name: {"type": kind, "description": "x"} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["item"]}
FUNCTION = {"name": "stock", "description": "Counts goods.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "stock", "arguments": {"item": "pen", "shelf": "7", "count": 2}}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Pens?"}]
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]}
# The families that have no form of their own for a call, and so get <tool_call> tags.
TAGGED = re.compile(
    r"cohere|deepseek_r1|deepseekv3_v3|gemma3?(_training)?$|idefics|lfm2(_v3)?(_training)?$"
    r"|llama3(_1_v2)?(_training)?$|llava|mistral(_v\d)?(_training)?$|olmo3_think|phi"
    r"|qwen2(_base|_5_vl)?(_training)?$|smol"
)


def chat_with(template, **settings):
    """A tokenizer of bytes, with the control tokens that the template names."""
    core = tiny.byte_tokenizer()
    core.add_special_tokens(sorted({*re.findall(CONTROL, template)}))
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    source = SimpleNamespace(
        tokenizer=tokenizer,
        settings=ModelSettings(name="tiny", **settings),
        vision=None,
        config=SimpleNamespace(is_encoder_decoder=False),
        end_ids=frozenset([tokenizer.eos_token_id]),
    )
    return Chat(source)


@functools.cache
def chat_of(name):
    return chat_with((FOLDER / f"{name}.jinja").read_text())


def trained(chat, replies, asked=ASKED):
    episode = demonstration(Task("", asked, origin="line 3"), replies, chat)
    return [chat.tokenizer.decode(turn.ids) for turn in episode.turns]


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_is_rendered_trained_and_read_back(name):
    chat, task = chat_of(name), Task("", ASKED, template_args={"tools": TOOLS})
    replies = [
        CALLING | {"reasoning_content": "Look it up."},
        {"role": "tool", "content": "1234"},
        {"role": "assistant", "content": "Plenty.", "reasoning_content": "That is many."},
    ]
    turns = demonstration(task, replies, chat, spelled=False).turns
    contexts = [chat.tokenizer.decode(turn.parent.path_ids) for turn in turns]
    assert all(text in contexts[0] for text in ("Be brief.", "Counts goods.", "Pens?"))
    assert "1234" in contexts[1].partition("Pens?")[2].partition("shelf")[2]
    assert ("<result>1234</result>" in contexts[1]) == bool(TAGGED.match(name))

    def as_sampled(turn):
        return turn.ids[: next(n for n, token in enumerate(turn.ids) if token in chat.stop_ids)]

    call, answer = (chat.read(turn.parent.path_ids, as_sampled(turn), TOOLS) for turn in turns)
    assert (call.reasoning, call.calls) == ("Look it up.", (ToolCall(**CALL),))
    assert (answer.reasoning, answer.completion.strip()) == ("That is many.", "Plenty.")
    assert not answer.calls
    assert "stock" not in chat.tokenizer.decode(turns[1].ids)

    # And with no model, as `reinforge score` reads them.
    texts = (chat.tokenizer.decode(as_sampled(turn)) for turn in turns)
    call, answer = (read_written(text, ("<think>", "</think>")) for text in texts)
    assert tool_calls(call.completion, [CALL]).value == 1
    assert (answer.reasoning, answer.completion.strip()) == ("That is many.", "Plenty.")


def graded(name, reply, task, reward):
    """As training draws and grades a reply, which is cut at its first stop token."""
    chat, settings = chat_of(name), builders.settings(reward=reward)
    ids = ids_of(chat, reply)
    ids = ids[: next(n for n, token in enumerate(ids, 1) if token in chat.stop_ids)]
    sampling = replace(settings.rollout.sampling(chat.stop_ids), max_tokens=999)

    async def run(rewards):
        sampler = Scripted(chat, [ids])
        episode = await run_episode(task, chat.prompt(task), chat, sampler, sampling, 0)
        return await rewards.score([episode])

    with Grader(settings.reward, {}, settings.grading, max_tokens=999) as rewards:
        return asyncio.run(run(rewards))[0]


ANALYSIS = "<|channel|>analysis<|message|>Easy one.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Paris<|return|>"


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "completion"),
    [
        ("gptoss", ANALYSIS + FINAL, "Easy one.", "Paris"),
        ("gptoss", FINAL, "", "Paris"),
        ("gptoss", 2 * ANALYSIS + FINAL, "Easy one.\nEasy one.", "Paris"),
        ("gptoss", "<|channel|>analysis<|message|>Paris<|return|>", "Paris", ""),
        ("gemma4_v2", "<|channel>thought\nEasy.<channel|>Paris<turn|>", "Easy.", "Paris"),
        ("mistral_medium_3_5", "[THINK]Easy.[/THINK]Paris</s>", "Easy.", "Paris"),
        ("mistral_medium_3_5", "<think>Easy.</think>Paris</s>", "Easy.", "Paris"),
        ("mistral_medium_3_5", "[THINK]Paris</s>", "Paris", ""),
    ],
)
def test_rewards_get_the_answer_alone(name, reply, reasoning, completion):
    episode = graded(name, reply, Task("", "Capital of France?", "Paris"), "exact")
    assert (episode.reasoning, episode.completion) == (reasoning, completion)
    assert episode.reward == bool(completion)


def test_score_reads_channels_with_no_model():
    rows = [{"answer": "Paris", "completion": ANALYSIS + FINAL}]
    assert [row.score for row in reinforge.score(rows, reward="exact").rows] == [1]


XML = "<tool_call><function=stock><parameter=item>pen</parameter>{}</function></tool_call>"
HARMONY = (
    "<|channel|>commentary<|message|>A moment.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.stock <|constrain|>json<|message|>{"item":"pen"}<|call|>'
)


@pytest.mark.parametrize(
    ("name", "reply", "arguments", "expected"),
    [
        ("qwen3_5_nothink", XML.format(""), {}, 1),
        ("qwen3_5_nothink", XML.format("<parameter=n>2</parameter>"), {"n": 2}, 1),
        ("qwen3_5_nothink", XML.format("<parameter=n>2</parameter>"), {"n": "2"}, 1),
        ("qwen3_5_nothink", XML.format("<parameter=n>2</parameter>"), {"n": 3}, 3 / 4),
        ("qwen3_5_nothink", "<tool_call><function=stock><parameter=item>pen", {}, 0),
        (
            "qwen2_5",
            '<tool_call>{"name":"stock","arguments":{"item":"pen","n":"2"}}',
            {"n": 2},
            0.75,
        ),
        ("gptoss", ANALYSIS + HARMONY, {}, 1),
    ],
)
def test_tool_calls_reads_a_models_own_syntax(name, reply, arguments, expected):
    answer = [{"name": "stock", "arguments": {"item": "pen"} | arguments}]
    assert graded(name, reply + "</s>", Task("", "Pens?", answer), "tool_calls").reward == expected
    (row,) = reinforge.score([{"answer": answer, "completion": reply}], reward="tool_calls").rows
    assert row.score == expected


# Like Mistral Nemo's: the system's text goes in the last message, if that is the user's.
MOVES_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}]</s>'
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("given", "shown"), [("abcdefgh1", "abcdefgh1"), (None, "call00000"), ("call_1", "call00000")]
)
def test_a_call_is_trained_where_the_template_moves_the_system_message(given, shown):
    chat, function = chat_with(MOVES_SYSTEM), {"name": "stock", "arguments": {"item": "pen"}}
    call = CALLING | {"tool_calls": [{"id": given, "function": function}]}
    assert chat.render(Task("", ASKED)) == "[INST]Be brief. Pens?[/INST]"
    assert trained(chat, [call]) == [
        f'[TOOL_CALLS][{{"name": "stock", "arguments": {{"item": "pen"}}, "id": "{shown}"}}]</s>'
    ]
    result = {"role": "tool", "tool_call_id": given, "content": "12"}
    assert chat.render(Task("", [*ASKED, call, result])).endswith(f"[TOOL_RESULTS]{shown} 12")


THINKING = {"role": "assistant", "reasoning_content": "Add them.", "content": "4"}


def test_reasoning_is_trained_where_the_template_does_not_read_it():
    (text,) = trained(chat_of("deepseek_r1_distill"), [THINKING])
    assert text == "Add them.\n</think>\n\n4<｜end▁of▁sentence｜>"


def test_a_message_of_weight_0_is_only_context():
    chat, said = chat_of("qwen2_5"), {"role": "assistant", "content": "5", "weight": 0}
    replies = [said, {"role": "user", "content": "Again."}, said | {"content": "4", "weight": 1}]
    (turn,) = demonstration(Task("", "2+2?"), replies, chat).turns
    assert text_of(chat, turn.ids) == "4<|im_end|>\n"
    assert "assistant\n5<|im_end|>" in text_of(chat, turn.parent.path_ids)


@pytest.mark.parametrize(
    ("name", "arguments", "reply", "why"),
    [
        ("gptoss", {}, CALLING | {"tool_calls": 2 * CALLING["tool_calls"]}, "one tool call a"),
        ("llama3_1", {}, CALLING | {"content": "A moment."}, "leaves out the text beside"),
        ("qwen3", {"enable_thinking": False}, THINKING, "Turn thinking on"),
    ],
)
def test_what_a_template_cannot_write_is_refused(name, arguments, reply, why):
    chat = chat_with((FOLDER / f"{name}.jinja").read_text(), template_args=arguments)
    with pytest.raises(UserError, match=f"line 3: .*{why}"):
        trained(chat, [reply])


def stock(item: str, shelf: str, count: int) -> str:
    """Counts goods.

    Args:
        item: x
        shelf: x
        count: x
    """
    return "1234"


@pytest.mark.parametrize(
    "name",
    ["gptoss", "gemma4", "deepseekv4_1_flash", "mistral_large_4", "glm5", "muse_spark", "inkling"],
)
def test_an_episode_with_tools_has_the_contexts_that_the_template_writes(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    chat, task = chat_for(template), Task("", ASKED, template_args={"tools": TOOLS})
    messages = [CALLING | {"reasoning_content": "Look."}, {"role": "tool", "content": "1234"}]
    turns = demonstration(task, [*messages, THINKING], chat).turns
    script = [t.ids[: [i in chat.stop_ids for i in t.ids].index(True) + 1] for t in turns]
    options = {"tool": [stock], "template": template, "rollout__max_tokens": 999}
    episode, sampler = play(script, Task("", ASKED), **options)
    assert [(call.arguments, call.result) for call in episode.calls] == [
        (CALL["arguments"], "1234")
    ]
    assert (episode.reasoning, episode.completion, len(episode.paths)) == ("Add them.", "4", 1)
    expected = text_of(chat, turns[1].parent.path_ids)
    assert sampler.contexts[1].partition("Pens?")[2] == expected.partition("Pens?")[2]


@pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling", "gemma4"])
@pytest.mark.parametrize("said", [THINKING, {"role": "assistant", "content": "4"}])
def test_an_answer_becomes_history_as_the_template_writes_it(name, said):
    class Twice:
        def reset(self, task):
            return "Begin."

        def step(self, text):
            return "Again.", 0, text != "4"

    template = (FOLDER / f"{name}.jinja").read_text()
    chat, asked = chat_for(template), [{"role": "user", "content": "Begin."}]
    (turn,) = demonstration(Task("", asked), [said], chat).turns
    reply = turn.ids[: [i in chat.stop_ids for i in turn.ids].index(True) + 1]
    _, sampler = play([reply, "x"], env=Twice, template=template, rollout__max_tokens=999)
    history = [*asked, said, {"role": "user", "content": "Again."}]
    assert sampler.contexts[1] == chat.render(Task("", history))


def test_an_episode_gets_the_rows_template_arguments_and_tools():
    def described(name, description):
        return {"type": "function", "function": {"name": name, "description": description}}

    tools = [described("stock", "The row's."), described("price", "Costs.")]
    task = Task("", "Pens?", template_args={"tools": tools, "enable_thinking": False})
    _, sampler = play(["a"], task, tool=[stock], template=(FOLDER / "qwen3.jinja").read_text())
    (context,) = sampler.contexts
    assert "Counts goods." in context and "Costs." in context and "The row's." not in context
    assert context.endswith("<think>\n\n</think>\n\n")
