import asyncio
import math

import pytest
from support import builders, enumerable_policy, plain, tiny

import reinforge
from reinforge.api.evaluate import search_scorers
from reinforge.core.errors import UserError
from reinforge.evaluation import searches
from reinforge.experiments.audit.policy import RIGHT

SMALL = ["rollout.max_tokens=6", "model.device=cpu", "grading.in_process=true"]
TASKS = [{"prompt": f"{number}?", "answer": "1", "hint": "a"} for number in range(6)]


def digits(completion):
    return sum(map(str.isdigit, completion)) / 6


def digit_share(completion):
    return sum(map(str.isdigit, completion)) / 7


def evaluate(model, *settings, reward=digits, **arguments):
    return reinforge.evaluate(
        model, data=TASKS, reward=reward, set=[*SMALL, *settings], **arguments
    )


def chosen(part, scores, texts=None, **settings):
    """The index of the reply that the part gives, where replies have these scores."""
    seen = []

    async def score(replies):
        seen.extend(replies)
        return scores

    inputs = [lambda reply: texts[seen.index(reply)]] if texts else []
    search = part(
        enumerable_policy.TASK,
        enumerable_policy.rollouts(),
        score,
        *inputs,
        n=len(scores),
        **settings,
    )
    reply = asyncio.run(search)
    return seen.index(reply)


def test_best_of_n_and_the_weighted_vote_on_paper():
    scores, answers = [0.4, 0.5, 0.8, 0.1, 0.1, 0.1, 0.95, -math.inf], [*"aabccc", "", "c"]
    assert chosen(searches.best_of_n, scores) == 6
    assert chosen(searches.weighted_vote, scores, answers) == 1  # a has 0.9, b 0.8 and c 0.3
    assert chosen(searches.weighted_vote, scores, answers, temperature=0.1) == 2
    assert chosen(searches.weighted_vote, scores, answers, temperature=100) == 3
    with pytest.raises(UserError, match=r"eval\.search\.temperature"):
        chosen(searches.weighted_vote, [-1.0], ["a"])


def success(part, times=300, **settings):
    """With the exact value of each unfinished reply as the scorer."""
    own = enumerable_policy.rollouts()

    async def score(replies):
        return [enumerable_policy.value(reply.paths[0].path_ids[2:]) for reply in replies]

    async def run():
        return [
            await part(enumerable_policy.TASK, own.under(n), score, **settings)
            for n in range(times)
        ]

    replies = [getattr(result, "value", result) for result in asyncio.run(run())]
    return sum(reply.paths[0].ids[-1] == RIGHT for reply in replies) / times


def test_best_of_n_with_a_perfect_scorer_is_pass_at_n():
    expected = 1 - (1 - enumerable_policy.value(())) ** 3
    assert success(searches.best_of_n, 1000, n=3) == pytest.approx(expected, abs=0.04)


def test_a_beam_of_one_takes_the_best_step():
    def exact(written=()):
        if written and (written[-1] != 4 or len(written) == 4):
            return float(written[-1] == RIGHT)
        row = enumerable_policy.table()[len(written)]
        steps = [((*written, token), p) for token, p in enumerate(row) if p]
        return sum(
            p * q * exact(max(a, b, key=enumerable_policy.value))
            for a, p in steps
            for b, q in steps
        )

    found = success(searches.beam, 1000, width=1, branches=2, step=0.25)
    assert found == pytest.approx(exact(), abs=0.04)


def test_tree_search_beats_a_beam_that_cannot_go_back(tiny_model):
    settings = {"branches": 3, "step": 0.25}
    assert success(searches.tree, **settings) >= success(searches.beam, width=1, **settings) > 0.7
    result = evaluate(
        tiny_model(), "eval.search=tree", "eval.search.expansions=1", "eval.scorer=likelihood"
    )
    assert result.metrics["search_capped"] > 0.5
    assert all(e.length == 6 or e.finish == "stop" for g in result.groups for e in g.episodes)


@pytest.mark.parametrize("search", searches.__all__)
def test_each_search_raises_the_reward_that_its_scorer_is_like(tiny_model, search):
    usual = evaluate(tiny_model(), samples=4).mean_reward
    result = evaluate(tiny_model(), {"eval.search": search, "eval.scorer": digit_share})
    assert result.mean_reward > usual + 0.15
    assert result.metrics["search_tokens"] > 6
    assert result.metrics["search_unscored"] == 0


def test_a_step_may_end_at_a_separator(tiny_model):
    seen = []

    def watching(completion):
        seen.append(completion)
        return len(completion)

    search = {"name": "beam", "step": 1.0, "separator": "a", "branches": 8}
    result = evaluate(tiny_model(), {"eval.search": search, "eval.scorer": watching})
    assert any(text.endswith("a") and len(text) < 4 for text in seen)
    for episode in (group.episodes[0] for group in result.groups):
        assert episode.length == 6 or episode.paths[0].ids[-1] in (tiny.END, tiny.TURN_END)


def test_only_an_oracle_sees_the_grader_or_the_row(tiny_model):
    def peeking(completion, hint):
        return 0

    for scorer, message in (
        (digits, "graded by"),
        ("exact", "only the prompt"),
        (peeking, "column"),
    ):
        with pytest.raises(UserError, match=message):
            evaluate(tiny_model(), {"eval.search": "best_of_n", "eval.scorer": scorer})
    oracle, like = (
        evaluate(tiny_model(), {"eval.search": "best_of_n", "eval.scorer": scorer}).mean_reward
        for scorer in ("oracle", digit_share)
    )
    assert oracle == like


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["eval.search=beam"], "needs eval.scorer"),
        (["eval.scorer=likelihood"], "set eval.search"),
        (["eval.search=beam", "eval.scorer=value"], "no head"),
        (["eval.search=beam", "eval.scorer=likelihood", "eval.scorer.head=a"], "Unknown setting"),
        (["eval.search=baem", "eval.scorer=likelihood"], "beam"),
        (["eval.shift.tuned=somewhere"], "eval.shift.base"),
    ],
)
def test_mistakes_are_named(tiny_model, settings, message):
    with pytest.raises(UserError, match=message):
        evaluate(tiny_model(), *settings)


def test_training_refuses_a_search(job):
    with pytest.raises(UserError, match="reinforge eval"):
        reinforge.train(**builders.changed(job, "eval.search=beam", "eval.scorer=likelihood"))


@pytest.mark.parametrize("home", ["critic", "policy"])
def test_the_value_scorer_is_the_runs_head_on_the_runs_critic(job, monkeypatch, home):
    from safetensors.torch import load_file

    run = reinforge.train(
        **builders.changed(job, f"objective.heads.value.model={home}", recipe="ppo", steps=2)
    )
    seen, values = [], search_scorers._values

    def watching(*arguments):
        def load(*loaded):
            score = values(*arguments)(*loaded)

            async def watched(episodes):
                seen.extend(zip(episodes, found := await score(episodes), strict=True))
                return found

            return watched

        return load

    monkeypatch.setattr(search_scorers, "_values", watching)
    evaluate(run.path, "eval.search=beam", "eval.search.branches=2", "eval.scorer=value")
    model, head = plain.load(run.model), load_file(run.model / "heads/heads.safetensors")
    if home == "critic":
        model.load_state_dict(load_file(run.model / "heads/critic.safetensors"), strict=False)
    assert len({value for _, value in seen}) > 9
    for episode, value in seen[::7]:
        ids = episode.paths[0].path_ids[: -1 if episode.finish == "stop" else None]
        state = model.model(plain.torch.tensor([ids])).last_hidden_state[0, -1]
        expected = head["value.out.weight"] @ state + head["value.out.bias"]
        assert value == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)


def test_a_small_runs_shift_is_added_to_a_larger_models_logits(job, tiny_model):
    run, large = reinforge.train(**job | {"steps": 8}), tiny_model(hidden_size=64, seed=1)
    result = evaluate(
        large, f"eval.shift.tuned={run.path}", "eval.shift.strength=1.5", samples=8, against=large
    )
    assert result.against.difference.sign > 0
    models = [plain.load(folder) for folder in (large, run.model, job["model"])]
    for turn in (group.episodes[0].turns[0] for group in result.groups):
        own, tuned, base = (plain.distributions(m, turn.parent.ids, turn.ids) for m in models)
        expected = (own + 1.5 * (tuned - base)).log_softmax(-1)[range(len(turn.ids)), turn.ids]
        assert turn.draw.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_shift_needs_the_same_vocabulary(tiny_model, tmp_path):
    other, tokenizer = tiny.save_model(tmp_path), tiny.tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match="another vocabulary"):
        evaluate(tiny_model(), f"eval.shift.tuned={other}", f"eval.shift.base={tiny_model()}")
