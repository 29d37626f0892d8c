"""A chat template applied to dialogues, with untrusted text kept apart from control tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from reinforge.core.records import Message
from reinforge.models.text.chat import Chat, Tools

_PLAIN = "{% for message in messages %}{{ message.content }}{{ '\\n\\n' }}{% endfor %}"


class TemplateRefused(Exception):
    """The template will not render these messages."""


class Dialogue:
    """A model without a template gets its messages as paragraphs."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.tokenizer = tokenizer = chat.tokenizer
        self._options: dict[str, Any] = {}
        self._start: list[int] = []
        if not chat.is_templated(""):
            self._options["chat_template"] = _PLAIN
            self._start = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
        # Some models have added tokens for runs of spaces or common words: those are only text.
        added = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or re.fullmatch(r"\s*[<\[].+[>\]]\s*", token.content)
        ]
        self._control = re.compile(_any_of(added))
        mark = mark_control_tokens("x", re.compile("x"))[0]
        stops = _any_of([self.raw([index]) for index in chat.stop_ids])
        self.turn_end = re.compile(f"(?<!{mark})({stops})")

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        template_args: Mapping[str, Any] | None = None,
    ) -> str:
        """The tools of `template_args` are shown after `tools`."""
        options = {**(template_args or {}), **self._options, "add_generation_prompt": True}
        options["tools"] = [*tools, *(options.get("tools") or ())] or None
        try:
            return self.chat.template(messages, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefused(
                f"the model's chat template refuses the messages: {error}"
            ) from None

    def as_text(self, value: Any) -> Any:
        """Strings, at any depth, with their control tokens marked so that `encode` spells them."""
        return mark_control_tokens(value, self._control)

    def encode(self, text: str, *, opening: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "sanitize_control_tokens": True, "verbose": False}
        ids = self.tokenizer(text, **options)["input_ids"] if text else []
        return self._start * opening + ids

    def raw(self, ids: Sequence[int]) -> str:
        """The text with its special tokens."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def shortened(self, text: str, tokens: int) -> tuple[str, bool]:
        """The text, or its first tokens and a note; and whether it was cut."""
        head = text[: 32 * tokens].encode(errors="replace").decode()  # no lone surrogates
        if len(head) == len(text) and len(head.encode()) <= tokens:
            return head, False
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        ends = self.tokenizer(head, return_offsets_mapping=True, **options)["offset_mapping"]
        kept = ends[tokens][0] if len(ends) > tokens else len(head)
        if kept == len(text):
            return head, False
        return f"{head[:kept]}\n[{len(text) - kept} more characters were cut]", True


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"
