"""Given replies as token ids: where prompt and reply meet, and templates that rewrite."""

import pytest
import transformers
from support import tiny
from tokenizers import Tokenizer, decoders, models

from reinforge import Task, UserError
from reinforge.config.settings import ModelSettings
from reinforge.models.files.source import open_model
from reinforge.models.text.chat import Chat
from reinforge.models.text.demonstrations import demonstration, reply_ids

STRIPS = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


def chat_of(folder, **settings):
    return Chat(open_model(ModelSettings(name=str(folder), **settings)))


def spelled(chat, episode):
    def text(segment):
        return f"{segment.author[0]}[{chat.tokenizer.decode(segment.ids)}]"

    return ["".join(map(text, leaf.path)) for leaf in episode.paths]


def dialogue(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_a_reply_never_merges_into_its_prompt(tmp_path):
    tiny.save_model(tmp_path, template=None)
    vocabulary = {token: n for n, token in enumerate(["</s>", *": \nred", " r", "ed"])}
    core = Tokenizer(models.BPE(vocabulary, [(" ", "r"), ("e", "d")]))
    core.decoder = decoders.Fuse()
    transformers.TokenizersBackend(tokenizer_object=core, eos_token="</s>").save_pretrained(
        tmp_path
    )
    chat = chat_of(tmp_path)
    assert chat.tokenizer.tokenize(": red") == [":", " r", "ed"]
    (turn,) = demonstration(Task("", ": "), "red", chat).turns
    assert turn.parent.ids == chat.encode(Task("", ": "))
    assert chat.tokenizer.convert_ids_to_tokens(turn.path_ids) == [":", " ", "r", "ed", "</s>"]


def test_a_template_needs_no_markers(tiny_model):
    chat, task = chat_of(tiny_model()), Task("", dialogue("q", "a", "r"))
    assert spelled(chat, demonstration(task, "b", chat, history=True)) == [
        "p[<s>u:q<|end|>a:]d[a<|end|>]e[u:r<|end|>a:]d[b<|end|>]"
    ]
    assert spelled(chat, demonstration(task, "b", chat, close=False)) == [
        "p[<s>u:q<|end|>a:a<|end|>u:r<|end|>a:]d[b]"
    ]


def test_a_template_that_leaves_the_reply_out_is_refused(tiny_model):
    template = tiny.TEMPLATE.replace("in messages", "in messages if m.role == 'user'")
    with pytest.raises(UserError, match=r"line 3: .* leaves the assistant's reply out"):
        reply_ids(Task("", "q", origin="line 3"), "a", chat_of(tiny_model(template=template)))


def test_reasoning_that_the_template_strips_is_trained_in_its_own_turn(tiny_model):
    chat = chat_of(tiny_model(template=STRIPS), template_args={"think": True})
    task = Task("", dialogue("q", "<think>x</think>a", "r"))
    assert spelled(chat, demonstration(task, "b", chat, history=True)) == [
        "p[<s>u:q<|end|>a:<think>]d[x</think>a<|end|>]",
        "p[<s>u:q<|end|>a:a<|end|>u:r<|end|>a:<think>]d[</think>b<|end|>]",
    ]
