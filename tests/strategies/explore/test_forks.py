import asyncio
import math
from dataclasses import replace
from operator import attrgetter
from statistics import fmean

import pytest
import torch
from support import builders, enumerable_policy, plain, tiny

from reinforge.config.settings import ModelSettings
from reinforge.core.records import Batch, Finish, Group, Role, Sampling, Task
from reinforge.experiments.audit.policy import RIGHT
from reinforge.models.files.source import open_model
from reinforge.models.text.chat import Chat
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.math.trees import paths_of
from reinforge.sampling.sampler import LocalSampler
from reinforge.strategies.explore import trees
from reinforge.strategies.explore.tree_search import search_the_frontier
from reinforge.strategies.rollouts import Rollouts

TASK = Task("task", "1+2?")
EXPLORERS = {
    "uncertain": (trees.fork_at_uncertain_tokens, {"rounds": 2}),
    "segments": (trees.branch_at_segment_ends, {"branches": 2, "segment": 0.25}),
    "cutpoints": (trees.probe_cutpoints, {"every": 3, "probes": 2}),
    "prefixes": (trees.probe_prefixes, {"share": 0.4, "probes": 2}),
    "frontier": (search_the_frontier, {"solutions": {}, "width": 2, "depth": 4}),
}


class Recording(LocalSampler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.read = set()  # every prefix that some reply was drawn after

    async def sample(self, request):
        reply = await super().sample(request)
        ids = request.ids + reply.ids
        self.read |= {ids[:end] for end in range(1, len(ids))}
        return reply


@pytest.fixture(scope="module")
def grow(tiny_model):
    network, chat = tiny.network(tiny_model()), Chat(open_model(ModelSettings(name=tiny_model())))

    async def grade(group):
        scored = (replace(e, reward=float(e.completion[:1] < "c")) for e in group.episodes)
        return Group(tuple(scored))

    def grow(name, replies=3, changes=None, **options):
        sampler, (part, settings) = Recording(network, chat.decode, 4096), EXPLORERS[name]
        sampling = Sampling(12, stop_ids=chat.stop_ids, **options)
        own = Rollouts(chat, sampler, sampling, grade)
        result = asyncio.run(part(TASK, replies, own, **settings | (changes or {})))
        return getattr(result, "value", result), sampler, getattr(result, "metrics", {})

    return grow


def written(episode):
    return tuple(token for turn in episode.turns for token in turn.ids)


@pytest.mark.parametrize("name", EXPLORERS)
def test_a_fork_recomputes_none_of_its_prefix(grow, name):
    group, sampler, _ = grow(name)
    assert any(len(episode.turns) > 1 for episode in group.episodes)
    assert sampler.tokens_computed == len(sampler.read)


@pytest.mark.parametrize("name", EXPLORERS)
def test_every_segment_is_on_policy_in_the_context_that_it_is_trained_in(grow, tiny_model, name):
    model = plain.load(tiny_model())
    for episode in grow(name)[0].episodes:
        assert episode.length == len(episode.pieces) <= 12
        assert episode.completion == "".join(episode.pieces) or "think" in "".join(episode.pieces)
        stops = [token in (tiny.END, tiny.TURN_END) for token in written(episode)]
        assert not any(stops[:-1])
        assert stops[-1] if episode.finish is Finish.STOP else episode.length == 12
        drawn = [logprob for turn in episode.turns for logprob in turn.draw.logprobs]
        expected = plain.logprobs(model, episode.turns[0].parent.ids, written(episode))
        assert drawn == pytest.approx(expected.tolist(), abs=1e-4)
        assert all(turn.draw.context == hash(turn.parent.path_ids) for turn in episode.turns)


def test_forks_are_at_the_most_surprising_tokens_and_share_their_start(grow):
    trunk, *forks = grow("uncertain", 1, {"rounds": 1})[0].episodes
    surprisal = [-logprob for turn in trunk.turns for logprob in turn.draw.logprobs]
    places = sorted(range(len(surprisal)), key=surprisal.__getitem__)[-2:]
    shared = [sum(len(turn.ids) for turn in fork.turns if turn in trunk.turns) for fork in forks]
    assert sorted(shared) == sorted(places * 2)


def test_a_stop_string_ends_a_reply_across_a_segments_end(grow):
    stops = tuple(a + b for a in "0123456789" for b in "abcdefghij")
    group = grow("segments", 16, {"segment": 0.01, "depth": 4}, stop_strings=stops)[0]
    texts = [("".join(e.pieces), e) for e in group.episodes]
    assert not any(stop in text[:-1] for text, _ in texts for stop in stops)
    assert any(text.endswith(stops) and len(e.turns[-1].ids) == 1 for text, e in texts)


def test_bounds_are_reported(grow):
    group, _, metrics = grow("cutpoints", changes={"every": 1, "max_segments": 3})
    assert max(len(e.turns) for e in group.episodes if e.role is Role.TRAINED) == 3
    assert metrics["segments_capped"] > 0
    group, _, metrics = grow("frontier", 50, {"max_expansions": 5})
    assert metrics["search_capped"]
    assert metrics["search_expansions"] < 5 + 4
    assert len(group.episodes) < 50


def value_error(groups, read):
    """The root mean square error of the values of inner segments."""
    errors = {}
    for group in groups:
        reward = torch.tensor([[e.reward] for e in group.episodes])
        paths = paths_of(group.episodes, Groups(torch.zeros(len(reward), dtype=torch.long)), reward)
        for episode, path in zip(group.episodes, paths, strict=True):
            for node, turn in zip(path[1:-1], episode.turns, strict=False):
                errors[node] = read(node) - enumerable_policy.value(turn.path_ids[2:])
    assert len(errors) >= 8
    return math.sqrt(fmean(error**2 for error in errors.values()))


@pytest.mark.parametrize(
    ("part", "count", "settings", "value"),
    [
        (trees.probe_cutpoints, "probes", {"every": 1}, "value"),
        (trees.branch_at_segment_ends, "branches", {"segment": 0.25, "depth": 2}, "value"),
        (trees.probe_prefixes, "probes", {"share": 0.5}, "share"),
        (trees.fork_at_uncertain_tokens, "branches", {"forks": 1}, "share"),
        (trees.fork_at_uncertain_tokens, "branches", {"forks": 2}, "value"),
    ],
)
def test_tree_values_converge_to_the_exact_values(part, count, settings, value):
    """As fast as the mean of n draws of 0 or 1, whose error is at most 0.5 / sqrt(n)."""
    few, many = (
        value_error(
            enumerable_policy.explore(part, 32, **{count: n}, **settings), attrgetter(value)
        )
        for n in (2, 64)
    )
    print(f"{part}: {few:.3f} with 2, {many:.3f} with 64")
    assert many < 1.5 * 0.5 / math.sqrt(64) < few / 2


def test_forks_weighted_by_branching_give_the_true_gradient():
    """The chance of thinking first, by REINFORCE. Unweighted, the forked replies count for more."""
    groups = enumerable_policy.explore(
        trees.branch_at_segment_ends, 4, 500, segment=0.25, branches=2
    )
    probabilities = enumerable_policy.table()[0]
    exact = probabilities[4] * (enumerable_policy.value((4,)) - enumerable_policy.value(()))

    def gradient(**weights):
        method = builders.objective(objective={"advantage": "plain_reward", "weights": weights})
        (update,) = method.updates(Batch(tuple(groups)), 1, None)

        def term(e):
            score = (written(e)[0] == 4) - probabilities[4]
            return update.trace[e]["weight"][0] * e.reward * score

        return fmean(fmean(map(term, group.episodes)) for group in groups)

    assert gradient(w="by_branching") == pytest.approx(exact, abs=0.015)
    assert abs(gradient() - exact) > 0.05


def test_search_prefers_right_replies_and_leaves_solved_tasks_to_plain_sampling():
    settings = {"width": 4, "depth": 4}
    groups = enumerable_policy.explore(search_the_frontier, 3, 100, solutions={}, **settings)
    assert {len(group.episodes) for group in groups} == {3}
    share = fmean(written(e)[-1] == RIGHT for group in groups for e in group.episodes)
    assert share > enumerable_policy.value(()) + 0.15
    (group,) = enumerable_policy.explore(
        search_the_frontier, 3, solutions={enumerable_policy.TASK.id: 1}
    )
    assert [len(episode.turns) for episode in group.episodes] == [1, 1]
