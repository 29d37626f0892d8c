"""`export`: a run's weights as a Hugging Face folder."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from reinforge.config.keywords import called_from_python
from reinforge.config.resolve import resolve
from reinforge.config.settings import Settings
from reinforge.core.errors import UserError
from reinforge.runs.files import PathLike, atomic_folder
from reinforge.runs.lineage import run_layer
from reinforge.runs.progress import headline, show_messages
from reinforge.runs.run import Run, weights_of
from reinforge.training.start_weights import weights_layer

log = logging.getLogger("reinforge")


@called_from_python
def export(
    run: PathLike,
    out: PathLike,
    *,
    checkpoint: str | int = "last",
    merge: bool = False,
    average_with: Sequence[PathLike] = (),
) -> Path:
    """Write a run's model for `from_pretrained`, as `reinforge export` does, and return its folder.

    :param run: The run's folder.
    :param out: A new or empty folder.
    :param checkpoint: Which weights to write: `"last"`, `"best"` or a step.
    :param merge: Merge an adapter into the model, so that loading it does not need PEFT.
    :param average_with: For a reward model: others whose weights are averaged with this run's.
    """
    show_messages()
    run, folder = Run(run), Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another place.")
    # Exports are made on the CPU and in float32, so that merging rounds nothing away.
    exact = {"model": {"device": "cpu", "precision": "float32"}}
    settings = resolve([run_layer(run), weights_layer(run, checkpoint), exact])
    label, others = settings.offline.reward_head, [weights_of(os.fspath(o)) for o in average_with]
    if others and not label:
        raise UserError(f"--average-with is for reward models, and {run.path} is not one.")

    from reinforge.models.devices import choose_hardware
    from reinforge.models.files.source import open_model
    from reinforge.models.heads import HEADS_FOLDER, read_heads
    from reinforge.models.loading.adapters import merged
    from reinforge.models.loading.classifiers import save_reward_model
    from reinforge.models.loading.load import load_model
    from reinforge.models.loading.save import save_model
    from reinforge.models.text.chat import Chat  # these import torch, which takes seconds

    source = open_model(settings.model)
    model = load_model(source, choose_hardware(settings.model), settings.seed)
    if merge and source.has_adapter and not label:
        model = merged(model)
    chat = Chat(source, settings.data.chat)
    start = Path(settings.model.checkpoint or settings.model.name)
    try:
        with atomic_folder(folder) as aside:
            if label:
                save_reward_model(model, read_heads(start)[label], source, chat, aside, others)
            else:
                system = _system_to_keep(settings, chat.is_templated(""))
                save_model(model, source, settings.rollout.sampling(chat.stop_ids), aside, system)
                if (start / HEADS_FOLDER).is_dir():
                    shutil.copytree(start / HEADS_FOLDER, aside / HEADS_FOLDER)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error}. Choose another place.") from None
    _say_which(run, settings.model.checkpoint)
    return folder


def _system_to_keep(settings: Settings, has_template: bool) -> str | None:
    """The run's system message, if a chat template can hold it. The log has what it cannot."""
    sources = settings.data.sources().values()
    systems = {source.system for source in sources}
    kept = systems.pop() if has_template and len(systems) == 1 else None
    for system in filter(None, systems):
        log.warning("The model was trained with this system message, so use it too: %r", system)
    for template in filter(None, {source.template for source in sources}):
        log.warning("The model was trained with this prompt template, so use it too: %r", template)
    return kept


def _say_which(run: Run, checkpoint: str | None) -> None:
    last = max((row["step"] for row in run.metrics), default=0)
    step = int(Path(checkpoint).name.removeprefix("step-")) if checkpoint else last
    scores = [f", held out: {headline(r, 'mean_reward')}" for r in run.evals if r["step"] == step]
    text = f"This is step {step} of {last}{''.join(scores[-1:])}."
    if step:
        log.info("%s", text)
    else:
        log.warning("%s It is the model from before any training.", text)
