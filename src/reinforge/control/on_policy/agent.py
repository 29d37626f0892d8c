"""The on-policy agent. The policy and its critics are one ensemble, with one optimiser."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor, nn

from reinforge.config.settings.control import ControlSettings
from reinforge.control.networks import MLP
from reinforge.control.on_policy.actor import RolloutActor, is_small
from reinforge.control.on_policy.constraint import Constraint
from reinforge.control.on_policy.fused_mlp import FusedMLP
from reinforge.control.on_policy.rollout import ReturnScale, Rollout
from reinforge.control.on_policy.updates import Batch, SurrogateUpdater, load_surrogate
from reinforge.control.optimizer import FlatAdam
from reinforge.control.policy import Policy
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import ContinuousActions, Spaces
from reinforge.control.state import State, Stateful, join_states, load_states, substate
from reinforge.runs.files import Row

_ROWS_AT_ONCE = 2**22  # numbers in a pass without gradients, which bounds the memory of images


class _PreviousWeights(nn.Module):
    """The weights and the price that gave the last rollout's advantages, for optimism."""

    weights: Tensor
    price: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.clone())
        self.register_buffer("price", weights.new_tensor(math.nan))  # there has been none yet


class OnPolicyAgent:
    def __init__(self, settings: ControlSettings, spaces: Spaces, generator: Generator) -> None:
        assert settings.objective is not None
        self._settings, self._objective, self._generator = settings, settings.objective, generator
        network, control, limit = settings.network, settings.control, settings.constraint
        self._surrogate = load_surrogate(settings.objective.surrogate)
        self._constraint = limit and Constraint(limit, control.envs, settings.eval.max_steps)
        self.parts = [self._surrogate, *([self._constraint.part] if self._constraint else [])]
        head = "gaussian" if isinstance(spaces.action, ContinuousActions) else "categorical"
        self.policy = policy = Policy(spaces, network, head).to(generator.device)
        critics = 2 if limit else 1
        # Member 0 is the policy. A critic's value is its first output.
        inputs, outputs = policy.encoder.size, policy.head.width
        self._ensemble = ensemble = MLP.of(network, inputs, outputs, members=1 + critics)
        ensemble.make_orthogonal([0.01] + [1.0] * critics)
        trained = nn.ModuleList([ensemble, policy.encoder, policy.head]).to(generator.device)
        self._optimizer = FlatAdam(trained.parameters(), settings.optim)
        self._fused = FusedMLP(ensemble, network.activation, self._optimizer.gradients)
        for single, stacked in zip(policy.mlp.parameters(), ensemble.parameters(), strict=True):
            single.data = stacked.data[:1]
        self._scale = ReturnScale(critics, control.envs, control.discount).to(generator.device)
        is_optimistic = limit and limit.optimism
        self._previous = _PreviousWeights(self._optimizer.flat) if is_optimistic else None
        self._steps: list[Transitions] = []
        self._is_small = is_small(policy, control.envs)
        self._actor: RolloutActor | None = None

    def act(self, observation: Tensor, step: int) -> Tensor:
        if not self._is_small:
            return self.policy.act(observation, False, self._generator)
        if self._actor is None:
            control, generator = self._settings.control, self._generator
            self._actor = RolloutActor(self.policy, control.rollout_steps, control.envs, generator)
        return self._actor(observation)

    def observe(self, transitions: Transitions, step: int) -> None:
        self._steps.append(transitions)

    def learn(self, step: int) -> Row:
        steps, constraint = self._steps, self._constraint
        self._steps, self._actor = [], None
        if constraint:
            constraint.update(steps, step)
        rollout = Rollout.of(steps, [constraint.settings.cost] if constraint else [])
        real = rollout.valid.flatten().nonzero()[:, 0]
        if not len(real):
            return {}
        # The statistics stand still from a rollout's first action to its last update, so the old
        # policy is the one that acted. Only the first, which is nearly uniform, cannot wait.
        normalizer, is_first = self.policy.normalizer, self.policy.normalizer.is_unset
        if is_first:
            normalizer.update(rollout.observation[real])
        metrics = self._train(self._with_advantages(rollout)[real], step)
        if normalizer.enabled and not is_first:
            normalizer.update(rollout.observation[real])
        return metrics | ({"multiplier": constraint.price} if constraint else {})

    @torch.no_grad()
    def _with_advantages(self, rollout: Rollout) -> Batch:
        if self._objective.scale_rewards:
            rollout = dataclasses.replace(rollout, signals=self._scale.scaled(rollout))
        inputs = self.policy.normalizer(torch.cat([rollout.observation, rollout.beyond]))
        logprob, values, advantages = self._estimates(rollout, inputs)
        advantage = advantages[0]
        if self._constraint:
            advantage = _lagrangian(advantages, self._constraint.price)
            if self._previous:
                advantage = advantage + self._optimism(rollout, inputs, logprob, advantage)
        returns = advantages + values
        return Batch(inputs[: len(logprob)], rollout.action, logprob, advantage, returns)

    def _estimates(
        self, rollout: Rollout, inputs: Tensor, acted: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, values and advantages. `acted`: those of another policy that acted."""
        pieces = inputs.split(max(_ROWS_AT_ONCE // inputs.shape[1], 1))
        outputs = torch.cat([self._fused.forward(self.policy.encoder(p)) for p in pieces], 2)
        seen, beyond = outputs.split([len(rollout.action), len(rollout.beyond)], 2)
        logprob, values = self.policy.head.log_prob(seen[0].T, rollout.action), seen[1:, 0]
        decay: Tensor | float = self._objective.gae_lambda
        if acted is not None:  # Retrace: the trace fades where this policy would act otherwise
            decay = decay * (logprob - acted).clamp(max=0).exp().view_as(rollout.ended).roll(-1, -1)
        discount = self._settings.control.discount
        return logprob, values, rollout.advantages(values, beyond[1:, 0], discount, decay)

    def _optimism(self, rollout: Rollout, inputs: Tensor, acted: Tensor, now: Tensor) -> Tensor:
        """The advantages' change since the last rollout's policy, critics and price."""
        earlier, constraint, flat = self._previous, self._constraint, self._optimizer.flat
        assert earlier and constraint
        before, present = now, flat.clone()
        if not earlier.price.isnan():
            flat.copy_(earlier.weights)
            before = _lagrangian(self._estimates(rollout, inputs, acted)[2], float(earlier.price))
            flat.copy_(present)
        earlier.weights.copy_(present)
        earlier.price.fill_(constraint.price)
        return constraint.settings.optimism * (now - before)

    def _train(self, batch: Batch, step: int) -> Row:
        updates = SurrogateUpdater(
            self.policy, self._fused, self._optimizer, self._surrogate, self._settings, step
        )
        with torch.inference_mode(not updates.needs_autograd):
            for minibatch in self._minibatches(batch):
                updates.apply(minibatch)
        return updates.metrics()

    def _minibatches(self, batch: Batch) -> Iterator[Batch]:
        control, generator, size = self._settings.control, self._generator, len(batch.action)
        count, standardize = math.ceil(size / control.minibatch), self._objective.standardize
        whole = batch.standardized() if standardize else batch
        for _ in range(control.epochs or 1):
            if count == 1:
                yield whole
                continue
            order = torch.randperm(size, generator=generator, device=generator.device)
            for rows in order.tensor_split(count):
                yield batch[rows].standardized() if standardize else batch[rows]

    @property
    def _stateful(self) -> dict[str, Stateful]:
        always = {"towers": self._ensemble, "optimizer": self._optimizer, "scale": self._scale}
        parts = always | {"constraint": self._constraint, "earlier": self._previous}
        return {name: owner for name, owner in parts.items() if owner is not None}  # type: ignore[misc]

    def state_dict(self) -> State:
        return join_states(self._stateful)

    def load_state_dict(self, state: State) -> None:
        load_states(self._stateful, state)

    @torch.no_grad()
    def inherit(self, state: State) -> None:
        """The critics that both runs have, and the scale of what they predict."""
        if not (towers := substate("towers", state)):
            return
        shared = min(self._ensemble.members, len(next(iter(towers.values()))))
        for name, weights in self._ensemble.state_dict().items():
            weights[1:shared] = towers[name][1:shared]
        if shared == self._ensemble.members:
            moments = substate("scale.moments", state).items()
            kept = {name: x[: shared - 1] if x.ndim else x for name, x in moments}
            self._scale.moments.load_state_dict(kept)

    def abandon_episodes(self) -> None:
        self._scale.sums.zero_()
        if self._constraint:
            self._constraint.abandon_episodes()


def _lagrangian(advantages: Tensor, price: float) -> Tensor:
    """The Lagrangian's advantage, scaled so that its size does not grow with the price."""
    return (advantages[0] - price * advantages[1]) / (1 + price)
