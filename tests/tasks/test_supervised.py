import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decentralized.tasks.models import build_model
from decentralized.tasks.settings import ModelSettings
from decentralized.tasks.training import Batches

NOISY = """
def net(features, classes):
    layers = nn.Linear(features, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.LazyLinear(classes)
    return nn.Sequential(nn.Flatten(), *layers)
"""


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


def test_the_defaults_learn_digits(workload):
    task = workload().task(0, None)
    for _ in range(60):
        task.train()
    assert task.evaluate()["accuracy"] > 0.9


def test_a_round_equals_a_plain_loop(workload):
    prepared = workload(train={"momentum": 0.9, "local_steps": 3})
    task, samples = prepared.task(0, None), prepared.parts[0]
    model = copy.deepcopy(task.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for rows in map(Batches(samples.rows, 32, seed=0, node=0).at, range(3)):
        optimizer.zero_grad()
        outputs = model(torch.tensor(samples.x[rows]))
        loss = torch.nn.functional.cross_entropy(outputs, torch.tensor(samples.y[rows]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert task.train() == {"train_loss": pytest.approx(np.mean(losses))}
    assert same(task.model.state_dict(), model.state_dict())


def test_nodes_start_alike_and_then_draw_differently(workload, code):
    code(NOISY)
    prepared = workload(model={"name": "own.py:net"}, nodes=2)
    first, first_draw = prepared.task(0, None), torch.rand(1)
    second, second_draw = prepared.task(1, None), torch.rand(1)
    assert same(first.model.state_dict(), second.model.state_dict())
    assert first_draw != second_draw


def test_evaluating_and_resuming_leave_training_unchanged(workload, code):
    code(NOISY + "def luck(outputs, targets): return torch.rand(1)")
    prepared = workload(model={"name": "own.py:net"}, eval={"metric": "own.py:luck"}, nodes=8)
    straight = prepared.task(3, None)
    straight.train(), straight.train()

    first = prepared.task(3, None)
    first.train()
    assert first.evaluate().keys() == {"accuracy", "loss", "luck"}
    assert first.model.training
    random_state = torch.get_rng_state()
    resumed = prepared.task(3, None)
    resumed.model.load_state_dict(first.model.state_dict())
    resumed.load_state_dict(first.state_dict())
    torch.set_rng_state(random_state)
    resumed.train()
    assert same(resumed.model.state_dict(), straight.model.state_dict())


def test_a_node_with_no_data_changes_nothing(workload):
    task = workload({"fractions": [1, 0]}, {"name": "cnn"}, nodes=2).task(1, None)
    before = copy.deepcopy(task.model.state_dict())
    assert (task.samples, task.steps, task.train()) == (0, 0, {})
    assert 0 <= task.evaluate()["accuracy"] <= 1
    assert same(before, task.model.state_dict())


def test_a_batch_of_one_passes_batchnorm(workload, code):
    code(NOISY)
    task = workload(model={"name": "own.py:net"}, train={"batch_size": 1}).task(0, None)
    assert np.isfinite(task.train()["train_loss"])
    assert task.model[2].training
    assert torch.equal(task.model[2].running_var, torch.ones(9))


@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop", "LBFGS"])
def test_every_step_of_an_epoch_reaches_the_hooks(workload, optimizer):
    train = {"optimizer": optimizer, "lr": 0.001, "local_epochs": 2, "batch_size": 100}
    task, steps = workload(train=train, nodes=8).task(0, None), []
    task.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    before = task.evaluate()["loss"]
    task.train()
    assert (task.samples, task.steps, len(steps)) == (180, 4, 4)
    assert task.evaluate()["loss"] < before


def test_a_metric_sees_the_capped_test_set_at_once(workload, code):
    code("def seen(outputs, targets): return {'rows': len(outputs)}")
    assert workload(eval={"metric": "own.py:seen", "samples": 50}).task(0, None).evaluate()["rows"] == 50


@pytest.mark.parametrize("loss", ["mse", "own.py:loss"])
def test_quantities_are_predicted_with_another_loss(workload, code, loss):
    code(
        "def data(): x = torch.randn(200, 3); return x, x.sum(1)\n"
        "def loss(outputs, targets): return (outputs[:, 0] - targets).square().mean()"
    )
    prepared = workload({"name": "own.py:data"}, {"hidden": []}, {"loss": loss, "lr": 0.1, "local_steps": 60})
    prepared.check()
    task = prepared.task(0, None)
    task.train()
    assert task.evaluate() == {"loss": pytest.approx(0, abs=1e-6)}


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 3))
def test_an_epoch_shows_every_row_once(count, size, epoch):
    batches = Batches(np.arange(count) * 2, size, seed=1, node=2)
    rows = np.concatenate([batches.at(epoch * batches.per_epoch + n) for n in range(batches.per_epoch)])
    assert sorted(rows) == list(range(0, 2 * count, 2))


@pytest.mark.parametrize(
    ("name", "shape", "classes", "size"),
    [
        ("mlp", (1, 28, 28), 10, 235_146),
        ("cnn", (1, 28, 28), 10, 105_962),
        ("lenet", (3, 32, 32), 10, 89_834),
        ("femnist-cnn", (1, 28, 28), 62, 1_690_046),
    ],
)
def test_the_models_have_their_known_sizes(name, shape, classes, size):
    model = build_model(ModelSettings(name=name, hidden=[256, 128]), shape, classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == size
    odd = build_model(ModelSettings(name=name), (2, 9, 15), 3)
    assert odd(torch.zeros(4, 2, 9, 15)).shape == (4, 3)


def test_mse_does_not_diverge_on_correlated_columns_at_the_default_rate(workload, tmp_path):
    draw = np.random.default_rng(0)
    size = draw.normal(size=(300, 1))
    table = np.hstack([size + draw.normal(0, 0.1, (300, 8)), 10 + 3 * size])
    np.savetxt(tmp_path / "shells.data", table, delimiter=",")
    task = workload({"path": "shells.data"}, train={"loss": "mse", "local_steps": 100}).task(0, None)
    task.train()
    assert task.evaluate()["loss"] < 1


def houses(path, count, seed, richer=0):
    area = np.random.default_rng(seed).uniform(40, 200, count)
    prices = (150_000 + richer + 3000 * area).round()
    rows = (f'{a:.1f},"${price:,.0f}"\n' for a, price in zip(area, prices, strict=True))
    path.write_text("area,price\n" + "".join(rows))
    return prices


@pytest.mark.parametrize(("loss", "power"), [("mse", 2), ("l1", 1)])
def test_prices_train_at_the_default_rate_and_are_scored_in_their_own_units(workload, tmp_path, loss, power):
    prices = houses(tmp_path / "houses.csv", 200, 0)
    task = workload({"path": "houses.csv"}, train={"loss": loss, "local_steps": 100}).task(0, None)
    assert task.evaluate()["loss"] ** (1 / power) == pytest.approx(prices.std(), rel=0.4)
    errors = [task.train()["train_loss"] ** (1 / power) for _ in range(2)]
    assert 100 < errors[1] < errors[0] < prices.std()
    assert task.evaluate()["loss"] ** (1 / power) < 0.3 * prices.std()


def test_sites_scale_a_quantity_as_the_pooled_rows_would_or_by_its_declared_range(workload, tmp_path):
    prices = np.concatenate([houses(tmp_path / f"site{n}.csv", 20 + 30 * n, n, n * 1e5) for n in range(2)])
    data = {"path": "site{node}.csv", "test_fraction": 0}
    for keys, private, expected in [
        ({}, False, (prices.mean(), prices.std())),
        ({"scale": "none"}, False, (0, 1)),
        ({}, True, (0, 1)),
        ({"ranges": {"Price": [0, 1e6]}}, True, (5e5, 5e5)),
    ]:
        prepared = workload(data | keys, train={"loss": "mse"}, nodes=2, private=private)
        encoding = prepared.example.encoding
        assert (encoding.target_mean, encoding.target_scale) == pytest.approx(expected)
        assert not (private and "target" in prepared.sites[0].summary.told())


def test_a_checkpoint_that_names_no_scale_goes_on_with_unscaled_quantities(workload, tmp_path):
    prices = houses(tmp_path / "houses.csv", 50, 0)
    task = workload({"path": "houses.csv"}, train={"loss": "mse"}).task(0, None)
    for state, scale in [({"step": 3}, 1), (task.state_dict(), task.describe()["target_scale"])]:
        task.load_state_dict(state)
        assert task.description()["target_scale"] == scale
        assert (task.batch(task.data.train, np.arange(1))[1].item() == prices[0]) == (scale == 1)
