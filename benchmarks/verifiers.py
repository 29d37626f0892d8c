"""How many of MBPP's reference solutions `code` grades in a second, and which of them fail.

    python benchmarks/verifiers.py mbpp.jsonl

The time includes starting the workers. Each program has a sandbox of its own.
"""

import argparse
import asyncio
import json
import os
import time
from pathlib import Path

from reinforge.config.settings import GradingSettings, PartSpec
from reinforge.core.records import Episode, Group, Task
from reinforge.rewards.grader import Grader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="mbpp.jsonl or sanitized-mbpp.json")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    text = options.file.read_text(encoding="utf-8")
    rows = json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))
    episodes = tuple(
        Episode(Task(str(row["task_id"]), "", None, row), (), completion=row["code"])
        for row in rows
    )
    load, start = os.getloadavg()[0], time.perf_counter()
    grading = GradingSettings(workers=options.workers)
    with Grader({"code": PartSpec(name="code")}, {}, grading, 1) as grader:
        graded = asyncio.run(grader.grade(Group(episodes))).episodes
    seconds = time.perf_counter() - start
    failed = [episode for episode in graded if episode.reward != 1]
    for episode in failed:
        print(f"task {episode.task.id}: {episode.scores['code'].detail}")
    print(
        f"{len(rows) - len(failed)} of {len(rows)} pass, in {seconds:.1f} s: "
        f"{len(rows) / seconds:.1f} a second (load average {load:.1f} at the start)"
    )


if __name__ == "__main__":
    main()
