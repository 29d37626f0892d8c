"""What each kind of guidance shows to the sampler, and what it gives to the learner."""

import itertools
import math

import pytest
from support.scripted_policy import Steps, is_right, names, task, trained

from reinforge import Author, Place, Score, Task, UserError
from reinforge.strategies.explore.guided import framed
from reinforge.strategies.explore.prefixes import share_for

SOLVED = task(solution="one two three right", hint="{prompt} psst")
SHORT = {"strategy__explore__template": "{prompt}+{hint}"}


def wrong(*_):
    return "wrong"


def right_if_helped(text, _):
    return "wrong" if text.endswith("q|") else "right"


def test_a_share_of_the_replies_see_a_share_of_the_words_and_the_reward_sees_none():
    prompts = []

    def reward(prompt, completion):
        prompts.append(prompt)
        return completion == "right"

    settings = SHORT | {"strategy__explore__share": 0.25}
    batch = Steps([SOLVED], right_if_helped, "questa", reward, **settings)()
    found = [trained(episode) for episode in batch.groups[0].episodes]
    assert found == [("q+one two|", "right|"), *[("q|", "wrong|")] * 3]
    assert prompts == ["q"] * 4
    assert batch.on_policy
    expected = {"guided": 0.25, "guidance": 0.5, "reward_guided": 1, "reward_unguided": 0}
    assert expected.items() <= batch.metrics.items()


def test_a_hint_goes_into_the_last_user_message():
    said = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user")]
    shown = framed(Task("t", said), "{hint}: {prompt} {other}", hint="{hint}")
    assert [message["content"] for message in shown.prompt] == ["x", "x", "x", "{hint}: x {other}"]


def test_a_template_without_a_place_for_the_hint_is_refused():
    with pytest.raises(UserError, match=r"explore\.template.*\{hint\}"):
        Steps([SOLVED], wrong, "questa", strategy__explore__template="{prompt}")


def test_only_a_group_that_failed_gets_hinted_replies_which_are_trained_without_the_hint():
    steps = Steps([SOLVED], right_if_helped, "guide", **SHORT)
    batch = steps()
    assert steps.policy.asked == ["q|"] * 4 + ["q+{prompt} psst|"] * 4
    found = [trained(episode) for episode in batch.groups[0].episodes]
    assert found == [("q|", "wrong|")] * 4 + [("q|", "right|")] * 4
    assert not batch.on_policy
    replies = itertools.cycle(["wrong", "wrong", "right", "wrong"])
    assert len(Steps([SOLVED], lambda *_: next(replies), "guide")().groups[0].episodes) == 4


def test_checklists_thin_out_over_the_group_and_fade_over_the_steps():
    rubric = [*"abcde", {"text": "f", "weight": -1}]
    fading = {"strategy__explore__strength": {"steps": [1, 3], "values": [1, 0]}}
    steps = Steps([task(rubric=rubric)], wrong, "ruscarl", **SHORT | fading)
    for expected in ([6, 4, 2, 0], [3, 2, 1, 0], [0, 0, 0, 0]):
        episodes = steps().groups[0].episodes
        assert [text.count("\n") + text.count("+") for text in steps.policy.asked] == expected
        assert {trained(episode)[0] for episode in episodes} == {"q|"}
        assert expected[0] < 6 or steps.policy.asked[0] == "q+a\nb\nc\nd\ne\nAvoid this: f|"


@pytest.mark.parametrize(
    ("train_prefix", "expected"), [(False, ("q|0123", "right|")), (True, ("q|", "0123right|"))]
)
def test_a_prefix_is_graded_with_the_reply_and_counts_towards_its_limit(train_prefix, expected):
    part = {"name": "prefixed_replies", "share": 0.5, "train_prefix": train_prefix}
    steps = Steps([task(solution="01234567")], right_if_helped, strategy__explore=part)
    batch = steps()
    episodes = batch.groups[0].episodes
    assert [trained(e) for e in episodes] == [expected] * 2 + [("q|", "wrong|")] * 2
    assert (episodes[0].completion, episodes[0].guidance) == ("0123right", 0.5)
    assert len(episodes[0].pieces) == episodes[0].length
    assert [options.max_tokens for options in steps.policy.options] == [36, 36, 40, 40]
    assert batch.on_policy != train_prefix


def test_a_prefix_leaves_room_for_a_token_and_says_that_it_was_cut(caplog):
    steps = Steps([task(solution="x" * 200)], wrong, strategy__explore="prefixed_replies")
    batch = steps()
    assert trained(batch.groups[0].episodes[0]) == ("q|" + "x" * 39, "w")
    assert batch.metrics["prefix_cut"] == steps().metrics["prefix_cut"] == 1
    assert caplog.text.count("Raise rollout.max_tokens") == 1


def test_length_shaping_counts_a_prefix_that_is_not_trained_on():
    settings = {"strategy__explore": "prefixed_replies", "strategy__batch__refill": "none"}
    batch = Steps([task(solution="x" * 40)], lambda *_: "y" * 99, "dapo", **settings)()
    assert {(e.length, e.shaped) for e in batch.groups[0].episodes} == {(20, -1)}


def test_a_shaper_finds_placed_scores_after_a_prefix_that_is_not_trained_on():
    def steps(completion):
        marks = {1: -8.0, 4: -4.0, 6: -1.0, 8: -2.0}  # by character of "0123right"
        return Score(
            1.0, placed=tuple(Score(v, place=Place.span(i, i + 1)) for i, v in marks.items())
        )

    shaper = {"name": "clip_and_delta", "threshold": 0}
    settings = {"strategy__explore": "prefixed_replies", "shaping__steps": shaper}
    batch = Steps([task(solution="01234567")], right_if_helped, reward=steps, **settings)()
    # The steps of "right|" are -4, -1 and -2. They get -4 + 1, then -1, and the last nothing.
    assert batch.groups[0].episodes[0].token_rewards == (-3, 0, -1, 0, 0, 0)


def test_prefixrl_guides_three_groups_in_four_with_40_to_80_percent():
    settings = {"rollout__prompts": 200, "rollout__group_size": 1}
    batch = Steps([task(solution="x" * 20)], lambda *_: "", "prefixrl", **settings)()
    shares = [group.episodes[0].guidance for group in batch.groups]
    assert 35 < shares.count(0) < 65
    assert {round(20 * share) for share in shares} == {0, *range(8, 17)}


def test_a_past_success_becomes_a_prefix_while_there_is_room_for_it():
    part = {"name": "prefixed_by_successes", "capacity": 1}
    replies = iter(["wrong", "so it is right"] * 99)
    steps = Steps([task("a"), task("b")], lambda *_: next(replies), strategy__explore=part)
    assert [steps().metrics["successes_not_kept"] for _ in range(2)] == [0, 1]
    for expected in ("a|so it i", "b|"):
        steps()
        assert set(steps.policy.asked) == {expected}


@pytest.mark.parametrize(
    ("floor", "middle", "target"), [(0, 0.3, 0.5), (0.2, 0.6, 0.5), (0, 0.5, 0.8)]
)
def test_the_fitted_curve_finds_the_share_that_reaches_the_target(floor, middle, target):
    def rate(share):
        return floor + (1 - floor) / (1 + math.exp(-8 * (share - middle)))

    seen = [(share, rate(share)) for share in (0, 0.25, 0.5, 0.75, 1)]
    assert rate(share_for(target, seen)) == pytest.approx(target, abs=0.01)


def test_rounds_close_in_on_the_help_that_a_task_needs_and_start_there_next_time():
    def needs_eight(text, _):
        return "right" if text.count("x") >= 8 else "wrong"

    steps = Steps([task(solution="x" * 30)], needs_eight, "seele", rollout__group_size=8)
    assert trained(steps().groups[0].episodes[0]) == ("q|", "x" * 29 + "right|")
    steps()
    assert 7 <= steps.policy.asked[0].count("x") <= 10


def test_a_retry_starts_at_the_blamed_step_and_only_what_differs_is_trained():
    def say(text, _):
        if "failed" in text:
            return "Step 2 is off"
        return "then right" if "is off" in text else "fine\nbad\nworse"

    def reward(completion, answer):
        return Score(float(is_right(completion, answer)), detail="cold")

    reflect = {"strategy__explore__reflect": "{prompt} failed, {feedback}: {attempt}"}
    steps = Steps([task()], say, "r3l", reward, rollout__group_size=2, **SHORT | reflect)
    attempt, retry = steps().groups[0].episodes
    assert steps.policy.asked == [
        "q|",
        "q failed, cold: Step 1: fine\nStep 2: bad\nStep 3: worse|",
        "q+Step 2 is off|fine\n",
    ]
    assert trained(attempt) == ("q|fine\n", "bad\nworse|")
    assert trained(retry) == ("q|fine\n", "then right|")
    assert (retry.completion, retry.reward) == ("fine\nthen right", 1)
    assert attempt.turns[0].draw.logprobs == tuple(-float(index) for index in range(5, 15))


@pytest.mark.parametrize("note", ["step 0", "step 9", "no idea", ""])
def test_a_reflection_that_names_no_real_step_retries_from_the_start(note):
    batch = Steps([task()], lambda text, _: note if "failed" in text else "a\nb", "r3l")()
    assert [trained(episode) for episode in batch.groups[0].episodes] == [("q|", "a\nb|")] * 4


def test_a_demonstration_takes_one_place_in_the_group_and_none_in_the_reward():
    steps = Steps([SOLVED, task(solution="x" * 40)], wrong, "rl_plus")
    batch = steps()
    *own, given = batch.groups[0].episodes
    assert (len(own), given.reward, given.turns[0].author) == (3, 1, Author.DEMONSTRATION)
    assert trained(given) == ("q|", "one two three right|")
    assert batch.metrics["reward"] == 0
    assert steps().metrics["demonstrations_too_long"] == 1
    assert len(steps.policy.asked) == 4


def test_unsolved_tasks_come_back_as_a_step_of_imitation_without_their_bad_solutions():
    solutions = {"a": "right", "b": "right", "c": "mistaken", "d": "right"}
    tasks = [task(name, solution=solution) for name, solution in solutions.items()]
    steps = Steps(
        tasks, lambda text, _: "right" if text == "b|" else "wrong", "relift", rollout__prompts=2
    )
    assert [steps().objective for _ in range(2)] == ["objective"] * 2
    batch = steps()
    assert (batch.objective, names(batch), steps.policy.asked) == ("imitation", ["a"], [])
    assert batch.metrics["demonstrations_failed"] == 0.5
    assert steps().metrics["demonstrations_waiting"] == 2  # d, and a again


def test_strength_follows_the_trend_of_the_reward():
    rewards = [0.2, 0.4, 0.6, 0.5, 0.5, 0.4, 0.1, 0.1, 0, 0]

    def reward():
        return rewards[steps.step - 1]

    steps = Steps([SOLVED], wrong, "g2rpo_a", reward)
    metrics = [steps().metrics for _ in rewards]
    assert [m["strength"] for m in metrics] == pytest.approx(
        [1] * 3 + [0.5] * 3 + [0.625] * 3 + [1]
    )
    assert metrics[3]["guidance"] == 10 / 19


def test_strength_settles_where_half_of_the_guided_replies_pass():
    def needs_three_words(text, _):
        return "right" if "three" in text else "wrong"

    steps = Steps(
        [SOLVED], needs_three_words, "questa", strategy__batch__a="strength_for_pass_rate"
    )
    strengths = [steps().metrics["strength"] for _ in range(6)]
    assert strengths == pytest.approx([0.5, 0.6, 0.7, 0.6, 0.7, 0.6])
