"""Runs one call of the `python` tool. Its text goes to the sandbox, so it imports none of ours."""

import _ast  # `ast` is slow to import
import os
import sys

_FILE = "<code>"


def main(earlier: list[str], code: str) -> None:
    module = sys.modules["__main__"] = type(sys)("__main__")
    try:
        if earlier:
            _quietly(earlier, vars(module))
        _run(code, vars(module))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


def _run(code: str, names: dict[str, object]) -> None:
    """As a notebook would."""
    tree = compile(code, _FILE, "exec", _ast.PyCF_ONLY_AST)
    assert isinstance(tree, _ast.Module)
    last = tree.body[-1] if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
    tree.body = tree.body[:-1] if last else tree.body
    exec(compile(tree, _FILE, "exec"), names)
    if last is not None:
        value = eval(compile(_ast.Expression(last.value), _FILE, "eval"), names)
        if value is not None:
            print(repr(value))


def _quietly(codes: list[str], names: dict[str, object]) -> None:
    kept, nowhere = [os.dup(1), os.dup(2)], os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    try:
        for code in codes:
            try:
                exec(compile(code, "<earlier code>", "exec"), names)
            except (SystemExit, Exception):  # its files are still there, so it may fail this time
                continue
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(kept[0], 1)
        os.dup2(kept[1], 2)
