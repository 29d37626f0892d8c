"""Finds the code that is the user's own, which no other machine can be expected to have."""

import ast
import contextlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from reinforge.config.code_bundle import CodeBundle, SourceFile
from reinforge.config.lookup import file_of, module_name
from reinforge.config.parts import Part

# Every node has these, even where they are checkouts and not among the installed packages.
_EVERYWHERE = {"reinforge", "ray", "torch", "transformers", "transformers_modules", "peft", "vllm"}


def pack(parts: Iterable[Part] = ()) -> CodeBundle:
    """The user's modules that are loaded, those that `parts` name, and all that these import.

    Imports are read from the text, so one inside a function that has not run yet counts too.
    """
    found: dict[str, SourceFile] = {}
    folders: list[Path] = []  # of files that are named and not yet loaded
    waiting = [(name, file) for name in list(sys.modules) if (file := _loaded_from(name))]
    for value in (value for part in parts for value in (part.name, *part.settings.values())):
        if (named := file_of(value)) and (source := _read(named.resolve())):
            waiting.append((module_name(source), Path(source.path)))
            folders.append(Path(source.path).parent)
        elif isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", value):
            waiting += _files_on_the_way(value.partition(":")[0], folders)
    sought: set[str] = set()
    while waiting:
        name, file = waiting.pop()
        if name not in found and (source := _read(file)):
            found[name] = source
            for imported in set(_imports(name, source)) - sought:
                sought.add(imported)
                waiting += _files_on_the_way(imported, folders)
    # What the script defines travels by value. Running it again would start another run.
    return CodeBundle({name: s for name, s in found.items() if not name.endswith("main__")})


def with_neighbours(file: Path, module: str = "") -> dict[str, Path]:
    """A file, and the modules in its own folder that it imports, directly or not.

    They are keyed by their paths from that folder. For a `module` in a package, it is the folder
    that holds the package.
    """
    if _is_installed(str(file)):
        return {file.name: file}
    depth = module.count(".") + (bool(module) and file.name == "__init__.py")
    folder = file.parents[min(depth, len(file.parents) - 1)]
    found: dict[str, Path] = {}
    waiting = [(module, file)]
    while waiting:
        name, file = waiting.pop()
        if (key := file.relative_to(folder).as_posix()) not in found and (source := _read(file)):
            found[key] = file
            for imported in filter(_may_be_user_module, _imports(name, source)):
                waiting += _files_in([folder], imported)
    return found


def _loaded_from(name: str) -> Path | None:
    if not _may_be_user_module(name):
        return None
    attributes = getattr(sys.modules.get(name), "__dict__", {})  # a lazy module must stay so
    file = attributes.get("__file__")
    if attributes.get("__name__") != name or not isinstance(file, str) or not file.endswith(".py"):
        return None
    return None if _is_installed(file) else Path(file)


def _files_on_the_way(name: str, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    """Of `a`, `a.b` and `a.b.c`, those that are the user's modules. Nothing is imported."""
    if not _may_be_user_module(name):
        return
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name.partition(".")[0]):
            places = [*(spec.submodule_search_locations or [spec.origin or ""])]
            folders = [Path(place).parent for place in places if not _is_installed(place)]
    yield from _files_in(folders, name)


def _files_in(folders: list[Path], name: str) -> Iterator[tuple[str, Path]]:
    words = name.split(".")
    for count, word in enumerate(words, 1):
        files = [f / tail for f in folders for tail in (f"{word}/__init__.py", f"{word}.py")]
        if file := next(filter(Path.is_file, files), None):
            yield ".".join(words[:count]), file
        folders = [folder / word for folder in folders]


def _imports(name: str, source: SourceFile) -> Iterator[str]:
    package = name if source.path.endswith("__init__.py") else name.rpartition(".")[0]
    try:
        tree = ast.parse(source.text)
    except (SyntaxError, ValueError):  # it will be reported if the module is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _may_be_user_module(name: str) -> bool:
    top = name.partition(".")[0]
    return top not in _EVERYWHERE and top not in sys.stdlib_module_names


def _is_installed(file: str) -> bool:
    standard = sysconfig.get_path("stdlib") + "/"
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(standard)


def _read(file: Path) -> SourceFile | None:
    try:
        return SourceFile(str(file.absolute()), file.read_bytes())
    except OSError:  # it has gone since it was loaded
        return None
