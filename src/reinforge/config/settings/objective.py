"""What is optimised, and the further models and heads that it reads."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reinforge.config.settings.base import Count, PartSpec, Positive, Rate, Table


class MovingAverageSettings(Table):
    follows: str | None = None
    """The label of the one whose weights it trails."""
    rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the way to those weights that it moves each time. 1 copies them."""
    every: Count = 1
    """It moves after every so many steps."""
    debias: bool = False
    """Its first moves are larger, so that the start counts no more than any later weights."""
    saved: ClassVar[bool] = True  # else a resume makes it a copy of its leader

    def share_at(self, step: int) -> float:
        """The share of the way that it moves after this step."""
        moves, early = divmod(step, self.every)
        if early:
            return 0.0
        return self.rate / (1 - (1 - self.rate) ** (moves + 1)) if self.debias else self.rate


class MaskSettings(Table):
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The likeliest tokens that hold this mass, at temperature 1."""
    least: Count = 100
    """The fewest tokens."""


class AuxModelSettings(MovingAverageSettings):
    name: str | None = None
    """A Hugging Face model's name, or a folder. It must have the policy's vocabulary."""
    revision: str | None = None
    """The branch or commit of `name` to fetch."""
    routes: dict[str, str] = {}
    """In place of `name`: a model for each value of `route_by`."""
    route_by: str | None = None
    """The column that chooses among `routes`. Default: the task's source in `data.mix`."""
    same_as: str | None = None
    """`policy`, `reference` or another label: it has no weights of its own."""
    trained: bool = False
    """It learns. Without `name`, it starts as a copy of the policy."""
    lr: Rate = None
    """Its learning rate, or a schedule. Default: `optim.lr`."""
    context: PartSpec | None = None
    """A part that gives the prompt under which this model reads each episode."""
    mask: MaskSettings | None = None
    """The policy is sampled and scored only among the tokens that this model finds likely."""


class HeadSettings(MovingAverageSettings):
    model: str = "policy"
    """The model whose last hidden state it reads."""
    at: Literal["before", "after", "prompt", "end"] = "before"
    """It reads the state before or after each token, or once: after the prompt or the episode."""
    outputs: Count = 1
    """Numbers per state."""
    hidden: Count | None = None
    """The width of one hidden layer. Default: the head is linear."""
    bias: bool = True
    """Its last layer has a bias."""
    orthonormal: bool = False
    """The rows of its last layer are unit vectors at right angles."""
    lr: Rate = 1e-4
    """Its learning rate, or a schedule."""
    detach: bool = False
    """Its gradient stops short of the model."""


class ObjectiveSettings(Table):
    models: dict[str, AuxModelSettings] = {}
    """Further models: teachers, critics, or the policy under another prompt."""
    heads: dict[str, HeadSettings] = {}
    """Small networks on a model's hidden state, which other parts name by their label."""
    signals: dict[str, PartSpec] = {}
    """Further signals: functions of a chunk of logits, which other parts name by their label."""
    targets: dict[str, PartSpec] = {}
    """Values found over the whole batch before the advantage, which later parts name by label."""
    advantage: PartSpec | None = None
    """From rewards to advantages."""
    credit: dict[str, PartSpec] = {}
    """Parts that spread the advantage over tokens, in order."""
    order: PartSpec | None = None
    """Gives each token a phase. The batch is passed over once for each phase, lowest first."""
    statistics: dict[str, PartSpec] = {}
    """Values found over a whole update, which later parts name by their label."""
    select: dict[str, PartSpec] = {}
    """Parts that choose the tokens to train on. The others leave both sum and count."""
    weights: dict[str, PartSpec] = {}
    """Factors on each token's gain. They leave the count as it is."""
    ratio: PartSpec = PartSpec(name="token_ratio")
    """The importance ratio."""
    surrogate: PartSpec | None = None
    """The per-token gain, from ratio and advantage."""
    correction: PartSpec | None = None
    """A factor on the gain, for the difference between the sampler and the learner."""
    correct_mismatch: bool = True
    """Without a `correction`, correct for a sampler in another precision or engine."""
    proximal: str = "old"
    """What `log_ratio` is against: `old`, `drawn` (each token's version), or a model's label."""
    max_staleness_weight: Positive = 5.0
    """The cap on the weight that makes up for the age of a token."""
    terms: dict[str, PartSpec] = {}
    """Further losses. Each takes `weight`, `placement`, `where`, `scale` and `aggregate`."""
    aggregate: PartSpec = PartSpec(name="token_mean")
    """Each token's weight in the loss."""
    correct_at: float | None = None
    """For parts that need right and wrong: the least reward that is right. Default: binary only."""
