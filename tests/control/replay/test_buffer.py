import random

import pytest
import torch
from support.replay_agents import CONTINUOUS, DISCRETE, make_agent, random_episodes, steps

from reinforge.control.observations import Field, ObservationSpace
from reinforge.control.replay.buffer import ReplayBuffer
from reinforge.control.spaces import DiscreteActions, Spaces
from reinforge.core.errors import UserError

COUNTER = Spaces(ObservationSpace((Field((), "vector", (1,)),)), DiscreteActions(1000))
CPU = torch.device("cpu")


def everything(buffer, n_step, discount=0.5, reward=None):
    b = buffer.read(buffer.steps, n_step, discount, CPU, reward)
    following = torch.where(b.has_next_action, b.next_action, -1)
    columns = b.observation[:, 0], b.reward, b.discount, b.next_observation[:, 0], following
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def two_episodes():
    """0, 1, 2, 3 is cut short, and 10, 11, 12 truly ends."""
    seen = torch.tensor([[0], [1], [2], [10], [11]])
    return steps(seen, seen[:, 0], [1, 2, 4, 8, 16], seen + 1, [0, 0, 0, 0, 1], [0, 0, 1, 0, 0])


def test_a_time_limit_bootstraps_from_the_final_observation_within_n_steps():
    assert everything(ReplayBuffer.of_episodes(COUNTER, two_episodes()), n_step=2) == [
        (0, 1 + 2 / 2, 0.25, 2, 2),
        (1, 2 + 4 / 2, 0.25, 3, -1),
        (2, 4, 0.5, 3, -1),
        (10, 8 + 16 / 2, 0, 12, -1),
        (11, 16, 0, 12, -1),
    ]


def test_a_learned_reward_replaces_each_of_the_n_rewards():
    buffer = ReplayBuffer.of_episodes(COUNTER, two_episodes())
    rows = everything(
        buffer, 2, reward=lambda observation, action: 100 * observation[:, 0] + action
    )
    assert [row[1] for row in rows] == [101 / 2, 101 + 202 / 2, 202, 1010 + 1111 / 2, 1111]


@pytest.mark.parametrize("capacity", [12, 37, 1000])
@pytest.mark.parametrize("n_step", [1, 3])
def test_interleaved_environments_match_their_episodes_walked_one_by_one(capacity, n_step):
    rng, envs = random.Random(capacity), 3
    buffer, names = ReplayBuffer(COUNTER, capacity, envs), iter(range(1000))
    now, resting, taken = [next(names) for _ in range(envs)], [False] * envs, {}
    for tick in range(60):
        rows = []
        for env in range(envs):
            after, luck = next(names), 1 if resting[env] else rng.random()
            ends, is_cut = luck < 0.15, 0.15 <= luck < 0.3
            rows.append(([now[env]], now[env], tick, [after], ends, is_cut, not resting[env]))
            if not resting[env]:
                taken[now[env]] = (tick, after, ends)
            resting[env] = (ends or is_cut) and env == 0  # the first spends a step on each reset
            now[env] = next(names) if ends or is_cut else after
        buffer.add(steps(*zip(*rows, strict=True)))
        if tick == 25:
            buffer.abandon_episodes()
            now = [next(names) for _ in range(envs)]
        if tick == 50:
            state, buffer = buffer.state_dict(), ReplayBuffer(COUNTER, capacity, envs)
            buffer.load_state_dict(state)

    def walked(start):
        total, weight, at = 0, 1, start
        for _ in range(n_step):
            if at in taken:
                reward, at, ends = taken[at]
                total, weight = total + weight * reward, 0 if ends else weight / 2
        return start, total, weight, at, at if at in taken else -1

    kept = everything(buffer, n_step)
    assert kept == [walked(row[0]) for row in kept]
    assert len(kept) == len(taken) if capacity == 1000 else capacity / 4 <= len(kept) < capacity
    assert all(taken[row[0]][0] >= 60 - capacity for row in kept)


@pytest.mark.parametrize(("share", "expected"), [(0.25, 0.25), (None, 32 / 40)])
def test_the_data_takes_its_share_of_a_minibatch_or_else_its_proportion(share, expected):
    data = random_episodes(CONTINUOUS)
    agent, _ = make_agent("sac", data=data, replay__data_share=share, control__minibatch=4000)
    for _ in range(8):
        agent.observe(steps([[0, 0, 0]], [[0.0, 0.0]], [99], [[0, 0, 0]], [0], [0]), 0)
    recorded = (agent._experience.sample().reward != 99).float().mean().item()
    assert recorded == pytest.approx(expected, abs=0 if share else 0.02)


def test_a_buffer_that_could_not_work_is_refused():
    with pytest.raises(UserError, match="Raise it to 32"):
        make_agent("dqn", DISCRETE, replay__capacity=10, control__envs=8)
    with pytest.raises(UserError, match=r"Lower replay\.capacity"):
        make_agent("dqn", DISCRETE, replay__capacity=10**13, steps=10**13)
