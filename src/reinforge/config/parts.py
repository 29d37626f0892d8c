"""A part is a function. Its arguments name its inputs; its keyword-only parameters are settings."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from reinforge.config.lookup import find, label_of
from reinforge.config.part_info import PartInfo, info_of
from reinforge.config.schedules import Schedule, WholeSchedule, is_schedule, value_at
from reinforge.config.settings import PartSpec
from reinforge.core.credentials import is_credential
from reinforge.core.errors import ReinforgeError, UserError, suggest
from reinforge.core.tracebacks import locate


@dataclass(frozen=True)
class Result:
    """What a part returns in place of a bare value, to log metrics or to remember something."""

    value: Any
    """What the part would otherwise return."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Numbers to log, by name. In the objective, a tensor is averaged over the tokens."""
    state: Any = None
    """JSON values that are saved in checkpoints, and passed to the part's argument `state` on its
    next call. That argument is None at first. Returning None keeps the earlier state."""


@dataclass(frozen=True)
class Part:
    key: str  # the setting that holds it: "objective.credit.uncertain"
    name: Any  # as the user gave it
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    settings: Mapping[str, Any]  # with defaults filled in

    def __str__(self) -> str:
        return f"{self.key} ({label_of(self.name)})"

    @property
    def info(self) -> PartInfo:
        return info_of(self.function)

    def needed(self, names: Sequence[str]) -> dict[str, str | None]:
        """The names that these stand for, each with the key of the setting that gave it, if any."""
        found = {self.settings.get(name, name): name for name in names}
        return {
            name: f"{self.key}.{setting}" if setting in self.settings else None
            for name, setting in found.items()
            if name is not None
        }

    def greatest_settings(self) -> dict[str, Any]:
        """Its settings, with each schedule at its greatest."""
        return {
            key: max(map(value.at, value.steps)) if isinstance(value, Schedule) else value
            for key, value in self.settings.items()
        }

    def settings_at(self, step: int) -> dict[str, Any]:
        return {key: value_at(value, step) for key, value in self.settings.items()}

    def __call__(
        self, lookup: Callable[[str], Any], step: int, states: dict[str, Any] | None = None
    ) -> Result:
        """Call it on the inputs that it names. `states` holds each part's memory, by key."""
        arguments = self._arguments(lookup, step, states)
        try:
            return self._result(self.function(**arguments), states)
        except ReinforgeError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    async def run(
        self, lookup: Callable[[str], Any], step: int, states: dict[str, Any] | None = None
    ) -> Result:
        """The same, for a part that may be async."""
        value = self.function(**self._arguments(lookup, step, states))
        return self._result(await value if inspect.isawaitable(value) else value, states)

    def _arguments(
        self, lookup: Callable[[str], Any], step: int, states: dict[str, Any] | None
    ) -> dict[str, Any]:
        state = (states or {}).get(self.key)
        inputs = {name: state if name == "state" else lookup(name) for name in self.inputs}
        return inputs | self.settings_at(step)

    def _result(self, value: Any, states: dict[str, Any] | None) -> Result:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
            value = Result(*value)
        result = value if isinstance(value, Result) else Result(value)
        if states is not None and result.state is not None:
            states[self.key] = result.state
        return result

    def _failure(self, error: Exception) -> ReinforgeError:
        obj, offer = getattr(error, "obj", None), ""
        if isinstance(error, AttributeError) and type(obj).__module__.startswith("reinforge."):
            offer = f" It has: {', '.join(n for n in dir(obj) if not n.startswith('_'))}."
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        return UserError(f"{self} raised {locate(error, file)}.{offer}")


def load_part(
    key: str,
    spec: PartSpec,
    builtins: Mapping[str, Any],
    offered: Collection[str] | None,
    reserved: Collection[str] = (),
) -> Part:
    """Find a part and check it against its slot.

    `offered` are the inputs that the slot has (None: the caller checks them). `reserved` are keys
    of the spec that belong to the slot, such as a reward's `weight`.
    """
    function = find(spec.name, builtins, key)
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    for parameter in positional:
        if offered is not None and parameter.name not in offered:
            raise UserError(
                f"{key} ({label_of(spec.name)}) asks for {parameter.name!r}, which is not offered "
                f"there. {suggest(parameter.name, offered)} For a setting, put `*, ` before it."
            )
    declared = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    options = {k: v for k, v in spec.options.items() if k not in reserved}
    if unknown := sorted(options.keys() - declared.keys()):
        raise UserError(
            f"Unknown setting {key}.{unknown[0]} for {label_of(spec.name)}. "
            f"{suggest(unknown[0], [*declared, *reserved])}"
        )
    hints = _type_hints(function)
    settings = {}
    for name, parameter in declared.items():
        if name in options:
            settings[name] = checked(f"{key}.{name}", options[name], hints.get(name, Any))
        elif parameter.default is parameter.empty:
            raise UserError(f"{key}.{name} has no default. Set it with --set {key}.{name}=VALUE.")
        else:
            settings[name] = parameter.default
    return Part(key, spec.name, function, tuple(p.name for p in positional), settings)


def checked(key: str, value: Any, kind: Any) -> Any:
    """A setting's value as the given type. A schedule may stand wherever its values could."""
    adapter: TypeAdapter[Any] = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        if isinstance(value, Schedule) or is_schedule(value):
            schedule = Schedule.model_validate(value)
            numbers = [adapter.validate_python(n, strict=False) for n in schedule.values]
            return WholeSchedule(**dict(schedule)) if isinstance(numbers[0], int) else schedule
        if value != value:
            raise UserError(f"{key} = {value!r}: it is not a number.")
        return adapter.validate_python(value)
    except ValidationError as error:
        shown = "" if is_credential(key, value) else f" = {value!r}"
        raise UserError(f"{key}{shown}: {error.errors()[0]['msg']}.") from None


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(function, type) and not is_dataclass(function):
        function = function.__init__  # type: ignore[misc]
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # annotations that cannot be evaluated check nothing
        return {}
