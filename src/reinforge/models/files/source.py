"""What can be known of a model before its weights load."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from reinforge.config.settings import ModelSettings
from reinforge.core.errors import UserError
from reinforge.core.revisions import revision_of
from reinforge.models.files.download import fetching, file_of
from reinforge.models.files.image_processor import FILES, ImageProcessor

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class ModelSource:
    settings: ModelSettings
    base: str  # holds the full weights
    base_options: dict[str, Any]  # for `from_pretrained`
    adapter: str | None  # holds a trained adapter to go on from
    config: Any
    tokenizer: Any
    end_ids: frozenset[int]  # all that the model's files name
    revision: str  # the base's, and after a + any adapter's
    vision: ImageProcessor | None = None  # of a vision-language model
    quantization: dict[str, Any] | None = None  # how the base is stored; `config` is without it

    @property
    def auto_class(self) -> Any:
        if self.vision:
            return transformers.AutoModelForImageTextToText
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None or self.settings.adapter is not None

    @property
    def context(self) -> int | None:
        """The longest sequence, if the model has a limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def tokenizer_digest(self) -> str:
        described = [self.tokenizer.chat_template, self.tokenizer.get_vocab(), sorted(self.end_ids)]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:40]

    @property
    def vocabulary(self) -> int:
        """How many ids the tokenizer knows. The output layer may be wider."""
        return max(self.tokenizer.get_vocab().values()) + 1


def open_model(settings: ModelSettings) -> ModelSource:
    transformers.utils.logging.disable_progress_bar()
    name = settings.name
    if not os.path.isdir(name) and (name.startswith(("/", ".", "~")) or name.count("/") > 1):  # noqa: PTH112
        raise UserError(f"There is no model folder {name}. Check the path.")
    trust: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    options = trust | {"revision": settings.revision}
    with fetching(name):
        adapter_file = file_of(name, _ADAPTER_CONFIG, settings.revision)
    base, base_options = name, options
    if adapter_file:
        with fetching(name):
            adapter = json.loads(adapter_file.read_bytes())
            base = adapter["base_model_name_or_path"]
        if base.startswith(".") and (run := Path(name).resolve().parent / "run.json").exists():
            base = str((run.parent / base).resolve())  # as the paths in the run's config are
        base_options = trust | {"revision": adapter.get("revision")}
    with fetching(base):
        config = AutoConfig.from_pretrained(base, **base_options)
        in_name = not adapter_file or file_of(name, "tokenizer_config.json", settings.revision)
        place, how = (name, options) if in_name else (base, base_options)
        tokenizer = AutoTokenizer.from_pretrained(place, **how)
        config_file = file_of(base, "config.json", base_options["revision"])
        vision = _vision(settings, config, {name: options, base: base_options})
        if vision and (older := file_of(name, "chat_template.json", settings.revision)):
            tokenizer.chat_template = json.loads(older.read_bytes())["chat_template"]
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if settings.bits and not (adapter_file or settings.adapter):
        raise UserError("model.bits = 4 is for a frozen base. Add --set model.adapter=lora.")
    ends = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with suppress(OSError):
        ends.append(GenerationConfig.from_pretrained(base, **base_options).eos_token_id)
    end_ids = {i for e in ends if e is not None for i in ([e] if isinstance(e, int) else e)}
    revisions = [revision_of(file.parent) for file in (config_file, adapter_file) if file]
    return ModelSource(
        settings=settings,
        base=base,
        base_options=base_options,
        adapter=name if adapter_file else None,
        config=config,
        tokenizer=tokenizer,
        end_ids=frozenset(end_ids),
        revision="+".join(revisions),
        vision=vision,
        quantization=_take_quantization(config),
    )


def _take_quantization(config: Any) -> dict[str, Any] | None:
    """What is built from the config, such as an exported classifier, is not quantised."""
    tables = [vars(c).pop("quantization_config", None) for c in (config, config.get_text_config())]
    return next(filter(None, tables), None)


def _vision(settings: ModelSettings, config: Any, places: dict[str, Any]) -> ImageProcessor | None:
    """`places` are the folders or names that may hold the processor, with how each is loaded."""
    token = getattr(config, "image_token_id", None)
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if sees and token is not None and not config.is_encoder_decoder:
        having = (n for n, how in places.items() for f in FILES if file_of(n, f, how["revision"]))
        name = next(having, next(iter(places)))
        return ImageProcessor(name, places[name], settings.processor, token)
    for key in ("processor", "train_vision"):
        if getattr(settings, key):
            raise UserError(f"{settings.name} is not a vision-language model. Unset model.{key}.")
    return None
