"""One finding about a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reinforge.runs.files import Row


@dataclass(frozen=True)
class Diagnosis:
    name: str
    title: str
    finding: str
    advice: str = ""
    kind: Literal["fault", "good", "note"] = "fault"

    def __str__(self) -> str:
        return f"{self.title}: {self.finding} {self.advice}".rstrip()


def steps_of(rows: Sequence[Row]) -> str:
    first, last = rows[0]["step"], rows[-1]["step"]
    return f"step {last}" if first == last else f"steps {first} to {last}"
