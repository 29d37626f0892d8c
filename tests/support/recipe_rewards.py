"""The rewards and the tool of recipe_fixtures.py.

Every run reads and copies the file of its reward, with all that it imports, so this one is small.
"""

import reinforge


def odd(completion):
    """No policy masters this in a few steps, so most groups have a spread."""
    return sum(map(ord, completion)) % 2


def mostly_odd(completion, answer):
    """One task is always solved and one never is."""
    return {"1": 1, "2": 0}.get(answer, odd(completion))


def graded(completion):
    return sum(map(ord, completion)) % 5 / 4


def rarely(completion):
    return sum(map(ord, completion)) % 7 == 1


def with_strategies(completion):
    return {"score": odd(completion), "same_strategy": 1 + len(completion) % 3}


def with_step_scores(completion):
    steps = [
        reinforge.Score(ord(letter) % 3, place=reinforge.Place.span(start, start + 1))
        for start, letter in enumerate(completion)
    ]
    return [reinforge.Score(odd(completion)), *steps]


def odd_tokens(episode):
    return sum(sum(turn.ids) for turn in episode.turns) % 2


def graded_tokens(episode):
    return sum(sum(turn.ids) for turn in episode.turns) % 3 / 2


def python(code: str):
    """Stands in for the sandbox, which would start a process for each episode."""
    if code in ("print(0)", "print(1)", "print(2)"):
        raise ValueError(code)
    return "4"
