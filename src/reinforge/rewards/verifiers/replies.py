"""Finding the part of a reply that is its answer. Every search here takes linear time."""

import re
import textwrap
from collections.abc import Collection

PYTHON = ("python", "python3", "py", "py3")  # what a code block may call it
_OPENING = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#-]*)[ \t]*$")
_LABEL = re.compile(
    r"\banswer[*_ ]{0,4}(?: is)?[*_ ]{0,4}:|\banswer is\b|(?<!#)####(?!#)", re.IGNORECASE
)


def fenced(reply: str, languages: Collection[str]) -> list[str]:
    """The code blocks in these languages, or else those that name none. The last may be open."""
    blocks: list[tuple[str, list[str]]] = []
    fence = ""
    for line in reply.replace("\r\n", "\n").split("\n"):
        if fence and line.rstrip().endswith(fence):
            blocks[-1][1].append(line.rstrip().rstrip("`"))
            fence = ""
        elif fence:
            blocks[-1][1].append(line)
        elif line.count("```") == 2:  # ```sql SELECT 1```
            inside = line.split("```")[1].strip()
            first, _, rest = inside.partition(" ")
            blocks.append((first.lower(), [rest]) if first.lower() in languages else ("", [inside]))
        elif "```" in line and (opening := _OPENING.search(" ".join(line[-200:].split()))):
            fence = opening[1]
            blocks.append((opening[2].lower(), []))
    texts = [(language, "\n".join(lines)) for language, lines in blocks if "".join(lines).strip()]
    named = [text for language, text in texts if language in languages]
    return named or [text for language, text in texts if not language]


def last_block(reply: str, languages: Collection[str]) -> str:
    """The last code block, or else the answer tag's text, or else the whole reply."""
    blocks = fenced(reply, languages)
    return textwrap.dedent(blocks[-1] if blocks else untagged(reply)).strip()


def untagged(reply: str, tag: str = "answer") -> str:
    """What the last such tag holds, or else the whole reply."""
    return reply.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0]


def marked(reply: str) -> str | None:
    """The last answer in a tag, in a box, or on the line after a label. None if there is none."""
    label = max((match.end() for match in _LABEL.finditer(reply)), default=-1)
    tag, box = reply.rfind("<answer>"), reply.rfind("\\boxed{")
    if max(label, tag, box) < 0:
        return None
    if tag > max(label, box):
        return untagged(reply).strip()
    if box >= label:
        inside = braced(reply[box + len("\\boxed") :]) or ""
        return re.sub(r"\\(?:text|math)[a-z]{0,2}\{([^{}]*)\}", r"\1", inside).strip()
    line = reply[label:].lstrip("*_: \t\r\n").partition("\n")[0]
    return line.partition("</answer>")[0].strip().removesuffix(".").strip("*_ ")


def braced(text: str) -> str | None:
    """What the brace that opens `text` holds. None if it is never closed."""
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()]
    return None
