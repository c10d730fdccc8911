import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from decentralized.errors import InputError, NodeError
from decentralized.tasks.rl.actions import Actions
from decentralized.tasks.rl.agent import Agent
from decentralized.tasks.rl.replay import ReplayBuffer, Transition


def test_every_choice_is_another_action_and_levels_span_the_bounds():
    arm = spaces.Box(np.float32([0, -2]), np.float32([10, 0.1]))
    keys = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[5, 0])])
    space = spaces.Dict({"arm": arm, "gear": spaces.Discrete(3, start=-1), "keys": keys})
    actions = Actions(space)
    assert (actions.choices, actions.levels) == (72, 2)
    every = [actions.decode(choice, np.array([0.0, 1.0])) for choice in range(72)]
    assert all(action in space for action in every) and len({str(action) for action in every}) == 72
    assert every[0]["arm"].tolist() == pytest.approx([5, 0.1])


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-np.inf, 0, (1,)), spaces.Box(0, 5, (1,), int), spaces.Text(3), spaces.MultiBinary(70)],
)
def test_a_space_that_the_agent_cannot_serve_is_refused(space):
    with pytest.raises(InputError, match=r"env\.name"):
        Actions(space)


def test_returns_and_losses_worked_out_by_hand():
    agent = Agent(inputs=1, choices=2, levels=1, hidden=[])
    weights = {  # μ = 0.5;  Q = (s + 2μ, −s)
        "actor.0.weight": [[0.0]],
        "actor.0.bias": [np.arctanh(0.5)],
        "critic.0.weight": [[1.0, 2.0], [-1.0, 0.0]],
        "critic.0.bias": [0.0, 0.0],
    }
    agent.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    fields = [[1.0], [1], [1]], [0, 1, 0], [[0.0], [0], [1]], [1.0, 1, 1], [[2.0], [-4], [2]], [1.0, 1, 0]
    free = torch.tensor([[[-1.0], [1]]] * 3)
    batch = Transition(*map(torch.tensor, fields), free, free)
    returns = agent.returns(batch, gamma=0.5)
    assert returns.tolist() == pytest.approx([2.5, 3, 1])
    assert agent.critic_loss(batch, returns).item() == pytest.approx((1 + 3.5 + 1.5) / 3)  # errors 1.5, 4, 2
    assert agent.actor_loss(batch, 0.01).item() == pytest.approx(0.01 * np.arctanh(0.5) ** 2 - 0.5)
    assert agent.act(batch.next_state.numpy(), free.numpy())[0].tolist() == [0, 1, 0]

    tight = torch.tensor([[[-1.0], [0]], [[-1], [1]], [[-1], [-1]]])  # μ is cut to 0, free, and cut to −1
    limited = batch._replace(limits=tight, next_limits=tight)
    assert agent.returns(limited, gamma=0.5).tolist() == pytest.approx([2, 3, 1])
    loss = agent.actor_loss(limited, saturation=0)
    loss.backward()
    assert loss.item() == pytest.approx(0.5 / 3)
    assert agent.actor[0].bias.grad.item() == pytest.approx(-0.75 * 2 / 3)  # tanh′, from the two with room


def test_limits_come_in_the_environments_units():
    actions = Actions(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 10, (1,)), spaces.Box(-4, 4, (1,))]))
    assert actions.limits({}).tolist() == [[-1, -1], [1, 1]]
    assert actions.limits({"action_limits": ([5, -np.inf], [7.5, 1])}).tolist() == [[0, -1], [0.5, 0.25]]
    for wrong in ([0, 1], ([0], [1]), ([0, 0], [1]), ([3, 0], [2, 1]), ([0, np.nan], [1, 1]), "none"):
        with pytest.raises(NodeError, match="action_limits should be"):
            actions.limits({"action_limits": wrong})


def test_a_target_follows_and_holds_no_weight_that_was_dropped():
    agent = Agent(inputs=2, choices=1, levels=0, hidden=[])
    target = copy.deepcopy(agent)
    target.critic[0].weight.data, agent.critic[0].weight.data = torch.ones(1, 2), torch.tensor([[5.0, 0]])
    target.follow(agent, tau=0.25)
    assert target.critic[0].weight.tolist() == [[2, 0]]


def test_the_replay_buffer_keeps_the_latest():
    replay, random = ReplayBuffer(3, inputs=1, levels=0), np.random.default_rng(0)
    seen = []
    for at in range(1, 6):
        replay.add(Transition([at], at, [], at, [at + 1], 1, [[], []], [[], []]))
        seen.append(set(replay.sample(100, random).choice.tolist()))
    assert seen == [{1}, {1, 2}, {1, 2, 3}, {2, 3, 4}, {3, 4, 5}]
