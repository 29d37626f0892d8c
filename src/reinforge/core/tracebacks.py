"""An error in the user's code, in one line."""

import traceback
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}/"


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # its class is the user's too
        message = ""
    return f"{type(error).__name__}: {message}".removesuffix(": ")[:2000]


def locate(error: BaseException, file: str | None = None) -> str:
    """With its last line in `file`, or else in any file that is not a library's."""
    stack = traceback.extract_tb(error.__traceback__)
    outside = (f for f in stack if not f.filename.startswith((_PACKAGE, "<frozen ")))
    frames = [f for f in stack if f.filename == file]
    frames = frames or [f for f in outside if "/lib/python" not in f.filename]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + place
