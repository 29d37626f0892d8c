"""Scoring replies by the verifier that a run trained into its own policy."""

from collections.abc import Awaitable, Callable, Sequence

from reinforge.config.aux_models import AuxModelSpec
from reinforge.config.resolve import resolve
from reinforge.config.settings.objective import AuxModelSettings
from reinforge.core.errors import UserError
from reinforge.core.protocols import REFERENCE
from reinforge.core.records import Episode, Group
from reinforge.learner.learner import LocalLearner
from reinforge.models.files.source import open_model
from reinforge.models.loading.load import load_network
from reinforge.models.networks.network import Network
from reinforge.objectives.engine.objective import Objective
from reinforge.objectives.engine.views import Tokenization
from reinforge.runs.lineage import run_layer
from reinforge.runs.run import Run
from reinforge.training.planning.backend import Placement

Scoring = Callable[[Sequence[Episode]], Awaitable[list[float | None]]]
_VERDICT, _SCORES = ("verifier_verdict",), ("self_score", "ref_self_score")


def self_verdicts(run: Run) -> Callable[[Placement, Network], Scoring]:
    """The probability of the word for right, or else the self-score; both lie in [0, 1]."""
    refusal = UserError(
        f"eval.scorer=self_verdict needs a run that learned to judge its replies, and {run.path} "
        "is not one. Train with --recipe rl_v or laser."
    )
    if not run.exists:
        raise refusal
    began = resolve([run_layer(run)])
    objective = Objective(began.objective, began.optim, began.rollout.max_tokens)
    names = next(
        (each for each in (_VERDICT, _SCORES) if {*each} <= objective.pipeline.inputs), None
    )
    if names is None:
        raise refusal

    def load(placed: Placement, network: Network) -> Scoring:
        policy = placed.policy
        objective.text = Tokenization(policy.chat, policy.source.tokenizer, policy.source.context)
        loaded = {}
        if names is _SCORES:
            start, longest = open_model(began.model), placed.memory.longest
            loaded[REFERENCE] = load_network(start, policy.hardware, began.seed, longest, False)
        aux_spec = AuxModelSpec(
            {label: AuxModelSettings(name=began.model.name) for label in loaded}
        )
        learner = LocalLearner(
            network, began.optim, placed.memory.micro_batch_tokens, aux_spec, loaded
        )

        async def score(episodes: Sequence[Episode]) -> list[float | None]:
            signals = objective.signals_on([Group(tuple(episodes))], began.steps or 1, *names)
            values = learner.signals(episodes, signals)
            if names is _SCORES:
                return (values[names[0]] - values[names[1]]).clamp(0, 1).flatten().tolist()
            asked = signals[names[0]].context  # it lacks the replies that leave no room to ask
            return [
                row[0, 0].exp().item() if asked is None or episode in asked else None
                for episode, row in zip(episodes, values[names[0]], strict=True)
            ]

        return score

    return load
