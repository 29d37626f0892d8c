"""Rounds of asking a teacher and fitting the ensemble, beside an agent's own learning."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Generator, Tensor

from reinforge.config.lookup import label_of
from reinforge.config.parts import Part
from reinforge.config.settings.control import (
    ControlDataSettings,
    ControlOptimSettings,
    ControlSettings,
)
from reinforge.config.settings.control_preferences import PreferenceSettings
from reinforge.config.slots import SLOTS
from reinforge.control.datasets.sources import load_data
from reinforge.control.optimizer import FlatAdam
from reinforge.control.preferences.comparison_file import read_comparisons
from reinforge.control.preferences.ensemble import RewardEnsemble
from reinforge.control.preferences.recent import RecentSteps
from reinforge.control.preferences.segments import Comparisons, Segments, draw_pairs
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import Spaces
from reinforge.control.state import (
    State,
    join_states,
    load_states,
    pack_json,
    substate,
    unpack_json,
)
from reinforge.core.errors import UserError
from reinforge.runs.files import Row

log = logging.getLogger("reinforge")


def learned_reward(
    settings: ControlSettings, spaces: Spaces, generator: Generator
) -> "RewardLearner":
    """Comparisons that can be had before the first step are learned at once."""
    options = settings.preferences
    assert options is not None
    learned = RewardLearner(options, spaces, settings.network.image_features, generator)
    source = options.data or (settings.data and settings.data.source)
    if options.file and not source:
        raise UserError(
            "preferences.file names episodes of a data set. Add --set preferences.data=SET."
        )
    if options.file and options.teacher:
        log.warning(
            f"The teacher {label_of(options.teacher.name)} adds its comparisons to the file's. To "
            "use only the file's, add --set preferences.teacher=none."
        )
    if settings.control.envs and not options.file and settings.steps <= options.every:
        log.warning(
            f"The first comparisons come after preferences.every = {options.every} steps, so in "
            "this run the reward stays random. Lower that, or raise --steps."
        )
    if source and (options.file or not settings.control.envs):
        steps = load_data(ControlDataSettings(source=source), spaces).transitions
        moved = {k: getattr(steps, k).to(generator.device) for k in steps.__slots__ if k != "info"}
        learned.start_from(Transitions(**moved), is_all=not settings.control.envs)
    return learned


class RewardLearner:
    """Implements `LearnedReward`."""

    def __init__(
        self, settings: PreferenceSettings, spaces: Spaces, features: int, generator: Generator
    ) -> None:
        self._settings, self._generator = settings, generator
        self._ensemble = RewardEnsemble(spaces, settings, features).to(generator.device)
        self._optimizer = FlatAdam(self._ensemble.parameters(), ControlOptimSettings())
        self._recent, self._shown = RecentSteps(), 0
        self._known: Comparisons | None = None
        self._resample = torch.zeros(0, settings.members, device=generator.device)
        self.parts: list[Part] = []
        if settings.teacher:
            self.parts = [SLOTS["preferences.teacher"].load(settings.teacher)]
        factors = (name for part in self.parts for name in part.settings.get("factors", ()))
        self.reads = tuple(name.removeprefix("-") for name in factors)

    def start_from(self, steps: Transitions, is_all: bool) -> None:
        """Learn the file's comparisons; and the teacher's, if there will be no other steps."""
        settings = self._settings
        self._ensemble.normalizer.update(steps.observation)
        if settings.file:
            self._fit(read_comparisons(Path(settings.file), steps, settings.segment_steps))
            length = self._known.present.shape[-1] if self._known else settings.segment_steps
            if self.parts and length != settings.segment_steps:
                raise UserError(
                    f"{settings.file} compares whole episodes, but the teacher compares "
                    "segments. Remove the teacher with --set preferences.teacher=none."
                )
        while is_all and self._is_asking:
            self._round(steps, step=0)

    def observe(self, transitions: Transitions) -> None:
        if self._is_asking:
            self._recent.add(transitions)

    @torch.no_grad()
    def reward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self._ensemble(observation, action).mean(0)

    def learn(self, step: int) -> Row:
        metrics: Row = {}
        recent, settings = self._recent, self._settings
        if recent.steps >= settings.every and recent.length >= 2 * settings.segment_steps:
            steps = recent.drain()
            self._ensemble.normalizer.update(steps.observation[steps.valid])
            metrics = self._round(steps, step)
        return metrics | {"comparisons": len(self._resample)}

    def abandon_episodes(self) -> None:
        self._recent.cut_short()

    def state_dict(self) -> State:
        known = vars(self._known) if self._known else {}
        state = join_states(self._stateful) | {f"known.{name}": t for name, t in known.items()}
        return state | {"resample": self._resample, "shown": pack_json(self._shown)}

    def load_state_dict(self, state: State) -> None:
        self._shown = unpack_json(state["shown"])
        state = {name: tensor.to(self._generator.device) for name, tensor in state.items()}
        load_states(self._stateful, state)
        known = substate("known", state)
        self._known, self._resample = Comparisons(**known) if known else None, state["resample"]

    @property
    def _stateful(self) -> dict[str, RewardEnsemble | FlatAdam | RecentSteps]:
        return {"ensemble": self._ensemble, "optimizer": self._optimizer, "recent": self._recent}

    @property
    def _is_asking(self) -> bool:
        return bool(self.parts) and self._shown < self._settings.budget

    def _round(self, steps: Transitions, step: int) -> Row:
        settings = self._settings
        count = min(settings.per_round, settings.budget - self._shown)
        length, wanted = settings.segment_steps, count * settings.candidates
        drawn = draw_pairs(self._with_factors(steps), wanted, length, self._generator)
        if drawn is None:
            raise UserError(
                f"No episode has room for a segment of {length} steps before its time limit. "
                "Lower preferences.segment_steps."
            )
        pairs = Comparisons.of(*drawn, self._resample.new_zeros(len(drawn[0].present)))
        with torch.no_grad():
            chances = self._ensemble.chances(pairs)
        chosen = chances.var(0, correction=0).topk(count).indices
        answer = self._ask(drawn[0][chosen], drawn[1][chosen], step)
        self._shown += count
        # These pairs are new to the ensemble, so this is a held-out score, on its hardest cases.
        is_clear = (answer - 0.5).abs() > 0
        right = ((chances.mean(0)[chosen] > 0.5) == (answer > 0.5))[is_clear]
        metrics = {"preference_accuracy": right.float().mean().item()} if len(right) else {}
        if len(new := replace(pairs[chosen], answer=answer)[~answer.isnan()]):
            metrics["preference_loss"] = self._fit(new)
        elif not self._known:
            log.warning("%s gave NaN for every pair, so the reward is still random.", *self.parts)
        return metrics

    def _with_factors(self, steps: Transitions) -> Transitions:
        """A factor may be reported only when it happens, and is 0 until then."""
        missing = [key for key in self.reads if key not in steps.info]
        if missing and not self._shown:
            finding = f"preferences.teacher.factors: no step has {missing[0]!r} in its `info`"
            if len(missing) == len(self.reads):
                raise UserError(f"{finding}. Have the environment report it as a number.")
            log.warning("%s so far, so it counts as 0.", finding)
        return replace(steps, info=dict.fromkeys(missing, steps.reward * 0) | dict(steps.info))

    def _ask(self, first: Segments, second: Segments, step: int) -> Tensor:
        (teacher,), count = self.parts, len(first.present)
        given = teacher({"first": first, "second": second}.__getitem__, step).value
        try:
            answer = torch.as_tensor(given, dtype=torch.float32, device=first.present.device)
        except (TypeError, ValueError, RuntimeError):
            answer = None
        if answer is None or answer.shape != (count,) or ((answer - 0.5).abs() > 0.5).any():
            raise UserError(
                f"{teacher} gave {given!r:.80}. Give {count} numbers, one for each pair: 1 if the "
                "first is better, 0 if the second is, 0.5 for a tie, or NaN to skip the pair."
            )
        return answer

    def _fit(self, new: Comparisons) -> float:
        settings = self._settings
        known = self._known = self._known + new if self._known else new
        # Poisson counts make each member's data a bootstrap sample, however the data grow.
        counts = torch.poisson(self._resample.new_ones(len(new), settings.members), self._generator)
        self._resample = torch.cat([self._resample, counts])
        for _ in range(settings.updates * math.ceil(len(new) / settings.per_round)):
            loss = self._ensemble.loss(known, self._resample, self._generator)
            self._optimizer.minimize(loss, settings.lr)
        return loss.item()
