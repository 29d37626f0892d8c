from support import builders

from reinforge.learner.micro_batches import divide


def group(mark, prompt, *replies):
    """Its replies have these lengths, and share no start."""
    context = builders.prompt([mark] * prompt)
    return [builders.episode(context, [index] * length) for index, length in enumerate(replies)]


def shares(groups, count):
    episodes = [episode for own in groups for episode in own]
    return [set(share) for share in divide(episodes, lambda episode: episode.turns, count)]


def test_groups_stay_whole_and_are_balanced_by_tokens_with_each_prompt_counted_once():
    # A reply's last token is never read: 4 + 2 x 20, 20 + 4 x 1, and 10 + 2 x 5 tokens.
    long, wide, short = group(1, 4, 21, 21), group(2, 20, 2, 2, 2, 2), group(3, 10, 6, 6)
    assert shares([short, wide, long], 2) == [set(long), {*wide, *short}]


def test_a_group_that_would_leave_learners_idle_is_split():
    only = group(1, 4, *[9] * 6)
    found = shares([only], 3)
    assert list(map(len, found)) == [2, 2, 2]
    assert set().union(*found) == set(only)


def test_learners_beyond_the_work_get_none():
    only = group(1, 4, 3)
    assert shares([only], 3) == [set(only), set(), set()]
    assert shares([], 2) == [set(), set()]
