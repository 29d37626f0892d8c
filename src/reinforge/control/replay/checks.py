"""Refuses parts that do not fit together, and settings that could have no effect."""

import logging
from collections.abc import Mapping

from reinforge.config.recipes import load_recipe, recipe_names
from reinforge.config.settings.control import ControlSettings, LoopSettings
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.heads import HEADS, Greedy
from reinforge.control.replay.method import Method
from reinforge.control.replay.networks import READS_Q, READS_VALUE
from reinforge.core.errors import UserError

_DEFAULTS = ReplaySettings.model_fields
log = logging.getLogger("reinforge")


def check_method(method: Method, replay: ReplaySettings) -> None:
    head, named = HEADS[method.head], method.named
    if "target" in named and not method.bootstrap:
        raise UserError("A term reads `target`, which needs a part in replay.bootstrap. Name one.")
    if method.bootstrap and "target" not in named:
        raise UserError("No term reads the `target` that replay.bootstrap makes. Remove it.")
    if (head is Greedy or named & (READS_Q | READS_VALUE)) and not method.critic_terms:
        raise UserError("Nothing trains the critics. Add a part to replay.critic_terms.")
    if head is not Greedy and not method.actor_terms:
        raise UserError("Nothing trains the policy. Add a part to replay.actor_terms.")
    if "temperature" in named and (head.is_discrete or not head.is_stochastic):
        raise UserError(
            f"A part reads `temperature`, which needs a Gaussian policy, and this one is "
            f"{method.head}. Change replay.policy, or choose another recipe."
        )
    unused = {}
    if "temperature" not in named:
        unused["temperature"] = "no part reads the temperature"
    if "target" not in named:
        unused["n_step"] = "no term reads a target"
    if not named & {"target_policy", "target_critic", "trailing_q"}:
        unused |= dict.fromkeys(["target_rate", "target_every"], "there is no target network")
    of_critics = ["critics", "critic_layer_norm", "critic_lr", "actor_every"]
    if head is Greedy:
        unused |= dict.fromkeys([*of_critics, "actor_terms"], "a greedy policy is its own critic")
    elif not named & (READS_Q | READS_VALUE):
        unused |= dict.fromkeys([*of_critics, "critic_terms"], "no part reads a critic")
    _refuse_changed(replay, unused)


def check_sources(settings: ControlSettings, replay: ReplaySettings, method: Method) -> None:
    acts = bool(settings.control.envs)
    if not settings.data and not acts:
        raise UserError(
            f"{settings.recipe} learns from recorded episodes. Give it --data, or let it act with "
            "--set control.envs=1."
        )
    if not settings.data and replay.data_share:
        raise UserError(
            f"{settings.recipe} takes a share of each minibatch from recorded episodes. Give it "
            "--data, or do without by --set replay.data_share=none."
        )
    if settings.preferences and not method.named & {"target", "reward"}:
        raise UserError(f"{settings.recipe} reads no rewards. Remove `preferences`.")
    is_discounted = method.named & {"target", "discount"}
    if not is_discounted and settings.control.discount != LoopSettings().discount:
        log.warning("control.discount does nothing here, since no term reads a target.")
    if not acts:
        if _has_own_exploration(settings.recipe, replay):
            log.warning("replay.explore does nothing until the agent acts, with control.envs=1.")
        online = ["guide", "capacity", "warmup", "updates", "data_share"]
        _refuse_changed(replay, dict.fromkeys(online, "with control.envs = 0 the agent never acts"))
    elif settings.rollouts * settings.stride <= replay.warmup:
        log.warning(
            f"Nothing will be learned: updates begin after replay.warmup = {replay.warmup} steps. "
            "Lower it, or raise --steps."
        )


def _has_own_exploration(recipe: str, replay: ReplaySettings) -> bool:
    """An offline recipe may have one too, which is for fine-tuning."""
    tables = load_recipe(recipe, "control").tables if recipe in recipe_names("control") else {}
    usual = tables.get("replay", {}).get("explore") or dict(_DEFAULTS["explore"].default)
    return any(dict(replay.explore).get(key) != value for key, value in usual.items())


def _refuse_changed(replay: ReplaySettings, unused: Mapping[str, str]) -> None:
    """`unused` gives the reason for each setting that could have no effect."""
    for key, reason in unused.items():
        if getattr(replay, key) != _DEFAULTS[key].default:
            raise UserError(f"replay.{key} has no use here: {reason}. Remove it.")
