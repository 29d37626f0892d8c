import pytest
import torch
from support.replay_agents import CONTINUOUS, DISCRETE, make_agent, random_episodes, steps
from torch.distributions import Normal

from reinforge.config.settings.control_replay import GuideSettings
from reinforge.control.heads import SquashedGaussian
from reinforge.control.replay.guide import Guide
from reinforge.core.errors import UserError

SEEN = torch.zeros(4000, 3)


def test_the_warm_up_is_uniform():
    action = make_agent("td3")[0].act(SEEN, 0)
    quarters = torch.histc(action, 4, -1, 1) / action.numel()
    assert quarters.tolist() == pytest.approx([0.25] * 4, abs=0.02)


def test_epsilon_follows_its_schedule():
    schedule = {"steps": [0, 100], "values": [0.9, 0.0]}
    agent, _ = make_agent("dqn", DISCRETE, replay__warmup=0, replay__explore__epsilon=schedule)
    strays = [(agent.act(SEEN, t) != agent.policy.act(SEEN)).float().mean() for t in (0, 50, 100)]
    assert strays == pytest.approx([0.6, 0.3, 0], abs=0.03)  # a third of random actions agree


def test_noise_has_its_size_and_stays_within_the_bounds():
    agent, _ = make_agent("td3", replay__warmup=0)
    assert agent.act(SEEN, 0).std(0).tolist() == pytest.approx([0.1, 0.1], abs=0.01)
    agent, _ = make_agent("td3", replay__warmup=0, replay__explore__noise=5)
    assert agent.act(SEEN, 0).abs().max() == 1


def test_updates_keep_their_ratio_to_steps_after_the_warm_up():
    agent, _ = make_agent("td3", control__envs=2, replay__warmup=3, replay__updates=0.4)
    counts, zeros = [], torch.zeros(2, 3)
    for _ in range(7):
        agent.observe(steps(zeros, zeros[:, :2], [0, 0], zeros, [0, 0], [0, 0]), 0)
        counts.append(agent.learn(0)["updates"])
    assert counts == [0, 0, 1, 2, 2, 3, 4]


def test_settings_for_acting_are_refused_offline():
    with pytest.raises(UserError, match=r"replay\.warmup has no use"):
        make_agent("iql", data=random_episodes(CONTINUOUS), replay__warmup=5)


def test_a_saturated_draw_keeps_its_exact_density():
    outputs = torch.tensor([[12.0, -1.0]])  # tanh rounds to 1 in float32
    action, log_prob = SquashedGaussian(1).draw(outputs, torch.Generator().manual_seed(0))
    normal = Normal(torch.tensor(12.0).double(), torch.tensor(-1.0).double().exp())
    raw = 12 + normal.scale * torch.randn(1, generator=torch.Generator().manual_seed(0))[0]
    assert action == 1
    assert abs(log_prob - (normal.log_prob(raw) + 2 * raw.cosh().log())) < 1e-4


def test_a_draws_written_derivative_is_the_numerical_one():
    outputs = [[0.3, -2.0, -1.0, 0.5], [1.0, 0.1, -7.0, 2.5]]  # the last two are clamped
    assert torch.autograd.gradcheck(
        lambda outputs: SquashedGaussian(2).draw(outputs, torch.Generator().manual_seed(0)),
        torch.tensor(outputs, dtype=torch.float64, requires_grad=True),
    )


def test_the_guide_withdraws_only_while_the_return_holds():
    policy = make_agent("td3")[0].policy
    settings = GuideSettings(stages=4, episodes=2, tolerance=0.1)
    guide, own, led = Guide(policy, settings, 1), torch.full((1, 2), 7.0), []
    for earned in [-10, -10, -9, -12, -20, -10, -11, -5, -5, -99]:  # the bar is -11
        led.append(0)
        for time in range(1, 9):
            led[-1] += not guide.act(SEEN[:1], own).equal(own)
            guide.observe(steps(SEEN[:1], own, [earned / 8], SEEN[:1], [0], [time == 8]))
        state, guide = guide.state_dict(), Guide(policy, settings, 1)
        guide.load_state_dict(state)
    assert led == [8, 8, 6, 6, 4, 4, 4, 2, 2, 0]
