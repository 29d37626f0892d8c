"""Writing a Hugging Face folder that behaves as the model did in training."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from reinforge.core.records import Sampling
from reinforge.models.files.source import ModelSource

_literal = json.JSONEncoder(ensure_ascii=False).encode  # JSON is valid in a template


def save_model(
    model: Any, source: ModelSource, sampling: Sampling, folder: Path, system: str | None = None
) -> None:
    """`model` is a transformers model, or a PEFT model, of which only the adapter is written.

    `system` becomes the system message of chats that have none.
    """
    model.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card
    if source.vision:
        source.vision.save(folder)
    tokenizer = source.tokenizer
    save_tokenizer(tokenizer, source, folder, system)
    GenerationConfig(
        do_sample=True,
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        eos_token_id=sorted(sampling.stop_ids) or None,
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=getattr(model.generation_config, "decoder_start_token_id", None),
    ).save_pretrained(folder)


def save_tokenizer(
    tokenizer: Any, source: ModelSource, folder: Path, system: str | None = None
) -> None:
    """Its chat template has the run's arguments, and any system message, as its defaults."""
    defaults = [
        _set_if(f"{name} is not defined", name, _literal(value))
        for name, value in source.settings.template_args.items()
    ]
    if system:
        content = [{"type": "text", "text": system}] if source.vision else system
        first = _literal([{"role": "system", "content": content}])
        has_none = "not messages | selectattr('role', 'in', ['system', 'developer']) | list"
        defaults.append(_set_if(has_none, "messages", f"{first} + messages | list"))
    tokenizer = copy.copy(tokenizer)
    if defaults:
        tokenizer.chat_template = _after("".join(defaults), tokenizer.chat_template)
    tokenizer.save_pretrained(folder)


def _set_if(condition: str, name: str, expression: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {expression} %}}{{% endif %}}"


def _after(statements: str, template: Any) -> Any:
    if isinstance(template, dict):
        return {name: _after(statements, text) for name, text in template.items()}
    # The template engine drops one newline after a block, so the template's own first is safe.
    return f"{statements}\n{template}"
