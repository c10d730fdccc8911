"""Playing in environments: one long stream to learn from, and whole episodes to be scored on."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from decentralized.errors import NodeError
from decentralized.tasks.rl.actions import Actions
from decentralized.tasks.rl.replay import Transition

Policy = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From a batch of states and their limits to a choice and levels for each."""

FIRST_TRAINING_SEED = 2**20  # the seeds below are for evaluation


class Episode(NamedTuple):
    rewards: list[float]
    infos: list[dict[str, float]]  # the numbers in each step's `info`


class Stream:
    """Episode after episode. A saved stream is restored by playing its last episode again, so that
    nothing of the environment is stored.
    """

    state: np.ndarray
    limits: np.ndarray

    def __init__(self, env: gymnasium.Env, actions: Actions, key: tuple[int, ...]) -> None:
        self._env, self._actions, self._key = env, actions, key
        self._begin(0)

    def step(self, choice: int, levels: np.ndarray) -> tuple[Transition, float]:
        """Also returns the reward's baseline: the part that no action could have changed."""
        state, limits = self.state, self.limits
        self._taken.append([choice, *levels.tolist()])
        levels = levels.clip(*limits)
        seen, reward, terminated, truncated, info = self._env.step(self._actions.decode(choice, levels))
        self.state, self.limits = _observe(self._env, self._actions, seen, info)
        transition = Transition(
            state, choice, levels, _finite(reward, "reward"), self.state, not terminated, limits, self.limits
        )
        if terminated or truncated:
            self._begin(self.episodes + 1)
        return transition, _finite(info.get("reward_baseline", 0), "reward_baseline")

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "taken": np.array(self._taken, np.float64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begin(int(state["episodes"]))
        for action in np.asarray(state["taken"]):
            self.step(int(action[0]), action[1:])

    def _begin(self, episode: int) -> None:
        seed = np.random.default_rng([*self._key, episode]).integers(FIRST_TRAINING_SEED, 2**31)
        self.episodes = episode  # that are over
        self.state, self.limits = _observe(self._env, self._actions, *self._env.reset(seed=int(seed)))
        self._taken: list[list[float]] = []


def play(envs: Sequence[gymnasium.Env], actions: Actions, policy: Policy) -> list[Episode]:
    """One episode in each environment, side by side, from the seeds 0, 1, 2 and so on."""
    episodes = [Episode([], []) for _ in envs]
    running = {at: _observe(env, actions, *env.reset(seed=at)) for at, env in enumerate(envs)}
    while running:
        states, limits = map(np.stack, zip(*running.values(), strict=True))
        for at, choice, levels in zip(list(running), *policy(states, limits), strict=True):
            seen, reward, terminated, truncated, info = envs[at].step(actions.decode(int(choice), levels))
            episodes[at].rewards.append(_finite(reward, "reward"))
            episodes[at].infos.append(_numbers(info))
            running[at] = _observe(envs[at], actions, seen, info)
            if terminated or truncated:
                del running[at]
    return episodes


def score(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean `reward` of an episode, and its `cost` if the environment's `info` has one."""
    costs = [info["cost"] for episode in episodes for info in episode.infos if "cost" in info]
    reward = sum(sum(episode.rewards) for episode in episodes) / len(episodes)
    return {"reward": reward, **({"cost": sum(costs) / len(episodes)} if costs else {})}


def _observe(
    env: gymnasium.Env, actions: Actions, observation: Any, info: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The state, and the limits of the levels in it."""
    state = np.array(gymnasium.spaces.flatten(env.observation_space, observation), np.float32)
    if not np.isfinite(state).all():
        raise NodeError(f"the environment gave an observation that is not finite: {observation!s:.80}")
    return state, actions.limits(info)


def _numbers(info: Mapping[str, Any]) -> dict[str, float]:
    return {str(key): float(value) for key, value in info.items() if isinstance(value, float | Real)}


def _finite(number: Any, name: str) -> float:
    if not math.isfinite(value := float(number)):
        raise NodeError(f"the environment gave a {name} of {value}")
    return value
