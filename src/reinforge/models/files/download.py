"""Getting a model's files, from a folder or the Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import cached_file

from reinforge.core.errors import UserError


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Word a failure to get a model's files for the user."""
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:  # the Hub client, safetensors and the tokenizers each have their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "trust_remote_code" in str(error):
            advice = "If you trust the code that ships with it, set model.trust_remote_code=true."
        elif isinstance(error, ImportError):
            advice = "Install what it needs."
        elif os.path.isdir(name):  # noqa: PTH112
            advice = "The folder must hold a language model saved with `save_pretrained`."
        else:
            advice = "Check its name and your connection; a gated model needs `hf auth login`."
        raise UserError(f"Cannot load the model {name}: {cause.rstrip('.')}. {advice}") from error


def file_of(name: str, filename: str, revision: str | None) -> Path | None:
    found = cached_file(
        name,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None
