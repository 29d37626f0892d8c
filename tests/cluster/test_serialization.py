import pickle
import threading

import pytest
from support import builders

from reinforge.cluster.serialization import dumps
from reinforge.core.errors import UserError
from reinforge.core.records import Author, Segment


def test_episodes_of_many_turns_keep_their_forks_and_their_place_as_keys():
    context = builders.prompt([1])
    for token in range(5000):
        context = Segment((token,), Author.POLICY, context)
    episodes = [builders.episode(context, [7]), builders.episode(context, [8])]
    (first, second), by_episode = pickle.loads(dumps((episodes, {episodes[1]: "second"})))
    assert first.paths[0].path_ids == (1, *range(5000), 7)
    assert first.paths[0].parent is second.paths[0].parent
    assert by_episode == {second: "second"}


def test_what_cannot_be_sent_is_named():
    with pytest.raises(UserError, match=r"cannot pickle '_thread\.lock'"):
        dumps(threading.Lock())
