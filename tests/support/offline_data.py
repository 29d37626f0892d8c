"""Fixed data that a tiny model learns from in seconds: replies of digits beat those of letters."""

import json
import random
import string

import reinforge

SMALL = {"model.device": "cpu", "grading.in_process": True, "checkpoint.every": 1000}


def prompts(count=24):
    return [f"{n % 7}+{n // 7}?" for n in range(count)]


def pairs(count=24, seed=0):
    rng = random.Random(seed)

    def text(characters):
        return "".join(rng.choices(characters, k=rng.randint(2, 6)))

    return [
        {"prompt": prompt, "chosen": text("0123"), "rejected": text(string.ascii_lowercase[:4])}
        for prompt in prompts(count)
    ]


def unpaired(column, good, bad):
    return [
        {"prompt": row["prompt"], "completion": row[side], column: value}
        for row in pairs()
        for side, value in (("chosen", good), ("rejected", bad))
    ]


def digits(completion):
    return sum(map(str.isdigit, completion)) / 6


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def train(recipe, model, data, out, steps=6, reward=None, resume=False, **settings):
    """Keywords use __ for the dot."""
    own = {key.replace("__", "."): value for key, value in settings.items()}
    overrides = SMALL | {"optim.lr": 0.01, "rollout.prompts": 6} | own
    return reinforge.train(
        recipe=recipe,
        model=model,
        data=data,
        out=out,
        steps=steps,
        reward=reward,
        resume=resume,
        set=overrides,
    )
