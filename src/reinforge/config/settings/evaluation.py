"""How a model is scored on held-out tasks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from reinforge.config.settings.base import Count, PartSpec, Table


class ShiftSettings(Table):
    tuned: str
    """A small model or run. What training changed in its logits is added to the scored model's."""
    base: str | None = None
    """The small model before training. Default: the one that the run began from."""
    strength: float = 1.0
    """The factor on that change."""


class EvalSettings(Table):
    holdout: Annotated[float, Field(ge=0)] = 0
    """Tasks kept out of training to evaluate on: a count, or a fraction below 1."""
    data: Any = None
    """Tasks to evaluate on, instead of a holdout. Read with the `data` settings."""
    split: str | None = None
    """The split of `eval.data` on the Hub. Default: `test`."""
    every: Count = 20
    """Steps between evaluations. There is one at step 0 and one at the end."""
    samples: Count = 1
    """Replies per task."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """0 is greedy. Default: `rollout.temperature`."""
    greedy: bool = True
    """Also score one greedy reply per task. Turn it off to save a paid judge's or agent's calls."""
    pass_mark: float = 1.0
    """A reply passes, for pass@k and the majority vote, if its raw reward reaches this."""
    vote: Literal["final_answer", "whole_reply"] = "final_answer"
    """What replies must share to count together in the majority vote."""
    search: PartSpec | None = None
    """In `eval`, finds each reply by search: `best_of_n`, `weighted_vote`, `beam` or `tree`."""
    scorer: PartSpec | None = None
    """Guides the search: a reward other than the grader, `value`, `likelihood` or `oracle`."""
    shift: ShiftSettings | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.holdout and self.data is not None:
            raise ValueError("set eval.holdout or eval.data, not both")
        if self.holdout > 1 and self.holdout % 1:
            raise ValueError("eval.holdout is a whole count, or a fraction below 1")
        if self.search and not self.scorer:
            raise ValueError(
                "eval.search needs eval.scorer: reward_model, file.py:function, value or likelihood"
            )
        if self.scorer and not self.search:
            raise ValueError("eval.scorer guides a search, so set eval.search=best_of_n too")
        return self
