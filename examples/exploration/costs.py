"""Prints what each variant of a study scored on held-out tasks, and what it spent to reach 0.5."""

import sys
from collections import defaultdict
from statistics import fmean

import reinforge

MARK = 0.5
variants = defaultdict(list)
for run in reinforge.compare(sys.argv[1], metric="mean_reward").scores:
    variants[run.method].append(run)

print(f"| Recipe | Each seed | Tokens | Seconds | Tokens to {MARK} | Seconds to {MARK} |")
print("|---|---|---|---|---|---|")
for name, runs in variants.items():
    reached = [next((i for i, s in enumerate(run.history) if s >= MARK), None) for run in runs]
    cells = [f"`{name}`", ", ".join(f"{run.score:.2f}" for run in runs)]
    for places in ([-1] * len(runs), reached):
        for axis, form in (("tokens", ",.0f"), ("seconds", ".1f")):
            if None in places:
                cells.append(f"{len(runs) - places.count(None)} of {len(runs)} did")
            else:
                spent = fmean(run.spent[axis][i] for run, i in zip(runs, places, strict=True))
                cells.append(format(spent, form))
    print("|", " | ".join(cells), "|")
