import itertools
import re
import subprocess
import sys

import pytest

from reinforge import UserError, read_tasks
from reinforge.rewards.reasoning_gym import reasoning_gym


def generate(source, size=25, **settings):
    return read_tasks(source, set={"data": settings | {"size": size}})


def largest_subsets(count, is_allowed):
    for size in range(count, 0, -1):
        if found := list(filter(is_allowed, itertools.combinations(range(count), size))):
            return [", ".join(str(index + 1) for index in subset) for subset in found]


@pytest.mark.parametrize("difficulty", [1, 4, 7])
def test_a_schedule_is_the_only_optimum_that_brute_force_finds(difficulty):
    for task in generate("generated:scheduling", difficulty=difficulty):
        spans = re.findall(r"(\d\d:\d\d) to (\d\d:\d\d)", task.prompt)

        def apart(subset, spans=spans):
            pairs = itertools.combinations([spans[index] for index in subset], 2)
            return all(a[1] <= b[0] or b[1] <= a[0] for a, b in pairs)

        assert len(spans) == difficulty + 4
        assert largest_subsets(len(spans), apart) == [task.answer]


@pytest.mark.parametrize("difficulty", [1, 4, 7])
def test_a_subsequence_is_the_only_optimum_that_brute_force_finds(difficulty):
    for task in generate("generated:subsequence", difficulty=difficulty):
        values = [int(value) for value in re.findall(r"^\d+: (\d+)$", task.prompt, re.MULTILINE)]

        def rises(subset, values=values):
            return all(values[a] < values[b] for a, b in itertools.pairwise(subset))

        assert len(values) == difficulty + 4
        assert largest_subsets(len(values), rises) == [task.answer]


@pytest.mark.parametrize("difficulty", [1, 3, 10])
def test_sums_and_largest_numbers_agree_with_python(difficulty):
    for task in generate("generated:arithmetic", difficulty=difficulty):
        assert len(re.findall("[-+*]", task.prompt)) == difficulty
        assert task.answer == str(eval(task.prompt.removeprefix("What is ")[:-1]))
    for task in generate("generated:largest", difficulty=difficulty):
        assert int(task.answer) == max(map(int, re.findall(r"\d+", task.prompt)))


def test_tasks_are_distinct_repeatable_and_never_in_both_splits():
    train = [task.prompt for task in generate("generated:arithmetic", 1500)]
    test = [task.prompt for task in generate("generated:arithmetic", 400, split="test")]
    assert len({*train, *test}) == 1900
    assert [task.prompt for task in generate("generated:arithmetic", 10)] == train[:10]


def test_a_task_that_runs_out_says_so(caplog, monkeypatch):
    def coin(random, difficulty):
        return {"prompt": f"Side {random.randrange(9)}?", "answer": "1"}

    monkeypatch.setattr("reinforge.data.puzzles.largest", coin)
    assert len(generate("generated:largest", 100)) <= 9
    assert "distinct tasks" in caplog.text


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("generated:arithmatic", {}, "Did you mean 'arithmetic'"),
        ("generated:largest", {"difficulty": 11}, "has 1 to 10"),
        ("generated:largest", {"difficulty": 0}, "data.difficulty = 0"),
        ("generated:largest", {"split": "dev"}, "train or test"),
    ],
)
def test_bad_choices_are_refused(source, settings, message):
    with pytest.raises(UserError, match=message):
        generate(source, **settings)


def test_a_difficulty_for_other_data_is_named_as_unused(caplog):
    read_tasks(["a"], set="data.difficulty=2")
    assert "data.difficulty does nothing" in caplog.text


def test_without_reasoning_gym_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match="pip install 'reasoning-gym"):
        generate("reasoning_gym:chain_sum")


def test_reasoning_gym_makes_harder_tasks_and_scores_any_right_answer():
    pytest.importorskip("reasoning_gym")
    easy, hard = (generate("reasoning_gym:chain_sum", difficulty=level) for level in (1, 4))
    assert sum(len(task.prompt) for task in hard) > sum(len(task.prompt) for task in easy)

    (task,) = generate("reasoning_gym:countdown", 1)

    def score(reply):
        return reasoning_gym(reply, task.prompt, task.columns["metadata"], task.answer).value

    assert score(f"<answer>1</answer> No: <answer>({task.answer})</answer>") == 1
    assert score("<answer>1 + 1</answer>") < 0.1


def test_reasoning_gym_scores_with_the_settings_of_the_level():
    pytest.importorskip("reasoning_gym")
    for task in generate("reasoning_gym:word_ladder", 3, difficulty=2):  # not the default lengths
        assert reasoning_gym(task.answer, **task.columns).value == 1


@pytest.mark.slow
def test_reasoning_gym_makes_the_same_tasks_whatever_the_hash_seed(monkeypatch):
    pytest.importorskip("reasoning_gym")
    program = (
        "import reinforge; tasks = reinforge.read_tasks('reasoning_gym:ransom_note', "
        "set='data.size=20'); print([task.prompt for task in tasks])"
    )
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    other = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    prompts = [task.prompt for task in generate("reasoning_gym:ransom_note", 20)]
    assert other.stdout.decode().strip() == str(prompts)
