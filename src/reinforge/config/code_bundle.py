"""The user's Python files as text, for a process that cannot see this machine's disk.

They keep their own paths there, so tracebacks read the same, and `__file__` still finds data on a
disk that is shared. Reward processes import this: keep it light.
"""

import importlib.util
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: bytes = field(repr=False)

    def run_in(self, module: ModuleType) -> None:
        module.__file__ = self.path
        code = compile(self.text, self.path, "exec", dont_inherit=True)
        if not Path(self.path).exists():  # an entry without a time is never checked on the disk
            lines = importlib.util.decode_source(self.text).splitlines(keepends=True)
            linecache.cache[self.path] = (len(self.text), None, lines, self.path)
        exec(code, vars(module))


@dataclass(frozen=True, eq=False)
class CodeBundle:
    """It is also the finder and the loader of its modules."""

    modules: dict[str, SourceFile]  # by name

    def install(self) -> None:
        """From now on this process imports these texts, whatever its own disk holds."""
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if source := self.modules.get(name):
            spec = ModuleSpec(name, self, origin=source.path)  # type: ignore[arg-type]
            if (file := Path(source.path)).name == "__init__.py":
                spec.submodule_search_locations = [str(file.parent)]
            return spec
        if any(inner.startswith(f"{name}.") for inner in self.modules):  # it has no __init__.py
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self.modules[module.__name__].run_in(module)


def installed() -> list[CodeBundle]:
    return [finder for finder in sys.meta_path if isinstance(finder, CodeBundle)]


def source_at(path: Path) -> SourceFile | None:
    """The file as it was shipped, or else as it is on the disk."""
    path = path.resolve()
    for bundle in installed():
        for source in bundle.modules.values():
            if source.path == str(path):
                return source
    return SourceFile(str(path), path.read_bytes()) if path.is_file() else None
