"""The tables of an experiment with `task = "rl"`, and what one machine prepares from them."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from decentralized.errors import InputError
from decentralized.tasks.rl.settings import AgentSettings, EnvSettings, EpisodeEvalSettings
from decentralized.tasks.task import AllGather, Placement, Task, TaskTables, Workload

if TYPE_CHECKING:
    from gymnasium import Env
    from torch.nn import Module


class RlTables(TaskTables):
    env: EnvSettings = EnvSettings()
    agent: AgentSettings = AgentSettings()
    eval: EpisodeEvalSettings = EpisodeEvalSettings()

    def prepare(self, placement: Placement, seed: int) -> Workload:
        if importlib.util.find_spec("gymnasium") is None:
            raise InputError("task: 'rl' needs Gymnasium: pip install 'decentralized[rl]'")
        from decentralized.tasks.rl.environments import facts_of, maker

        makers = {
            n: maker(self.env, node=at, nodes=placement.size, seed=seed) for n, at in placement.shares.items()
        }
        facts = {n: facts_of(self.env, node=at, seed=seed) for n, at in placement.shares.items()}
        return Environments(makers, facts, self.agent, self.eval.episodes, seed)


@dataclass(frozen=True)
class Environments:
    makers: dict[int, Callable[[bool], "Env"]]
    known: dict[int, dict[str, Any]]
    agent: AgentSettings
    episodes: int
    seed: int

    def check(self) -> "Module":
        alone = replace(self, agent=self.agent.model_copy(update={"envs": 1}), episodes=1)
        try:
            task = alone.task(next(iter(self.makers)))
        except MemoryError:
            raise InputError(f"agent.buffer: {self.agent.buffer:,} steps do not fit in memory") from None
        task.evaluate()
        return task.model

    def facts(self, node: int) -> dict[str, Any]:
        return self.known[node]

    def task(self, node: int, gather: AllGather | None = None) -> Task:
        from decentralized.tasks.rl.task import Reinforcement

        return Reinforcement(self.agent, self.makers[node], self.episodes, self.seed, node)
