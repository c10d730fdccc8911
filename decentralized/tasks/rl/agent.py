"""P-DQN: an actor gives the continuous actions, and a critic values the discrete ones beside them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from decentralized.tasks.rl.replay import Transition

NO_ROOM = 1e-3  # between limits this close, the actor has nothing to decide


class Agent(nn.Module):
    """With no continuous actions this is DQN, and with no discrete ones DDPG."""

    def __init__(self, inputs: int, choices: int, levels: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.actor = Perceptron([inputs, *hidden, levels]) if levels else None
        self.critic = Perceptron([inputs + levels, *hidden, choices])

    def forward(self, states: Tensor, limits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The levels μ(s), from -1 to 1 and within the `limits`, and each choice's value Q(s, k, μ(s))."""
        levels = states[:, :0] if self.actor is None else self.actor(states).tanh()
        if limits is not None:
            levels = levels.clamp(*limits.unbind(1))
        return levels, self.values(states, levels)

    def values(self, states: Tensor, levels: Tensor) -> Tensor:
        return self.critic(torch.cat([states, levels], dim=1))

    def act(self, states: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The greedy choice and levels for each state."""
        with torch.inference_mode():
            levels, values = self(torch.from_numpy(states), torch.from_numpy(limits))
        return values.numpy().argmax(axis=1), levels.numpy()

    @torch.no_grad()
    def returns(self, batch: Transition, gamma: float) -> Tensor:
        """r + γ max_k Q(s′, k, μ(s′))"""
        _, values = self(batch.next_state, batch.next_limits)
        return batch.reward + gamma * batch.goes_on * values.amax(dim=1)

    def critic_loss(self, batch: Transition, returns: Tensor) -> Tensor:
        taken = self.values(batch.state, batch.levels).gather(1, batch.choice[:, None])
        return functional.smooth_l1_loss(taken[:, 0], returns)

    def actor_loss(self, batch: Transition, saturation: float) -> Tensor:
        """−Q(s, k, μ(s)) as a mean over the choices k, plus a cost of large inputs to the actor's tanh.

        A level beyond a limit gets the gradient at that limit, so that it can come back.
        """
        assert self.actor is not None
        drive = self.actor(batch.state)
        wanted, (low, high) = drive.tanh(), batch.limits.unbind(1)
        levels = wanted.detach().clamp(low, high) + (wanted - wanted.detach()) * (high - low > NO_ROOM)
        return saturation * drive.square().mean() - self.values(batch.state, levels).mean()

    @torch.no_grad()
    def follow(self, leader: "Agent", tau: float) -> None:
        """Move a target network toward `leader`. What a mask holds at zero there is zero here too."""
        for own, theirs in zip(self.parameters(), leader.parameters(), strict=True):
            own.lerp_(theirs, tau).mul_(theirs != 0)


class Perceptron(nn.ModuleList):
    """Linear layers with SiLU between them, whose smooth slope gives the actor a smooth gradient."""

    def __init__(self, widths: Sequence[int]) -> None:
        layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        for layer in layers[:-1]:
            nn.init.kaiming_uniform_(layer.weight)
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            x = functional.silu(layer(x))
        return last(x)
