"""Writes the demo's tasks beside this file: name the largest of three numbers."""

import json
import random
from pathlib import Path

rng, triples = random.Random(0), {}
while len(triples) < 1000:
    numbers = rng.sample(range(10, 100), 3)
    triples.setdefault(frozenset(numbers), numbers)  # the same numbers never come in two orders

with Path(__file__).with_name("largest.jsonl").open("w") as file:
    for a, b, c in triples.values():
        prompt = f"Which is the largest of these numbers: {a}, {b}, {c}?"
        print(json.dumps({"prompt": prompt, "answer": str(max(a, b, c))}), file=file)
