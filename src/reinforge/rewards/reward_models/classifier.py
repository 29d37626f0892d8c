"""A sequence classifier that scores one text at a time: whole, or token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from reinforge.core.errors import UserError
from reinforge.core.messages import as_messages
from reinforge.core.records import Task
from reinforge.models.loading.classifiers import LAYOUT, average_into
from reinforge.rewards.judges.backends.local_model import FrozenModel
from reinforge.rewards.judges.prompt_text import prompt_text

Outputs = tuple[list[float], list[float]]  # each label's logit, and its probability


@dataclass(frozen=True)
class TokenScores:
    """Of the tokens from the reply's first to the one that is scored."""

    spans: list[tuple[int, int]]  # in the reply; empty for a token that closes it
    outputs: list[Outputs]  # after the prompt, and then after each token
    attention: list[float] | None


class Classifier(FrozenModel):
    def __init__(self, key: str, names: Sequence[str], device: str, trust: bool) -> None:
        """Of several models, the weights are averaged."""
        kind = transformers.AutoModelForSequenceClassification
        super().__init__(kind, key, names[0], device, trust)
        if names[1:]:
            dtype = self._model.dtype
            others = ((n, FrozenModel(kind, key, n, device, trust)._model) for n in names[1:])
            average_into(self._model.float(), others)
            self._model.to(dtype)
        config = self._model.config
        self.labels = [str(config.id2label[index]) for index in range(len(config.id2label))]
        self.layout: str | None = getattr(config, LAYOUT, None)
        self.reads_last_token = hasattr(self._model, "score")
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()

    @torch.inference_mode()
    def __call__(self, task: Task, reply: str, layout: str, truncate: bool) -> Outputs:
        inputs, _ = self._inputs(task, self.plain(reply), layout, truncate)
        return self._outputs(self._model(**inputs.to(self._device)).logits)[0]

    @torch.inference_mode()
    def by_token(
        self, task: Task, reply: str, layout: str, truncate: bool, attention: bool
    ) -> TokenScores:
        plain = self.plain(reply)
        inputs, text = self._inputs(task, plain, layout, truncate, return_offsets_mapping=True)
        ids, offsets = inputs["input_ids"][0].tolist(), inputs.pop("offset_mapping")[0].tolist()
        padding = self._model.config.pad_token_id
        last = max((i for i, token in enumerate(ids) if token != padding), default=0)
        # A template may trim the reply.
        begins, lead = text.rfind(plain.strip()), len(plain) - len(plain.lstrip())
        within = (i for i, (_, end) in enumerate(offsets[:last]) if end > begins)
        first = next(within, last)
        if attention and self._model.config._attn_implementation != "eager":
            self._model.set_attn_implementation("eager")  # other kernels keep no weights
        output = self._model.base_model(
            **inputs.to(self._device), output_attentions=attention, use_cache=False
        )
        logits = self._model.score(output[0][0, [max(first - 1, 0), *range(first, last + 1)]])
        weights = None
        if attention:
            weights = output.attentions[-1][0, :, last, first : last + 1].float().mean(0).tolist()
        spans = [
            (max(start - begins + lead, 0), max(min(end - begins + lead, len(reply)), 0))
            for start, end in offsets[first : last + 1]
        ]
        return TokenScores(spans, self._outputs(logits), weights)

    def _inputs(
        self, task: Task, reply: str, layout: str, truncate: bool, **options: Any
    ) -> tuple[Any, str]:
        messages = as_messages(task.prompt)
        if layout == "chat":
            whole = [*messages, {"role": "assistant", "content": reply}]
            arguments = {**task.template_args, "tokenize": False}
            texts = [self._tokenizer.apply_chat_template(whole, **arguments)]
        elif layout == "closed":  # as a policy without a chat template is prompted
            parts = [message["content"] for message in messages]
            texts = ["\n\n".join(parts) + reply + (self._tokenizer.eos_token or "")]
        else:
            asked = prompt_text(messages)
            texts = {"pair": [asked, reply], "joined": [asked + reply], "reply": [reply]}[layout]
        inputs = self._tokenizer(
            *texts,
            add_special_tokens=layout != "chat",
            return_tensors="pt",
            verbose=False,
            **options | ({"truncation": True, "max_length": self._context} if truncate else {}),
        )
        if (length := inputs["input_ids"].shape[1]) > self._context:
            raise UserError(
                f"the text has {length} tokens and the model reads {self._context}; "
                f"{self._key}.truncate=true keeps its end"
            )
        return inputs, texts[-1]

    def _outputs(self, logits: Tensor) -> list[Outputs]:
        logits, kind = logits.float(), self._model.config.problem_type
        apart = logits.shape[1] == 1 or kind == "multi_label_classification"
        chances = logits.sigmoid() if apart else logits.softmax(1)
        return list(zip(logits.tolist(), chances.tolist(), strict=True))
