"""Lists the public surface. Run as a program, it adds what is new to surface.txt."""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import reinforge
import reinforge.control
from reinforge.cli.main import app
from reinforge.config.recipes import recipe_names
from reinforge.config.resolve import setting_keys
from reinforge.config.settings import Settings
from reinforge.config.settings.control import ControlSettings
from reinforge.config.slots import SLOTS
from reinforge.data import puzzles
from reinforge.objectives.frame import FACTS
from reinforge.objectives.parts.signals.per_token import READERS

PARTS = {
    **{"control " * s.package.startswith("control.") + key: s.parts for key, s in SLOTS.items()},
    "generated": {name: getattr(puzzles, name) for name in puzzles.__all__},
}


def surface():
    for package in (reinforge, reinforge.control):
        for name in package.__all__:
            yield from _python(f"python {package.__name__}.{name}", getattr(package, name))
    yield from _commands("command reinforge", typer.main.get_command(app))
    yield from (f"setting {key}" for key in setting_keys(Settings))
    yield from (f"setting control {key}" for key in setting_keys(ControlSettings))
    yield from (f"recipe {name}" for name in recipe_names())
    yield from (f"recipe control {name}" for name in recipe_names("control"))
    yield from (f"input {name}" for name in (*FACTS, *READERS))
    for slot, parts in PARTS.items():
        for name, part in parts.items():
            yield f"part {slot} {name}"
            parameters = inspect.signature(getattr(part, "function", part)).parameters.values()
            yield from (f"part {slot} {name} {p.name}" for p in parameters if _is_setting(p))


def _is_setting(parameter):
    return parameter.kind is parameter.KEYWORD_ONLY and not parameter.name.startswith("_")


def _python(name, value):
    yield name
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif inspect.isclass(value) and value is not reinforge.needs:  # which is called as a function
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = {*vars(value), *(field.name for field in fields)}
        yield from (f"{name}.{member}" for member in members if not member.startswith("_"))
    else:
        for place, p in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}({p.name}=)" if _is_setting(p) else f"{name}({place}: {p.name})"


def _commands(name, command):
    yield name
    yield from (f"{name} {word}" for parameter in command.params for word in parameter.opts)
    for word, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", below)


if __name__ == "__main__":
    file = Path(__file__).with_name("surface.txt")
    promised = file.read_text().splitlines() if file.exists() else ()
    file.write_text("".join(f"{line}\n" for line in sorted({*promised, *surface()})))
