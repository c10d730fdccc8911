"""The task of learning from rewards."""

import copy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from decentralized.algorithms.randomness import rewinding, seed_all
from decentralized.records.folder import write_versioned
from decentralized.records.weights import save_weights
from decentralized.tasks.rl.actions import Actions
from decentralized.tasks.rl.agent import Agent
from decentralized.tasks.rl.environments import Make
from decentralized.tasks.rl.episodes import Episode, Stream, play, score
from decentralized.tasks.rl.replay import ReplayBuffer, Transition
from decentralized.tasks.rl.settings import AgentSettings

FINAL_RATE = 0.02  # of the first learning rates and saturation cost, from the round `anneal` on
CALMEST, WILDEST = 0.3, 2.0  # the copies of the environment explore with these multiples of `noise`


class Reinforcement:
    """A round plays `env_steps` steps in each environment, moves the targets, and updates the agent.

    Its randomness comes from the seed, the node and the round, so none has to be saved.
    """

    def __init__(self, settings: AgentSettings, make: Make, episodes: int, seed: int, node: int) -> None:
        self._settings, self._key, self._round = settings, (seed, node), 0
        seed_all(int(np.random.SeedSequence(self._key).generate_state(1)[0]))
        self._env = env = make(True)
        distinct = min(episodes, env.metadata.get("episodes", episodes))
        self._held_out = [env, *(make(True) for _ in range(distinct - 1))]
        self._actions = actions = Actions(env.action_space)
        inputs = gymnasium.spaces.flatdim(env.observation_space)

        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._agent = Agent(inputs, actions.choices, actions.levels, settings.hidden)
        self.model: torch.nn.Module = self._agent
        self._target = copy.deepcopy(self._agent).requires_grad_(False)
        networks = [(self._agent.critic, settings.lr), (self._agent.actor, settings.actor_lr)]
        groups = [{"params": net.parameters(), "lr": lr} for net, lr in networks if net is not None]
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

        self._streams = [Stream(make(False), actions, (seed, node, at)) for at in range(settings.envs)]
        self._replay = ReplayBuffer(settings.buffer, inputs, actions.levels)
        self._subtracts_baseline = True
        ranks = (np.arange(settings.envs)[:, None] + 0.5) / settings.envs
        self._noise = settings.noise * CALMEST * (WILDEST / CALMEST) ** ranks
        self.samples, self.steps = settings.envs * settings.env_steps, settings.local_steps

    def train(self) -> dict[str, float]:
        settings = self._settings
        draw = np.random.default_rng(np.random.SeedSequence(self._key, spawn_key=(self._round,)))
        while self._replay.added < settings.warmup:
            self._advance(*self._guess(draw))
        for _ in range(settings.env_steps):
            self._advance(*self._explore(draw))
        for group, lr in zip(self.optimizer.param_groups, (settings.lr, settings.actor_lr), strict=False):
            group["lr"] = self._annealed(lr)
        self._target.follow(self._agent, settings.tau if self._round else 1.0)

        sample = self._replay.sample(self.steps * settings.batch_size, draw)
        drawn = Transition(*map(torch.from_numpy, sample))
        drawn.reward.mul_(settings.reward_scale)
        returns = self._target.returns(drawn, settings.gamma)  # in one pass, as the targets stand still
        batches = zip(*(column.split(settings.batch_size) for column in (returns, *drawn)), strict=True)
        losses = [self._update(step, Transition(*batch), goal) for step, (goal, *batch) in enumerate(batches)]
        self._round += 1
        return {"train_loss": sum(losses) / self.steps, "episodes": sum(s.episodes for s in self._streams)}

    def evaluate(self) -> dict[str, float]:
        return score(self._play())

    def describe(self) -> dict[str, Any]:
        spaces = {"observation": str(self._env.observation_space), "action": str(self._env.action_space)}
        return {**spaces, "choices": self._actions.choices, "levels": self._actions.levels}

    def save(self, folder: Path) -> None:
        save_weights(self.model.state_dict(), folder / "model.safetensors", self.describe())
        episodes = [episode._asdict() for episode in self._play()]
        about = self._env.metadata.get("about")
        write_versioned(folder / "episodes.json", {"about": about, "episodes": episodes})

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._round,
            "target": {name: tensor.clone() for name, tensor in self._target.state_dict().items()},
            "streams": [stream.state_dict() for stream in self._streams],
            "replay": self._replay.state_dict(),
            "subtracts_baseline": self._subtracts_baseline,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._round = int(state["round"])
        self._target.load_state_dict(state["target"])
        for stream, saved in zip(self._streams, state["streams"], strict=True):
            stream.load_state_dict(saved)
        self._replay.load_state_dict(state["replay"])
        # Version 0.1 remembered whole rewards, and one buffer must not hold both kinds.
        self._subtracts_baseline = bool(state.get("subtracts_baseline", False))

    def _guess(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        actions, count = self._actions, len(self._streams)
        return draw.integers(actions.choices, size=count), draw.uniform(-1, 1, (count, actions.levels))

    def _explore(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        states = np.stack([stream.state for stream in self._streams])
        choices, levels = self._agent.act(states, np.stack([stream.limits for stream in self._streams]))
        guessing = draw.random(len(choices)) < self._settings.epsilon
        choices[guessing] = draw.integers(self._actions.choices, size=guessing.sum())
        return choices, levels + self._noise * draw.standard_normal(levels.shape)

    def _advance(self, choices: np.ndarray, levels: np.ndarray) -> None:
        for stream, choice, level in zip(self._streams, choices.tolist(), levels, strict=True):
            step, baseline = stream.step(choice, level)
            self._replay.add(step._replace(reward=step.reward - baseline * self._subtracts_baseline))

    def _annealed(self, first: float) -> float:
        end = self._settings.anneal
        return first * (1 - (1 - FINAL_RATE) * min(1.0, self._round / end)) if end else first

    def _update(self, step: int, batch: Transition, returns: torch.Tensor) -> float:
        groups = [group["params"] for group in self.optimizer.param_groups]
        for group in groups:
            for parameter in group:
                parameter.grad = None
        loss = self._agent.critic_loss(batch, returns)
        loss.backward()
        if self._agent.actor is not None and step % self._settings.actor_every == 0:
            saturation = self._annealed(self._settings.saturation * self._settings.reward_scale)
            self._agent.actor_loss(batch, saturation).backward(inputs=groups[1])
        self.optimizer.step()
        return loss.item()

    def _play(self) -> list[Episode]:
        with rewinding():
            return play(self._held_out, self._actions, self._agent.act)
