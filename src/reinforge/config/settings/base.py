"""The types that settings are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from reinforge.config.schedules import Schedule


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class PartSpec(BaseModel):
    """Names a part. Its other keys are the part's own settings, checked when it is loaded."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: Any  # a built-in name, "file.py:name", "package.module:name" or a Python object

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _rate(value: Any) -> float | Schedule:
    if isinstance(value, dict | Schedule):
        rate: float | Schedule = Schedule.model_validate(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        rate = float(value)
    else:
        raise ValueError("expected a number or a schedule")
    if not all(0 <= v < float("inf") for v in ([rate] if isinstance(rate, float) else rate.values)):
        raise ValueError("expected a finite number that is not negative")
    return rate


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Count = Annotated[int, Field(gt=0, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[Any, PlainValidator(_rate)]
Strings = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_listed)]
