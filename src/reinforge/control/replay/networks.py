"""The networks of a replay agent. It has those that its parts name, and no others."""

import logging
import math
from collections.abc import Set

import torch
from torch import nn

from reinforge.config.settings.control import ControlOptimSettings
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.heads import Greedy
from reinforge.control.optimizer import FlatAdam
from reinforge.control.policy import Policy
from reinforge.control.replay.critics import PolicyValues, QEnsemble, StateValue, TargetNetwork
from reinforge.control.state import State, join_states, load_states, substate

log = logging.getLogger("reinforge")

READS_Q = frozenset({"critic", "q", "target_critic", "trailing_q"})
READS_VALUE = frozenset({"value", "next_value"})


class Networks:
    def __init__(
        self, policy: Policy, named: Set[str], replay: ReplaySettings, optim: ControlOptimSettings
    ) -> None:
        self.policy, is_greedy = policy, type(policy.head) is Greedy
        self.members = 1 if is_greedy else replay.critics
        self.critics, self.temperature = nn.ModuleDict(), nn.ParameterDict()
        if is_greedy:
            self.critics["q"] = PolicyValues(policy)
        elif named & READS_Q:
            self.critics["q"] = QEnsemble(policy, replay.critics, replay.critic_layer_norm)
        if named & READS_VALUE:
            self.critics["value"] = StateValue(policy, replay.critic_layer_norm)
        if "temperature" in named:
            self.temperature["log"] = torch.tensor(math.log(replay.temperature.initial))

        learned: dict[str, nn.Module] = {"critics": self.critics, "temperature": self.temperature}
        if not is_greedy:
            learned["policy"] = policy
        self.optimizers: dict[str, FlatAdam] = {}
        for name, module in learned.items():
            if parameters := list(module.to(policy.device).parameters()):
                settings = ControlOptimSettings() if module is self.temperature else optim
                self.optimizers[name] = FlatAdam(parameters, settings)
        self.targets: dict[str, TargetNetwork] = {}
        if "target_policy" in named:
            self.targets["policy"] = TargetNetwork(policy, policy.normalizer)
        if named & {"target_critic", "trailing_q"}:
            self.targets["q"] = TargetNetwork(self.critics["q"], policy.normalizer)

    def soft_update(self, rate: float) -> None:
        for target in self.targets.values():
            target.soft_update(rate)

    def state_dict(self) -> State:
        named = ((label, self._weights(module)) for label, module in self._modules().items())
        weights = {f"{label}.{name}": x for label, state in named for name, x in state.items()}
        return weights | join_states(self._optimizers())

    def load_state_dict(self, state: State) -> None:
        for label, module in self._modules().items():
            self._load(module, substate(label, state))
        load_states(self._optimizers(), state)

    def inherit(self, state: State) -> None:
        """Another run's critics and temperature, where they fit. Optimisers start afresh."""
        for label, module in self._modules().items():
            if label.startswith("trailing"):
                continue
            theirs = substate(label, state)
            if _shapes(theirs) == _shapes(self._weights(module)):
                self._load(module, theirs)
            elif module is not self.temperature:
                log.warning(f"The earlier run has no {label} of this shape, so they start afresh.")
        self.soft_update(1.0)

    def _modules(self) -> dict[str, nn.Module]:
        modules = {f"critics.{name}": critic for name, critic in self.critics.items()}
        modules |= {f"trailing.{name}": target.network for name, target in self.targets.items()}
        modules["temperature"] = self.temperature
        return {label: module for label, module in modules.items() if self._weights(module)}

    def _optimizers(self) -> dict[str, FlatAdam]:
        return {f"adam.{name}": adam for name, adam in self.optimizers.items()}

    def _weights(self, module: nn.Module) -> State:
        """Without the policy's own, which the job saves."""
        saved = set(self.policy.parameters())
        return {name: p.detach() for name, p in module.named_parameters() if p not in saved}

    def _load(self, module: nn.Module, state: State) -> None:
        for name, weights in self._weights(module).items():
            weights.copy_(state[name])


def _shapes(state: State) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in state.items()}
