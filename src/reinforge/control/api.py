"""`train` and `evaluate`. Settings are checked before torch is imported."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.config.resolve import Overrides, flag_layers, resolve_control
from reinforge.config.settings.control import ControlSettings
from reinforge.config.tables import Tables, leaves
from reinforge.control.saved_runs import folder_of, load_policy, settings_of
from reinforge.core.errors import UserError
from reinforge.core.garbage_collection import importing_torch
from reinforge.core.seeds import derive_seed
from reinforge.runs.claim import claim
from reinforge.runs.files import PathLike, Row
from reinforge.runs.lineage import config_layer, resumed_layers, run_layer
from reinforge.runs.progress import show_messages
from reinforge.runs.run import Run, folder_for

_OF_EVALUATION = (
    "env.",
    "seed",
    "eval.episodes",
    "eval.deterministic",
    "eval.max_steps",
    "control.vector",
    "control.device",
    "control.threads",
)


def train(
    config: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    env: Any = None,
    data: Any = None,
    out: PathLike | None = None,
    steps: int | None = None,
    seed: int | None = None,
    set: Overrides = None,
    resume: bool = False,
    start_from: PathLike | None = None,
    on_step: Callable[[Row], object] | None = None,
) -> Run:
    """Train an agent, as `reinforge control train` does, and return the run.

    `env` is a Gymnasium id, `file.py:factory`, or a function that makes an environment.
    `set` holds any other settings: `{"optim.lr": 1e-3}` or `["optim.lr=1e-3"]`.
    `on_step` is called with each rollout's metrics. Ctrl-C saves, and raises `KeyboardInterrupt`.
    """
    show_messages()
    flags = {"recipe": recipe, "env": env, "data": data, "steps": steps, "seed": seed}
    with claim(folder_for(out, config, resume), resume) as run:
        files = [] if config is None else [config_layer(Path(config).expanduser(), "control")]
        given = [*files, *flag_layers(flags, set)]
        if resume and run.exists and run.config.exists():
            given = [*resumed_layers(run, given, "control"), *given]
        elif start_from is not None:
            first = {"network": {"checkpoint": str(folder_of(start_from).resolve())}}
            given = [run_layer(Run(Path(start_from).expanduser()), "control"), *given, first]
        train_settings(resolve_control(given), run, on_step)
    return run


def train_settings(
    settings: ControlSettings, run: Run, on_step: Callable[[Row], object] | None = None
) -> None:
    """Start or resume `run`, which the caller has claimed."""
    with importing_torch():
        from reinforge.control.launch import launch

    launch(settings, run, on_step)


def evaluate(
    run: PathLike,
    *,
    episodes: int | None = None,
    checkpoint: str | int = "last",
    env: Any = None,
    seed: int | None = None,
    set: Overrides = None,
    vary: Mapping[str, Sequence[Any]] | Iterable[str] | None = None,
    video: PathLike | None = None,
) -> Row:
    """Score a run's policy, as `reinforge control eval` does: `mean_return`, and more.

    The episodes are not those on which the best checkpoint was chosen. `vary` also scores it
    over the environment's parameters, as in `{"g": [8, 10, 12]}`. `video` is a .gif or .mp4 file.
    """
    show_messages()
    settings = evaluation_settings(run, {"env": env, "seed": seed, "eval.episodes": episodes}, set)
    with importing_torch():
        from reinforge.control.episodes import summary
        from reinforge.control.evaluator import Evaluator
        from reinforge.control.torch_setup import cpu_settings, device_of

    policy = load_policy(run, checkpoint).to(device_of(settings.control))
    seed = derive_seed(settings.seed, "test")
    with cpu_settings(settings.control, policy.spaces):
        with Evaluator(settings) as evaluator:
            played = evaluator.play(policy, seed)
        more: Row = {}
        if vary or video is not None or settings.data:
            from reinforge.control.evaluation.extra_scores import extra_scores  # imports SciPy

            more = extra_scores(settings, policy, seed, vary, video)
    returns = [episode.reward for episode in played]
    return summary(played, settings.cost_key) | {"returns": returns} | more


def evaluation_settings(run: PathLike, flags: Tables, overrides: Overrides) -> ControlSettings:
    """A run's settings, with changes to how it is scored."""
    layers, stored = flag_layers(flags, overrides), settings_of(run)
    for key in (key for layer in layers for key, _ in leaves(layer)):
        if not key.startswith(_OF_EVALUATION):
            known = ", ".join(f"{k}*" if k.endswith(".") else k for k in _OF_EVALUATION)
            raise UserError(f"{key} has no effect on a trained policy's score. These do: {known}.")
    # It may have trained on another machine, and without evaluations.
    usual = {"control": {"device": "cpu"}, "eval": {"episodes": stored.eval.episodes or 10}}
    settings = settings_of(run, usual, *layers)
    if settings.env is None:
        raise UserError(f"{Path(run)} learned from data alone. Name an environment with --env.")
    if not settings.eval.episodes:
        raise UserError("With 0 episodes there is nothing to score. Ask for at least one.")
    return settings
