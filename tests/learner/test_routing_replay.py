"""With routing replay, the update follows the experts that sampling chose."""

import pytest
import torch
from sampling.test_sampler import PROMPTS, rescored, sample, sampler_of
from support import builders, model_checks, plain, tiny

from reinforge.core.errors import UserError
from reinforge.core.protocols import Reply
from reinforge.strategies.serialization import reply_from_json, reply_to_json


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def choices(model, ids):
    """[tokens, routers, experts per token], from the model's own routers."""
    seen = []
    hooks = [r.register_forward_hook(lambda _, __, y: seen.append(y[2])) for r in routers_of(model)]
    model(input_ids=torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "granitemoehybrid", "nemotron_h"])
def test_sampling_records_the_routers_own_choices(tiny_model, kind):
    network = tiny.network(tiny_model(kind), routing_replay=True)
    model, samples = plain.load(tiny_model(kind)), sample(sampler_of(network), PROMPTS, 2)
    for prompt, reply in samples:
        recorded = torch.from_numpy(reply.draw.routing.experts).long()
        assert torch.equal(
            recorded.sort().values, choices(model, prompt + reply.ids[:-1]).sort().values
        )
    drawn = torch.tensor([reply.draw.logprobs for _, reply in samples])
    torch.testing.assert_close(rescored(network, samples), drawn, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_router_that_has_changed_weighs_the_recorded_experts(tiny_model, recomputes):
    network = tiny.network(tiny_model("qwen3_moe"), routing_replay=True)
    if recomputes:
        network.checkpoint_activations()
    samples = sample(sampler_of(network), PROMPTS, 2, max_tokens=5)
    for router in routers_of(network.model):
        router.weight.data.neg_()  # it now prefers the experts that it passed over
    model = plain.load(tiny_model("qwen3_moe"), network)
    prompts = {ids: builders.prompt(ids) for ids in PROMPTS}
    episodes = [
        builders.episode(prompts[ids], reply.ids, n, reply_from_json(reply_to_json(reply)).draw)
        for n, (ids, reply) in enumerate(samples)
    ]

    def logprobs_of(episode):
        (turn,) = episode.turns
        recorded = torch.from_numpy(turn.draw.routing.experts).long()
        recorded = torch.cat([recorded, recorded[-1:]])  # the last token predicts nothing

        def follow(router, _, output):
            chosen = recorded[:, routers_of(model).index(router)]
            return output[0], output[0].softmax(-1).gather(1, chosen), chosen

        hooks = [router.register_forward_hook(follow) for router in routers_of(model)]
        logprobs = plain.turn_logprobs(model, turn)
        for hook in hooks:
            hook.remove()
        assert (logprobs - plain.turn_logprobs(model, turn)).abs().max() > 1e-2
        return logprobs

    batch = builders.batch(episodes[:2], episodes[2:4], episodes[4:])
    model_checks.assert_learns_as(network, model, batch, logprobs_of)


def test_routes_hold_only_in_the_context_that_they_were_drawn_in(tiny_model):
    network = tiny.network(tiny_model("qwen3_moe"), routing_replay=True)
    ((_, reply),) = sample(sampler_of(network), PROMPTS[:1])
    found = rescored(network, [((9, 9), Reply(reply.ids, reply.finish, reply.draw))])[0]
    expected = plain.logprobs(plain.load(tiny_model("qwen3_moe")), (9, 9), reply.ids)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_model_without_experts_is_refused(tiny_model):
    with pytest.raises(UserError, match="mixture of experts"):
        tiny.network(tiny_model(), routing_replay=True)
