import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from decentralized.errors import InputError, NodeError
from decentralized.records.checkpoints import Checkpoints
from decentralized.runner.experiment import Experiment
from decentralized.tasks.rl.tables import RlTables
from decentralized.tasks.task import Placement

READY = Path(__file__).parents[3] / "run"
SMALL = {"hidden": [16], "envs": 2, "warmup": 10, "batch_size": 16, "local_steps": 2, "buffer": 25}
OWN = """
import gymnasium, numpy as np
from gymnasium import spaces

class Guess(gymnasium.Env):
    '''Name the side that is shown, and set the dial to 3 for the left or to 7 for the right.'''

    observation_space = spaces.Dict({"side": spaces.Discrete(2)})
    action_space = spaces.Dict({"side": spaces.Discrete(2), "dial": spaces.Box(0, 10, (1,))})

    def __init__(self, node, held_out, ends=True, bonus=0):
        self.cost, self.ends, self.bonus = node + 10 * held_out, ends, float(bonus)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return {"side": self.side}, {}

    def step(self, action):
        np.random.random()
        reward = (action["side"] == self.side) - (action["dial"][0] - 3 - 4 * self.side) ** 2 / 10
        return {"side": self.side}, reward + self.bonus, self.ends, False, {"cost": self.cost}

class Blind(Guess):
    observation_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.array([np.nan]), {}

def nothing():
    return None
"""


def build(env=None, agent=SMALL, node=0, episodes=2):
    tables = RlTables.parse({"env": env or {}, "agent": agent, "eval": {"episodes": episodes}})
    workload = tables.prepare(Placement.of([node], 3), 0)
    workload.check()
    return workload.task(node, None)


def weights(task):
    return torch.nn.utils.parameters_to_vector(task.model.parameters()).detach()


@pytest.fixture
def own(tmp_path):
    (tmp_path / "guess_env.py").write_text(OWN)
    return tmp_path / "guess_env.py"


def test_mixed_actions_are_learned_in_the_users_environment(own):
    agent = {"hidden": [32], "batch_size": 64, "warmup": 200, "lr": 0.02, "actor_lr": 0.01}
    task = build({"name": f"{own}:Guess"}, agent, node=2, episodes=10)
    assert task.evaluate()["reward"] < 0.7
    for _ in range(40):
        task.train()
    assert task.evaluate() == {"reward": pytest.approx(1, abs=0.05), "cost": 12}


@pytest.mark.parametrize(("name", "rounds", "floor"), [("cartpole", 30, 80), ("pendulum", 150, -500)])
def test_the_ready_experiments_learn(name, rounds, floor):
    tables = Experiment.read(READY / f"{name}.toml", {"eval.episodes": 4}).tables
    task = tables.prepare(Placement.of([0], 1), 0).task(0, None)
    assert task.evaluate()["reward"] < floor
    for _ in range(rounds):
        task.train()
    assert task.evaluate()["reward"] > floor


def test_nodes_start_from_one_model_and_live_in_different_homes():
    first, second = build(node=0), build(node=1)
    assert torch.equal(weights(first), weights(second))
    assert first.evaluate()["cost"] != second.evaluate()["cost"]
    assert not list(first.model.buffers())


@pytest.mark.parametrize("name", ["home", "CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_task_goes_on_from_the_middle_of_an_episode_with_the_same_bits(name):
    unbroken, resumed = build({"name": name}), build({"name": name})
    for _ in range(7):
        unbroken.train()
    resumed.model.load_state_dict(unbroken.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
    resumed.load_state_dict(unbroken.state_dict())
    unbroken.evaluate()
    assert [unbroken.train() for _ in range(5)] == [resumed.train() for _ in range(5)]
    assert torch.equal(weights(unbroken), weights(resumed))


def test_the_agent_remembers_what_it_controls_unless_its_checkpoint_is_older_than_that():
    def remembered(task):
        task.train()
        return task.state_dict()["replay"]

    new, old = build(agent=SMALL | {"buffer": 100}), build(agent=SMALL | {"buffer": 100})
    state = old.state_dict()
    del state["subtracts_baseline"], state["replay"]["limits"], state["replay"]["next_limits"]
    old.load_state_dict(state)
    ours, whole = remembered(new), remembered(old)
    assert (
        np.array_equal(ours["levels"], whole["levels"]) and ours["reward"].sum() > whole["reward"].sum() + 1
    )
    assert (ours["levels"] == ours["limits"][:, 1]).any() and (ours["levels"] <= ours["limits"][:, 1]).all()
    assert not old.state_dict()["subtracts_baseline"]


def test_no_held_out_day_is_scored_twice():
    assert build(episodes=100).evaluate() == build(episodes=73).evaluate()


def test_an_evaluation_ends_and_leaves_the_random_state_alone(own):
    task = build({"name": f"{own}:Guess", "options": {"ends": False}}, episodes=1)
    np.random.seed(1)
    assert task.evaluate()["cost"] == 10 * 1000
    assert np.random.random() == np.random.RandomState(1).random()
    assert (
        build({"name": f"{own}:Guess", "options": {"ends": False}, "max_steps": 3}).evaluate()["cost"] == 30
    )


def test_a_reward_that_is_no_number_is_named(own):
    with pytest.raises(NodeError, match="reward of nan"):
        build({"name": f"{own}:Guess", "options": {"bonus": "nan"}})


def test_an_observation_that_is_no_number_is_named(own):
    with pytest.raises(NodeError, match=r"observation that is not finite: \[nan\]"):
        build({"name": f"{own}:Blind"})


def test_a_buffer_beyond_any_memory_is_refused():
    with pytest.raises(InputError, match=r"agent\.buffer"):
        build(agent={"buffer": 10**18})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "CartPol-v1"}, "env.name: .*CartPole"),
        ({"name": "no_such_module:Thing-v0"}, "env.name: .*no_such_module"),
        ({"name": "CartPole-v1", "options": {"wind": 1}}, "env.options: .*wind"),
        ({"options": {"penalties": {"cars": 1}}}, "env.options.penalties.cars: .*'car'"),
        ({"options": {"profile": "missing.csv"}}, "missing.csv"),
        ({"name": "{own}:nothing"}, "should give a gymnasium.Env"),
    ],
)
def test_a_mistake_is_named(env, message, own):
    with pytest.raises(InputError, match=message):
        build({**env, "name": env.get("name", "home").format(own=own)})


def test_a_missing_gymnasium_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(InputError, match=r"decentralized\[rl\]"):
        build()


def test_preparing_and_plotting_import_no_torch():
    code = (
        "import sys, decentralized.plots.day, decentralized.plots.shared\n"
        "assert 'gymnasium' not in sys.modules\n"
        "from decentralized.tasks.rl.tables import RlTables\n"
        "from decentralized.tasks.task import Placement\n"
        "RlTables().prepare(Placement.of([0], 1), 0)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_sparse_homes_run_resume_with_the_same_bits_and_are_drawn(cli, tmp_path):
    def run(*more):
        settings = ["sharing.method=masked", "sharing.every=2", "checkpoint.every=5", "graph.spec=ring"]
        settings += ["agent.hidden=[64, 64]", "eval.episodes=4"]
        cli(
            "run",
            READY / "homes.toml",
            "--nodes=3",
            "--rounds=9",
            "--out=out",
            *more,
            *(f"--set={s}" for s in settings),
        )
        return json.loads((tmp_path / "out" / "summary.json").read_text())

    first = run()
    assert first["reward"] < -first["cost"] < 0
    assert first["bytes_sent"] < 0.25 * 3 * 2 * 9 * 4 * 13_061
    for node in range(3):
        checkpoints = Checkpoints(tmp_path / "out" / "nodes" / str(node) / "checkpoints")
        checkpoints.keep([5])
    second = run("--resume")
    assert [n["model_sha256"] for n in second["nodes"]] == [n["model_sha256"] for n in first["nodes"]]
    assert "resumed" in (tmp_path / "out" / "nodes" / "0" / "metrics.jsonl").read_text()
    for picture in ("masks", "day"):
        cli("plot", picture, "out", "-o", f"{picture}.svg")
    assert "20.0% of 13,061 weights are active" in (tmp_path / "masks.svg").read_text()
    assert "held-out day 0 (synthetic)" in (tmp_path / "day.svg").read_text()
