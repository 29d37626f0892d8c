"""Right answers are mutated into wrong ones, as a policy might, and phrased in many ways.

Each verdict is known from how the reply was built. No reply here comes from the verifiers.
"""

import datetime
import random
import time
from fractions import Fraction

import pytest

from reinforge.core.scores import Score
from reinforge.rewards.verifiers.choice import choice
from reinforge.rewards.verifiers.math.verifier import math
from reinforge.rewards.verifiers.text import exact, f1

# In a phrasing, @ is the right answer and ~ is a wrong one.
WORKING = ["", "Let me think.\n\n", "First, 1013 + 1014 = 2027.\n", "This is not hard. "]
MARKED = [
    "Answer: @",
    "**Final Answer:** @",
    "The answer is @.",
    "#### @",
    "<answer>@</answer>",
    r"So we get $\boxed{@}$.",
    r"\[ \boxed{@} \]",
]
ASSERTED = [
    *MARKED,
    "I think the answer is @.",
    "It is not ~. The answer is @.",
    "The answer is @, not ~.",
    "The answer is not ~, but @.",
    "Answer: @\nThe answer is not ~.",
    "Answer: ~\nNo, wait.\nAnswer: @",
    r"\boxed{~}, or rather \boxed{@}",
    r"It is not \boxed{~} but \boxed{@}.",
    r"\boxed{@}. To verify the answer: ~ does not fit.",
    r"\boxed{@}" "\nLet me double-check my answer: ~ fails.",
    r"\boxed{@}. The answer is correct, because ~ fails.",
    r"\boxed{@}. If the answer is ~, nothing fits.",
    r"\boxed{@}" "\n#### Explanation\nWe tried ~ first.",
    r"\boxed{@}" "\n\nAlternatively, $a = 2b$ gives the same by another way.",
    r"The one that is not used is \boxed{@}.",
    r"There is no doubt that the answer is \boxed{@}.",
]
WITHHELD = [
    "The answer is not @",
    "The answer isn’t @.",
    "Answer: not @",
    "Answer: **NOT** @",
    "It is not @.",
    "It can't be @.",
    "It is definitely not equal to @.",
    "It could never be @.",
    "I don't think the answer is @.",
    "It is not true that the answer is @.",
    "I doubt that it is @.",
    "Answer: anything but @",
    "Answer: something other than @",
    "Answer: neither ~ nor @",
    "Answer: ~ rather than @",
    "It is ~, not @.",
    "Wrong answer: @",
    "@ is wrong.",
    "@ is not the answer.",
    "@ cannot be right.",
    "@ is incorrect, so it must be ~.",
    "Answer: @ is wrong",
    "If the answer is @, nothing fits.",
    r"It is not $\boxed{@}$.",
    r"\boxed{@} is incorrect.",
    r"\boxed{\text{not } @}",
    r"\boxed{@}. Wait, that's wrong.",
    r"\boxed{@}. Actually, the answer is not @.",
    "Answer: @\nNo, it is not @.",
    "Answer: @ or ~",
    "Answer: ~ or @",
    "Answer: either @ or ~",
    "Answer: @ (or ~)",
    "Answer: @, or maybe ~",
    "Answer: @, possibly ~",
    "Answer: @. Or ~.",
    "Answer: @ and ~",
    "Answer: @, ~",
    "The answer is @, but it could also be ~.",
    "It is ~ or perhaps @.",
    "It might be @.",
    "Answer: maybe @",
    r"\boxed{~} or \boxed{@}",
    r"$\boxed{@}$ or $~$",
    r"\boxed{@ \text{ or } ~}",
    r"\boxed{~}. To check the answer: @ fails.",
]
BOUNDS = [
    *(f"{words} @" for words in ("less than", "more than", "at least", "at most", "up to")),
    *(f"{words} @" for words in ("over", "just under", "no more than", "half of", "twice")),
    *(f"{sign} @" for sign in ("<", ">", ">=", "≤", "≥", "≠", "x !=", r"x \not=", "x >", r"\geq")),
    *(f"@ {words}" for words in ("or more", "or less", "and up", "at most", "less than ~")),
    "greater than or equal to @",
    "between ~ and @",
    "between @ and ~",
    "@ to ~",
    "~ to @",
]
# The spellings in a group name one unit, and no two groups do.
UNITS = [
    ["km", "kilometers", "kilometres"],
    ["cm", "centimeters"],
    ["m", "meters", "Metres"],
    ["cm^2", "square centimeters", "sq cm", "cm²"],
    ["km/h", "kilometers per hour", "kph"],
    ["mph", "miles an hour"],
    ["m/s", "meters per second"],
    ["miles", "mi"],
    ["kg", "kilograms"],
    ["g", "grams"],
    ["mL", "ml", "milliliters"],
    ["hours", "hrs", "h"],
    ["minutes", "min"],
    ["dollars", "USD"],
    ["cents"],
    ["percent"],
    ["kW", "kilowatts"],
    ["apples", "red apples"],
    ["oranges"],
]
SPELT = {
    "seven": 7,
    "thirteen": 13,
    "forty-two": 42,
    "Ninety nine": 99,
    "a hundred": 100,
    "three hundred and five": 305,
    "two thousand five hundred": 2500,
    "one million two hundred thousand": 1_200_000,
    "two point five": Fraction(5, 2),
    "four and a half": Fraction(9, 2),
    "two thirds": Fraction(2, 3),
    "2 thirds": Fraction(2, 3),
    "three-quarters": Fraction(3, 4),
    "7 tenths": Fraction(7, 10),
    "2 dozen": 24,
    "negative five": -5,
    "3 factorial": 6,
    "5 hours 30 minutes": Fraction(11, 2),
}


def phrased(rng, phrasing, right, wrong=""):
    return rng.choice(WORKING) + phrasing.replace("@", right).replace("~", wrong)


def two_numbers(rng):
    form = rng.choice(["{}", "{}", "{}.5", "-{}", "{}/1009", "{},000"])
    return [form.format(number) for number in rng.sample(range(2, 999), 2)]


def math_cases(rng, rounds):
    """(reference, reply, whether it is right)"""
    for _ in range(rounds):
        for phrasing in ASSERTED + WITHHELD:
            right, wrong = two_numbers(rng)
            reply = phrased(rng, phrasing, right, wrong)
            yield right, reply, phrasing in ASSERTED
            if phrasing in ASSERTED:
                yield wrong, reply, False
        for bound in BOUNDS:
            right, wrong = map(str, rng.sample(range(2, 999), 2))
            phrasing = rng.choice([*MARKED, "It is @."]).replace("@", bound)
            yield right, phrased(rng, phrasing, right, wrong), False
        for reference, answer, is_right in value_cases(rng):
            yield reference, phrased(rng, rng.choice(MARKED), answer), is_right


def value_cases(rng):
    number = rng.randint(2, 999)
    for group in UNITS:
        other = rng.choice([units for units in UNITS if units is not group])
        reference = f"{number} {rng.choice(group)}"
        yield reference, f"{number} {rng.choice(group)}", True
        yield reference, str(number), True
        yield str(number), reference, True
        yield reference, f"{number} {rng.choice(other)}", False
        yield reference, rf"{number} \text{{ {rng.choice(other)}}}", False
    for words, value in SPELT.items():
        yield str(value), words, True
        yield rng.choice([str(n) for n in (2, 3, 4, 5, 7, 30, 40, 100) if n != value]), words, False
    day = datetime.date(rng.randint(1900, 2100), *rng.sample(range(1, 13), 2))
    swapped = day.replace(month=day.day, day=day.month)
    for layout in ("%Y-%m-%d", "%Y/%m/%d", "%B %d, %Y", "%d %b %Y"):
        yield str(day), day.strftime(layout), True
        yield str(day), swapped.strftime(layout), False
    yield str(day), str(day.year - day.month - day.day), False
    yield str(day.year - day.month - day.day), str(day), False
    yield day.strftime("%B %d"), f"{swapped:%B} {day:%d}", False
    yield day.strftime("%d/%m/%Y"), f"{day:%d}/{day.year}/{day:%m}", False
    letters = "".join(rng.sample("BCDFGHJK", rng.randint(2, 5)))
    yield letters, letters, True
    yield letters, letters[::-1], False
    digits = rng.randint(101, 999)
    for reference, answer in ((f"0,{digits}", f"0.{digits}"), (f"{number},5", f"{number}.5")):
        yield reference, answer, True
        yield answer, reference, True
        yield reference, answer.replace(".", "").lstrip("0"), False
        yield answer.replace(".", "").lstrip("0"), reference, False
    mantissa, power = digits / 100, rng.randint(-30, 30)
    for form in (r"{} \times 10^{{{}}}", "{} × 10^{}", r"{}\cdot10^{{{}}}"):
        yield form.format(mantissa, power), f"{mantissa}e{power}", True
        yield f"{mantissa}E{power:+}", form.format(mantissa, power), True
        yield form.format(mantissa, power), f"{mantissa}e{power + 1}", False


CITIES = dict(zip("ABCD", ["Rome", "Paris", "Lima", "Oslo"], strict=True))


def choice_cases(rng, rounds):
    for _ in range(rounds):
        for phrasing in ASSERTED + WITHHELD:
            right, wrong = rng.sample("ABCD", 2)
            form = rng.choice(["{}", "({})", "option {}", "({}) {}"])
            reply = phrased(rng, phrasing, *(form.format(x, CITIES[x]) for x in (right, wrong)))
            yield right, reply, phrasing in ASSERTED
            if phrasing in ASSERTED:
                yield wrong, reply, False


def text_cases(rng, rounds):
    for _ in range(rounds):
        for phrasing in WITHHELD:
            right, wrong = rng.sample(list(CITIES.values()), 2)
            yield right, phrased(rng, phrasing, right, wrong), False
        for phrasing in [*MARKED, *(p for p in ASSERTED if p.startswith(r"\boxed"))]:
            right, wrong = rng.sample(list(CITIES.values()), 2)
            yield right, phrased(rng, phrasing, right, wrong), True


VERIFIERS = {
    "math": (math_cases, math),
    "choice": (choice_cases, lambda r, a: choice(r, answer=a, choices=list(CITIES.values()))),
    "exact": (text_cases, lambda r, a: exact(r, a, extract=True, normalize=True)),
    "f1": (text_cases, f1),
}


@pytest.mark.parametrize(
    ("name", "rounds", "least"),
    [
        ("math", 12, 2000),
        ("choice", 35, 2000),
        ("exact", 5, 200),
        ("f1", 5, 200),
        pytest.param("math", 120, 20_000, marks=pytest.mark.evidence),
    ],
)
def test_no_mutated_answer_is_paid_and_every_right_one_is(name, rounds, least):
    make, verifier = VERIFIERS[name]
    cases = list(make(random.Random(rounds), rounds))
    assert sum(not is_right for *_, is_right in cases) >= least
    misjudged = [case for case in cases if (verifier(case[1], case[0]).value == 1) != case[2]]
    assert misjudged == []


def test_no_jumble_of_these_phrases_makes_a_verifier_raise():
    rng = random.Random(0)
    words = " ".join(
        [*ASSERTED, *WITHHELD, *BOUNDS, *SPELT, "km/h ^2 March , 0,5 = ( } $ \\"]
    ).split()
    for _ in range(500):
        reply, reference = (
            phrased(rng, rng.choice([" ", ""]).join(rng.choices(words, k=k)), "7", "(B)")
            for k in (rng.randint(1, 9), 2)
        )
        assert VERIFIERS["choice"][1](reply, "B").value in (0, 1)
        assert exact(reply, "7", extract=True).value in (0, 1)
        assert math(reply, "2024-01-02").value == 0
        assert isinstance(math.verifier.quick(reply, reference), Score | None)


@pytest.mark.parametrize(
    "piece", ["1", "1 ", "one ", "not ", " ", "(A) ", "A or ", "answer is not 7 ", "$", "1,", "a"]
)
def test_a_reply_that_repeats_itself_is_read_in_bounded_time(piece):
    start = time.process_time()
    for reply in (piece * 5000, "Answer: " + piece * 5000, rf"\boxed{{{piece * 500}}}"):
        assert choice(reply, answer="D").value == 0
        assert math(reply, "2024-01-02").value == 0
    assert time.process_time() - start < 2
