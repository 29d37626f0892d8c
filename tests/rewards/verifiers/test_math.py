import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from reinforge.config.settings import GradingSettings, PartSpec
from reinforge.core.errors import UserError
from reinforge.core.records import Episode, Group, Task
from reinforge.core.scores import Score, Status
from reinforge.rewards.functions import built_in_verifiers
from reinforge.rewards.grader import Grader


def rewards(name, timeout=30.0, **options):
    grading = GradingSettings(workers=1, timeout=timeout)
    return Grader({"it": PartSpec(name=name, **options)}, {}, grading, 16)


def score(grader, reference, reply, **fields):
    episode = Episode(Task("t", "p", reference), (), completion=reply, **fields)
    return asyncio.run(grader.grade(Group((episode,)))).episodes[0].scores["it"]


@pytest.fixture(scope="module")
def math():
    with rewards("math") as grader:
        yield grader


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("41", "Answer: **41**"),
        ("41", "**Final Answer:**\n\n41"),
        ("41", r"\boxed{\text{41}}"),
        ("41", r"\text{41}"),
        ("41", "#### 41\n" + "That took 3 steps and 2 checks. " * 200),
        ("41", "#### Step 1: add\nWe have 40 + 1 = 41 apples."),
        ("41", "The answer is 41 apples in 3 boxes."),
        ("41", "Answer: She is left with $41."),
        ("41", r"\boxed{40}. No, wait. The answer is 41."),
        ("41", r"Answer: 40. No, wait: $\boxed{41}$, and the answer is below 50."),
        ("41", "<answer> 41 </answer> after 2 tries"),
        ("41", "She had $5 and got $36, so she has $41 a day."),
        ("41", "Tom has 2 more (41 marbles)."),
        ("41", r"\boxed{41 \text{ cm}^2}"),
        ("41", "It weighs 41kg"),
        ("18", "Answer: 9 eggs * $2 = $18"),
        ("18", "She has:\n- 18 eggs"),
        ("18", "答案是18。"),
        ("41", "x = 41.00"),
        ("41", "The largest of 12, 41 and 7 is 41!"),
        ("41", "It is <b>41</b>"),
        ("41", "She has 40+1=<<40+1=41>>41 now"),
        ("120", r"\boxed{5!}"),
        ("Half of 2468 is <<2468/2=1234>>1234.\n#### 1,234", "So he pays $1234."),
        (1234, r"\boxed{1{,}234}"),
        (0.1 + 0.2, "0.3"),
        (1e-7, r"\boxed{10^{-7}}"),
        ("-3", "It falls to −3 degrees"),
        ("0.25", r"\boxed{\frac14}"),
        (r"\frac14", "0.25"),
        (r"-\frac{3}{2}", "Answer: -1 1/2"),
        (r"\frac13", "0.333333"),
        ("50", "It is 50%."),
        ("2500000", "about 2.5 million people"),
        (r"90^\circ", "90°"),
        (r"2\sqrt{3}", r"So it is $\sqrt{12}$ long."),
        (r"2\sqrt{3}", "Answer: 2√3"),
        (r"\sqrt{2}", "1.41421356"),
        ("x^2 + 2x + 1", r"\boxed{(x+1)^2}"),
        (r"\left( 3, \frac{\pi}{2} \right)", "The point is (3, π/2)."),
        (r"\text{Evelyn}", "Answer: evelyn"),
        (r"\text{(C)}", r"\boxed{C}"),
        ("1000", "Answer: 1 000"),
        ("1000", r"Answer: 1,\! 000"),
        ("0.1", "Answer: 10⁻¹"),
        (r"2\pi", "Answer: 2·π"),
        ("12", "Answer: ≈ ₹12"),
        ("12", "### Answer\n12 m², in 3 rooms"),
        ("-3", "It is negative 3"),
        ("3", "Answer: three"),
        ("2.5", "Answer: 2 and a half"),
        ("1, 2", "The answer is x = 2 or x = 1"),
        (r"\frac16", r"\boxed{0.1\overline{6}}"),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12} \text{ inches}}"),
        ("2^{2^{99}}", r"\boxed{2^{2^{99}}}"),
        ("3:00", "We meet at 3:00 pm"),
    ],
)
def test_a_right_answer_is_accepted_however_it_is_written(math, reference, reply):
    assert score(math, reference, reply) == Score(1.0)


@pytest.mark.parametrize(
    ("question", "reference", "reply", "expected"),
    [
        ("What is 13 + 24?", "37", "13 + 24.", 0),
        ("What is 13 + 24?", "37", r"\boxed{24 + 13 + 0}", 0),
        ("What is 15 + 15?", "30", "15 + 15 might seem like a simple", 0),
        ("What is 13 + 24?", "37", "37 = 13 + 24, so 13 + 24 = 37.", 1),
        ("Take 4 from 9.", "5", "Answer: 9 - 4", 0),
        ("Two times three?", "6", "Answer: 2·3", 0),
        ("Two times three?", "6", "Answer: 2 x 3", 0),
        ("Expand 2(3 + 4).", "14", r"\boxed{2(7)}", 0),
        ("Divide 84 by 7.", "12", r"\boxed{\frac{84}{7}}", 0),
        ("Divide 84 by 7.", "12", "84 ÷ 7", 0),
        ("Add a half and a third.", "5/6", r"\boxed{\frac{1}{2} + \frac{1}{3}}", 0),
        ("Simplify 6/8.", "3/4", "Answer: 6/8", 0),
        ("6 of 8 are red. What share?", "3/4", "Answer: 6/8", 1),
        ("Which is more, 1/2 or 1/3?", "0.5", "Answer: 1/2", 1),
        ("Compute $2^{10}$.", "1024", "Answer: 2^10", 0),
        ("How many outcomes have ten tosses?", "1024", r"\boxed{2^{10}}", 1),
        (r"Compute $\sqrt{16}$.", "4", r"\boxed{\sqrt{16}}", 0),
        ("Compute 5!", "120", r"\boxed{5!}", 0),
        ("Which is largest: 12, 41 or 7?", "41", "41", 1),
        ("How many?", "6020", r"\boxed{6.02 \times 10^{3}}", 1),
        ("Simplify.", r"1 + \sqrt{2}", r"\boxed{\sqrt{2} + 1}", 1),
    ],
)
def test_a_calculation_that_is_left_undone_is_no_answer(math, question, reference, reply, expected):
    for prompt in (question, [{"role": "user", "content": question}]):
        group = Group((Episode(Task("t", prompt, reference), (), completion=reply),))
        assert asyncio.run(math.grade(group)).episodes[0].scores["it"].value == expected


def test_a_wrong_fraction_is_not_called_a_calculation_left_undone(math):
    assert score(math, "9", r"\boxed{\frac{14}{3}}") == Score(0.0)
    assert "is an expression" in score(math, "9", r"\boxed{\frac{27}{3}}").detail


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        ("2^{-80}", "2^{-81}"),
        ("(1, 2^{-80})", "(1, 2^{-81})"),
        ("0.0000001", "0.0000002"),
        ("10^{70}", "10^{70}+1"),
        ("x+y=0", "x-y=0"),
        (r"\pm 5", "5"),
        ("3:00", "4:00"),
        ("3:00 am", "3:00 pm"),
        ("1000000", "1000001"),
        (r"\frac13", "0.33"),
        ("5", "-5"),
        ("5", "5x"),
        ("5", "5 million"),
        ("5", "4 or 5"),
        ("12", "1, 2"),
        ("(1,2)", "(2,1)"),
        ("3", "1 2"),
        ("2", "2t"),
        ("2", "2 squared"),
        ("1", "x = 1 or x = 2"),
        ("52_8", "52_9"),
        ("12", "12 trillion"),
        ("east", "seat"),
    ],
)
def test_different_mathematics_is_wrong_both_ways(math, reference, answer):
    for wanted, given in ((reference, answer), (answer, reference)):
        assert score(math, wanted, rf"\boxed{{{given}}}") == Score(0.0)
        assert score(math, wanted, f"Answer: {given}") == Score(0.0)


@pytest.mark.parametrize(
    "reply", [r"\boxed{41}, or rather \boxed{42}", "41 at first, then 42", "It is 41 or 42"]
)
def test_the_last_answer_given_wins(math, reply):
    assert score(math, "41", reply) == Score(0.0)


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("7", "The answer is not 7"),
        ("5", "Answer: less than 5"),
        ("5 km", "Answer: 5 cm"),
        ("2024-01-02", "Answer: 2024-02-01"),
        ("2024-01-02", "Answer: 2021"),
        ("0,125", "Answer: 125"),
        ("$5", "Answer: 5 cents"),
        ("$5", "Answer: €5"),
        ("5 cents", "Answer: $5"),
        ("10 north", "Answer: 10 south"),
        ("10 km north", "Answer: 10 km to the south"),
        ("2", "Answer: 2 thirds"),
        ("2", r"\boxed{2\text{ thirds}}"),
        ("36", r"There are \boxed{12} rows. To verify the answer: 12 * 3 = 36 seats."),
        ("0,125", r"\boxed{5^3}"),
        ("1,5", "Answer: 5.1"),
        ("AB", "Answer: BA"),
        ("AB", r"\boxed{B A}"),
        ("ABC", "Answer: A, B, C, D"),
        ("A1B2", "Answer: B2A1"),
        ("no", "Answer: on"),
        ("yes", "Answer: not yes"),
        ("east", "Answer: east or west"),
        (r"\text{even}", r"\boxed{\text{not even}}"),
        ("3-5", "Answer: 4-6"),
        ("01/02/2024", "Answer: 02/04/2024"),
        ("March 5", "Answer: April 5"),
        ("5 pm", "Answer: 5 a.m."),
        ("20°C", "Answer: 20°F"),
        (r"30^\circ", "Answer: 30 radians"),
        ("500 BC", "Answer: 500 AD"),
        ("50%", "Answer: 50 km"),
        ("5 km", r"It is $\boxed{5}$ cm."),
        ("5 km", "Answer: **5** cm"),
        ("5 km", "Answer: 5cm"),
        ("5 km", "Answer: 5m"),
        ("5 km", "Answer: 5 (cm)"),
        ("5km", "Answer: 5 m"),
        ("5 N", "Answer: 5 J"),
        ("5 mW", "Answer: 5 MW"),
        ("5 feet", "Answer: 5 in"),
        (r"2\sqrt{3} \text{ cm}", r"\boxed{2\sqrt{3} \text{ km}}"),
        ("5", "Answer: 5 feet 3 inches"),
        ("5", "Answer: 5+"),
        ("5", "Answer: 5 million dollars"),
        ("5", "Answer: 5 millions"),
        ("5", "Answer: 5k"),
        ("5", "Answer: 5 Million"),
        ("5", r"\boxed{5\text{ million dollars}}"),
        ("5", "Is it 5?"),
        ("5", "Answer: minus five"),
        ("5", "Answer: 5 below zero"),
        ("5", "Answer: 5 plus x"),
        ("5", "Answer: 5 times x"),
        ("5", "Answer: 5 minus 2"),
        ("5", "Answer: 5 pi"),
        ("5", "Answer: 5 root 2"),
        ("5", "Answer: 5 and a third"),
        ("5", "Answer: 5 point 5"),
        ("5", "Answer: 5; 6; 7"),
        ("5", "Answer: 5 apples or 6 apples"),
        ("5", "Answer: 5 or six"),
        ("5", "Answer: five or six"),
        ("5", "It is under no circumstances 5."),
        ("5", "The answer is no 5"),
        ("5", "It is impossible that it is 5."),
        ("5", "The answer is 5 if x is odd and 6 otherwise."),
        ("5", r"\boxed{5 \text{ or more}}"),
        ("5", r"\boxed{\text{at least } 5}"),
        ("5", r"The answer is less than \boxed{5}"),
        ("5", r"x > \boxed{5}"),
        ("5", r"x \ne \boxed{5}"),
        ("5", r"-\boxed{5}"),
        (r"\sqrt2", r"\boxed{\sqrt3} or \boxed{\sqrt2}"),
        (r"\sqrt2", r"It is not $\sqrt2$."),
        ("1", "I cannot say which one."),
        ("2bc", "Answer: 2"),
        ("2ms", "Answer: 2"),
        ("2 xyz", "Answer: 2"),
        ("7", "Answer: 8!=7"),
        (r"2 \pi r", r"\boxed{2\pi}"),
        (r"\frac{1}{2} m", r"\boxed{\frac12 g}"),
    ],
)
def test_a_reply_that_only_holds_the_references_digits_or_letters_is_wrong(math, reference, reply):
    assert score(math, reference, reply).value == 0


@pytest.mark.parametrize(
    ("reference", "reply"),
    [
        ("0,125", "Answer: 0.125"),
        ("1,5", "Answer: 1.5"),
        ("$5", "Answer: 5 dollars"),
        (r"\$5", "So she pays $5 each."),
        ("5 cents", "Answer: 5¢"),
        ("10 north", "Answer: 10 km north"),
        ("2", "Answer: 2 quarters"),
        ("12", r"There are \boxed{12} rows. To verify the answer: 12 * 3 = 36 seats."),
        ("12", r"\boxed{12}. Checking this answer against the problem: 12*3=36"),
        ("12", r"\boxed{12}. We can confirm that the answer is 12 * 3 = 36 seats"),
        ("12", r"\boxed{12}. Sanity check on the answer: 36/3"),
        ("12", r"\boxed{12}. This answer is 3 times smaller than 36."),
        ("12", r"\boxed{12}. Why this is the answer: 12*3=36"),
        ("12", r"\boxed{12}. Let's see if this is the right answer: 12*3=36"),
        ("12", r"\boxed{12}. Let's verify that this is the correct answer: 12*3=36"),
        ("12", "\\boxed{12}\n\n**Check the answer**\n12*3=36"),
        ("12", "\\boxed{12}\n#### Check\n12*3=36"),
        (r"6.02\times10^{23}", r"\boxed{6.02e23}"),
        ("10^{-3}", r"\boxed{1e-3}"),
        ("10^{-3}", "Answer: 1E-3"),
        (r"5\cdot 10^{-3}", "Answer: 5e-3"),
        (r"\frac{5}{10^3}", "Answer: 5e-3"),
        ("2e-1", r"\boxed{-1+2e}"),
        ("6.02e23", "Answer: 6.02 x 10^23"),
        ("3e8 m/s", r"Answer: 3 \times 10^8 m/s"),
        ("1,5 km", "Answer: 1.5 km"),
        ("1.234,56", "Answer: 1234.56"),
        ("1.5", r"\boxed{1{,}5}"),
        ("1,2", r"\boxed{2, 1}"),
        ("100000", "Answer: 1,00,000"),
        ("(0,125)", r"\boxed{(0, 125)}"),
        ("AB", "The answer is AB."),
        ("yes", "Answer: Yes"),
        (r"\text{east}", "The answer is east."),
        ("ab", r"\boxed{a \cdot b}"),
        ("3-5", "Answer: 3-5"),
        ("March 5", "Answer: 5th of March"),
        ("March 5", "Answer: 5 March"),
        ("3:00", "We meet at 3:00 p.m."),
        ("20°C", "Answer: 20 degrees Celsius"),
        (r"30^\circ", "Answer: 30 degrees"),
        (r"50\%", "Answer: 50 percent"),
        ("0.5", "Answer: 50 percent"),
        ("5 inches", "Answer: 5 in."),
        ("5 km", "Answer: 5 in total"),
        ("5", "It is 5 cm^2."),
        ("5 miles", "He walks 5 miles a day."),
        (r"2\sqrt{3} \text{ cm}", r"\boxed{\sqrt{12}\,\mathrm{cm}}"),
        ("5.2", "Answer: 5 dollars and 20 cents"),
        ("5", r"She needs at least \boxed{5} buses."),
        ("5", "They add up to 5."),
        ("5", "It rose from 3 to 5."),
        ("5", "The number of students who did not pass is 5."),
        ("5", "Those who don't swim have 5 toys."),
        ("5", "5 students did not pass."),
        ("5", "She got 5 wrong."),
        ("5", "She has 5 more than Tom."),
        ("5", "Answer: 5 more apples"),
        ("5", "The difference between them is 5."),
        ("5", "> 2+3 = 5"),
        ("5", "Answer: 5 (not 6)"),
        ("5", "Answer: 5. Is there anything else?"),
        ("5", "Answer: 5 boys or girls"),
        ("5", "So the answer is five."),
        ("18", "He pays $18 for the two books."),
        ("2", r"So $2x=4$, or $x=\boxed{2}$."),
        ("2", "So 2x=4, or x=2."),
        ("2", r"So $x^2=4$, or $\boxed{2}$ for the side."),
        ("0.5", r"\boxed{\frac12} or \boxed{0.5}"),
        ("0.5", "Answer: 1/2 or 50%"),
        ("0.5", "Answer: 0.5 (or 1/2)"),
        ("2", "Answer: 2 hours, or 120 minutes"),
        ("2", r"\sqrt{4}, or \boxed{2}"),
        ("1, 2", r"$x=\boxed{1}$ or $x=\boxed{2}$"),
        (r"x<1 \text{ or } x>2", r"\boxed{x<1 \text{ or } x>2}"),
        (r"x \le 5", "Answer: x ≤ 5"),
        ("x>5", "The answer is x > 5."),
        (r"\frac13", r"$\boxed{\frac13}$ or approximately 0.333"),
        ("3", "Answer: 3rd"),
        ("1", "Answer: one"),
        ("5", "Answer: <b>5</b>"),
        ("5", r"\boxed{5\text{ apples in total}}"),
        ("5", r"\boxed{5 \text{ of them}}"),
        ("5", r"\boxed{5 \text{ more apples}}"),
        ("5", r"\boxed{5 \text{ more than Tom}}"),
        ("18", r"\boxed{\$18 \text{ a day}}"),
        ("18", r"\boxed{18 \text{ dollars per day}}"),
        ("12 people in total", "Answer: 12"),
        ("5", r"\boxed{5 \text{ boys and girls}}"),
        ("5", r"\boxed{5 \text{ times}}"),
        ("5 times", "Answer: 5"),
        ("less than 5", "Answer: less than 5"),
        ("less than 5", r"\boxed{less than 5}"),
        ("no solution", r"\boxed{\text{no solution}}"),
        ("Not possible", "Answer: not possible"),
        (r"\text{none}", r"\boxed{\text{None}}"),
        ("two", "Answer: 2"),
        ("May", "Answer: May"),
        ("one", "Answer: one"),
        ("2bc", r"\boxed{2cb}"),
        ("5", "It does not matter, so the answer is 5."),
        ("5", "Since it cannot be negative the answer is 5."),
        ("5", r"As x cannot be negative we get \boxed{5}."),
        ("5", r"The ones that are not red number \boxed{5}."),
        ("5", r"We can't go lower, leaving $\boxed{5}$."),
        ("5", "The number of ways Tom does not sit by Ann = 5"),
        ("5", "If I am not mistaken the answer is 5."),
        ("5", r"The probability of not winning is \boxed{5}%"),
        ("5", r"She will not eat \boxed{5} of the apples."),
        ("5", r"The answer is \boxed{5}. Is that right? Yes."),
        ("5", "The answer is 5 or, in words, five."),
        ("5", r"$a$ or $b$ is $\boxed{5}$"),
        ("5", "The chance of 2 or 3 is 5."),
        ("5", "He works 2 to 3 hours, so 5."),
        ("5", r"Rounded up to \boxed{5}"),
        ("5", "The sum is equal to 5."),
        ("5", "Answer: 5 years old"),
        ("x^2", r"\boxed{x^{2}}"),
        ("3 x", r"\boxed{3x}"),
        (r"2 \pi r", r"\boxed{2r\pi}"),
        (r"4\text{ cm}, 5\text{ cm}", r"\boxed{4\text{ cm}, 5\text{ cm}}"),
        (r"30^\circ, 60^\circ", r"\boxed{60^\circ, 30^\circ}"),
        ("1.5", "Answer: 1,50 €"),
        ("(1,2)", "The answer is (1,2)."),
        ("[1,2)", "Answer: [1,2)"),
        ("-5", "Answer: -$5"),
        (r"\frac{1}{2}", "Answer: one half"),
        (r"\frac{1}{2}", "Answer: half"),
    ],
)
def test_units_checks_and_harmless_words_leave_a_right_answer_right(math, reference, reply):
    assert score(math, reference, reply) == Score(1.0)


def test_replies_that_are_compared_with_each_other_keep_their_units(math):
    stated = built_in_verifiers()["math"].stated_answer("It is 5 km away.")
    assert [score(math, stated, reply).value for reply in ("5 kilometres", "5 cm")] == [1, 0]


def test_an_inequality_and_its_interval_match_both_ways(math):
    assert score(math, "1<x<2", r"\boxed{(1,2)}") == Score(1.0)
    assert score(math, "(1,2)", r"\boxed{1<x<2}") == Score(1.0)


@pytest.mark.parametrize("reply", ["", "I cannot tell you that.", r"41, so \boxed{4", r"\boxed{}"])
def test_no_answer_is_told_apart_from_a_wrong_one(math, reply):
    assert score(math, "41", reply) == Score(0.0, Status.NO_ANSWER)


def test_an_unclosed_reasoning_block_is_no_answer(math):
    assert score(math, "41", "41", answered=False) == Score(0.0, Status.NO_ANSWER)
    assert score(rewards("exact"), "41", "41", answered=False) == Score(0.0, Status.NO_ANSWER)


def test_every_thread_gets_the_same_verdict(math):
    def verdicts():
        return [score(math, "3", reply).value for reply in ("3", r"\sqrt{9}", r"\sqrt{8}")]

    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(verdicts) for _ in range(2)]
        assert [verdicts(), *(other.result() for other in others)] == [[1, 1, 0]] * 3


def test_an_equation_is_not_answered_by_its_right_side(math):
    assert score(math, "x+y=0", r"\boxed{0}") == Score(0.0)
    assert score(math, "x=0", r"\boxed{0}") == Score(1.0)


@pytest.mark.parametrize(
    "vast", ["9^{9^{9^{9}}}", "9**9**9**9", "(10^{9})!", "(" * 400 + "2" + ")" * 400], ids=range(4)
)
def test_a_power_tower_is_wrong_without_being_computed(math, vast):
    assert score(math, "3", rf"\boxed{{{vast}}}") == Score(0.0)


def test_what_is_still_too_slow_times_out_and_the_next_answer_is_graded():
    with rewards("math", timeout=1.5) as grader:
        slow = score(grader, "3", r"\boxed{((9^{9999})^{9999})^{9999}}")
        assert (slow.value, slow.status) == (None, Status.TIMEOUT)
        assert score(grader, "3", r"\boxed{\sqrt{9}}") == Score(1.0)


@pytest.mark.parametrize(
    "reference",
    ["", "?", "Sum them.\n#### ", r"\frac{1}{", float("nan"), [1], "See the back of it"],
)
def test_an_unreadable_reference_is_refused_by_origin(math, reference):
    tasks = [Task("a", "p", "12", origin="line 1"), Task("b", "p", reference, origin="line 2")]
    with pytest.raises(UserError, match=r"1 of the 2 .*: line 2"):
        asyncio.run(math.check(tasks))


def test_gsm8k_solutions_match_their_published_numbers(math, shared_rows):
    for row in shared_rows("gsm8k/test.jsonl"):
        number = int(row["answer"].split("####")[1].replace(",", ""))
        assert score(math, number, row["answer"]) == Score(1.0), row
        assert score(math, row["answer"], f"So {number + 1}.") == Score(0.0), row


def test_math_solutions_match_their_own_answer_and_not_a_neighbours(math, shared_rows):
    problems = shared_rows("math500/first250.jsonl")
    asyncio.run(math.check([Task(row["unique_id"], "p", row["answer"]) for row in problems]))
    for row, neighbour in zip(problems, problems[1:] + problems[:1], strict=True):
        assert score(math, row["answer"], row["solution"]) == Score(1.0), row
        if neighbour["answer"].removeprefix("x=") != row["answer"].removeprefix("x="):
            assert score(math, neighbour["answer"], row["solution"]).value == 0, (row, neighbour)
