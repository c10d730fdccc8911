"""Loops that change what they train after `join`. All are simulated."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import decentralized
from decentralized import InputError, NodeError, rank, simulate
from decentralized.records.read import read_runs


def body_and_head(frozen=False):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model[0].requires_grad_(not frozen)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def train(model, steps, *optimizers):
    """Each node has one of two classes."""
    for _ in range(steps):
        model.zero_grad()
        x, y = torch.randn(16, 4) + 2 * (rank() % 2), torch.full((16,), rank() % 2)
        nn.functional.cross_entropy(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def assert_one_good_model(models):
    for model in models:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert models[0](torch.tensor([[0.0] * 4, [2.0] * 4])).argmax(1).tolist() == [0, 1]


def unfreeze(model, optimizer):
    model[0].requires_grad_(True)


def replace_alike(model, optimizer):
    model[2] = nn.Linear(8, 2)
    optimizer.add_param_group({"params": model[2].parameters()})


def replace_wider(model, optimizer):
    model[2] = nn.Linear(8, 3)
    optimizer.add_param_group({"params": model[2].parameters()})


def resize(model, optimizer):
    """As `resize_token_embeddings` of transformers does."""
    for tensor in model[2].parameters():
        tensor.data, tensor.grad = torch.cat([tensor.data, tensor.data[:1] - 1]), None
        optimizer.state.pop(tensor, None)


def add(model, optimizer):
    model.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": model[3].parameters()})


@pytest.mark.parametrize("when", [[10, 10, 10], [12, 12, 12], [7, 21, 40]], ids=str)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("change", [unfreeze, replace_alike, replace_wider, resize, add])
def test_layers_that_change_are_trained_together(change, overlap, when):
    def script():
        optimizer = sgd(model := body_and_head(frozen=True))
        with decentralized.join(model, optimizer):
            train(model, when[rank()], optimizer)
            change(model, optimizer)
            train(model, 150 - when[rank()], optimizer)
            inside = copy.deepcopy(model)
        for before, after in zip(inside.parameters(), model.parameters(), strict=True):
            assert (before - after).abs().max() < 0.1  # so they were shared all along
        return model

    assert_one_good_model(simulate(script, 3, network={"overlap": overlap}))


@pytest.mark.parametrize("when", [[10, 10], [7, 30]], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_the_statistics_of_a_new_layer_are_averaged_and_resumed(when, affine):
    states = {}

    def script():
        model = nn.ModuleDict({"net": body_and_head()})
        optimizer, saved = sgd(model), states.get(rank())
        with decentralized.join(model, optimizer, state=saved) as peer:
            train(model.net, 0 if saved else when[rank()], optimizer)
            model["norm"] = nn.BatchNorm1d(1, affine=affine)
            for _ in range(0 if saved else 100 - when[rank()]):
                model.norm(torch.randn(64, 1) + 10 * rank())
                train(model.net, 1, optimizer)
            train(model.net, 5, optimizer)
            states[rank()] = peer.state_dict()
        return float(model.norm.running_mean)

    for _ in ("fresh", "resumed"):
        first, second = simulate(script, 2)
        assert first == second == pytest.approx(5, abs=0.3)


def test_a_checkpoint_of_an_optimizer_with_more_groups_is_refused_with_the_way_out(tmp_path):
    def run():
        optimizer = sgd((model := body_and_head())[2])
        with decentralized.join(model, optimizer, checkpoint={"every": 1}, out=tmp_path / "run") as peer:
            optimizer.add_param_group({"params": model[0].parameters()})
            train(model, 5, optimizer)
            peer.checkpoint()

    run()
    with pytest.raises(InputError, match="give the optimizer all of them before join"):
        run()


def test_unfreezing_in_one_round_fetches_no_model_and_is_logged(tmp_path):
    def script():
        optimizer = sgd(model := body_and_head(frozen=True))
        with decentralized.join(model, optimizer) as peer:
            train(model, 12, optimizer)
            unfreeze(model, optimizer)
            train(model, 13, optimizer)
        return peer.events

    assert simulate(script, 3, out=tmp_path / "run") == [[]] * 3
    shared = read_runs([tmp_path / "run"])[0].nodes[0].shared()
    assert [layer.name for layer in shared.layers] == ["2.weight", "2.bias", "0.bias", "0.weight"]
    assert (shared.sent[:, 3] > 0).tolist() == [False] * 2 + [True] * 3


def test_a_node_that_restarts_after_the_others_have_changed_their_layers_follows_them():
    def script():
        optimizer = sgd(model := body_and_head(frozen=True))
        with decentralized.join(model, optimizer):
            train(model, 10, optimizer)
            unfreeze(model, optimizer)
            replace_wider(model, optimizer)
            train(model, 300, optimizer)
        return model

    assert_one_good_model(simulate(script, 3, simulation={"crashes": [{"node": 2, "at": 1, "restart": 1.2}]}))


@pytest.mark.parametrize("before_join", [True, False])
def test_a_resume_after_unfreezing_gives_the_bits_of_an_unbroken_run(before_join):
    states = {}

    def script():
        saved = states.get(rank())
        optimizer = sgd(model := body_and_head(frozen=not (saved and before_join)))
        with decentralized.join(model, optimizer, state=saved) as peer:
            if not saved:
                train(model, 10, optimizer)
                unfreeze(model, optimizer)
                train(model, 10, optimizer)
                states[rank()] = peer.state_dict()
            unfreeze(model, optimizer)
            torch.manual_seed(rank())
            train(model, 20, optimizer)
        return model.state_dict()

    torch.testing.assert_close(simulate(script, 2), simulate(script, 2), rtol=0, atol=0)


def test_a_layer_that_is_frozen_comes_to_rest():
    def script():
        optimizer = sgd(model := body_and_head())
        with decentralized.join(model, optimizer, sharing={"alpha": 0.1}):
            train(model, 30, optimizer)
            model[0].requires_grad_(False)
            train(model, 5, optimizer)
            frozen = model[0].weight.clone()
            train(model, 50, optimizer)
        return torch.equal(frozen, model[0].weight)

    assert simulate(script, 2) == [True, True]


@pytest.mark.parametrize(
    "tables", [{"sharing": "delta"}, {"sharing": "broadcast", "privacy": {"clip": 1, "noise": 0.01}}], ids=str
)
def test_where_the_layers_are_fixed_the_error_comes_before_the_step_and_its_way_out_works(tables):
    def script(frozen_at_join):
        optimizer = sgd(model := body_and_head(frozen_at_join))
        with decentralized.join(model, optimizer, **tables) as peer:
            model[0].requires_grad_(False)
            train(model, 10, optimizer)
            unfreeze(model, optimizer)
            train(model, 10, optimizer)
        return peer.round

    with pytest.raises(NodeError, match=r"0\.bias is new or was unfrozen.*freeze it afterwards"):
        simulate(lambda: script(True), 2)
    assert simulate(lambda: script(False), 2) == [4, 4]


def test_layers_are_matched_by_name():
    def script():
        parts = [
            ("a", nn.Linear(4, 4)),
            ("b", nn.BatchNorm1d(4)),
            ("c", nn.Linear(4, 4)),
            ("d", nn.Linear(4, 2)),
        ]
        layers = nn.ModuleDict(parts[:: -1 if rank() % 2 else 1])
        layers["b"].eval()
        model, optimizer = nn.Sequential(*(layer for _, layer in parts)), sgd(layers)
        with decentralized.join(layers, optimizer):
            train(model, 100, optimizer)
        return model

    assert_one_good_model(simulate(script, 3))


@pytest.mark.parametrize("sharing", ["broadcast", "delta"])
def test_a_fresh_optimizer_each_epoch_gives_the_bits_of_one(sharing):
    def script(fresh):
        optimizer = sgd(model := body_and_head())
        with decentralized.join(model, optimizer, sharing=sharing) as peer:
            for _ in range(6):
                train(model, 8, optimizer := sgd(model) if fresh else optimizer)
        return peer.round, model.state_dict()

    torch.testing.assert_close(*(simulate(lambda f=f: script(f), 2) for f in (True, False)), rtol=0, atol=0)


def test_a_new_head_with_an_optimizer_of_its_own_is_shared():
    def script():
        with decentralized.join(model := body_and_head(), optimizer := sgd(model)) as peer:
            train(model, 10, optimizer)
            model.requires_grad_(False)[2] = nn.Linear(8, 3)
            train(model, 101, sgd(model[2]))
        assert peer.round == 22
        return model

    assert_one_good_model(simulate(script, 2))


@pytest.mark.parametrize("given", [2, 1])
def test_several_optimizers_make_one_step_together(given):
    def script():
        model = body_and_head()
        optimizers = [sgd(model[0]), torch.optim.Adam(model[2].parameters(), 0.01)]
        with decentralized.join(model, optimizers[:given]) as peer:
            train(model, 101, *optimizers)
            snapshot, moments = peer.snapshot(), copy.deepcopy(optimizers[1].state_dict())
            train(model, 2, *optimizers)
            peer.rewind(snapshot)
            torch.testing.assert_close(optimizers[1].state_dict()["state"], moments["state"])
            assert peer.round == 20
        return model

    assert_one_good_model(simulate(script, 2))


@pytest.mark.parametrize("stop", [20, 21, 22])
def test_optimizers_that_take_unequal_turns_resume_to_the_bits_of_an_unbroken_run(stop):
    states = {}

    def script():
        model, saved = body_and_head(), states.get(rank())
        often, seldom = sgd(model[0]), sgd(model[2])
        with decentralized.join(model, [often, seldom], state=saved) as peer:
            for step in range(stop if saved else 0, 45):
                if step == stop:
                    states[rank()] = peer.state_dict()
                torch.manual_seed(100 * rank() + step)
                train(model, 1, often, *[seldom] * (step % 3 == 0))
        return model.state_dict()

    torch.testing.assert_close(simulate(script, 2), simulate(script, 2), rtol=0, atol=0)


def test_a_step_within_a_step_counts_once_also_after_one_has_raised():
    class Clipped(torch.optim.SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
            return super().step(closure)

    sgd(model := body_and_head())  # torch wraps the base's step once there is an instance
    with decentralized.join(model, optimizer := Clipped(model.parameters(), 0.01)) as peer:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, 10, Clipped(model.parameters(), 0.01))
        train(model, 10, optimizer)
    assert peer.round == 4


def test_what_an_optimizer_trains_is_shared_or_private():
    model, scale = body_and_head(), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    with pytest.raises(InputError, match=r"shape \[3\] that is not in the model: param_groups\[0\]"):
        decentralized.join(model, optimizer)
    with decentralized.join(model, optimizer, private=[scale, model[2]]) as peer:
        train(model, 5, optimizer)
        assert len(peer.state_dict()["y"]) == 40
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(7))})
        with pytest.raises(InputError, match=r"shape \[7\]"):
            train(model, 1, optimizer)


@pytest.mark.parametrize("takes_over", [False, True])
def test_an_optimizer_of_another_model_is_refused_unless_it_is_brief_or_private(takes_over, tmp_path):
    def script(is_private):
        model, aside = body_and_head(), nn.ModuleList()
        with decentralized.join(model, optimizer := sgd(model), private=[aside]) as peer:
            for _ in range(10):
                train(inner := copy.deepcopy(model), 2, sgd(inner))
                train(model, 1, optimizer)
            own = sgd(other := copy.deepcopy(model))
            aside.extend([other] * is_private)
            for _ in range(101 if takes_over else 2):
                train(other, 1, own)
                train(model, 0 if takes_over else 1, optimizer)
        return peer.round

    assert simulate(lambda: script(True), 2) == [2, 2]
    with pytest.raises(InputError, match=r"shape \[8, 4\] that is not in the model"):
        simulate(lambda: script(False), 2, out=tmp_path / "run")
    assert list(tmp_path.glob("run/nodes/*/checkpoints/round-000002.safetensors"))


@pytest.mark.parametrize("slip", ["no optimizer", "no sync", "no step"])
def test_a_loop_that_trains_and_runs_no_round_is_told_so(slip):
    def script():
        optimizer = sgd(model := body_and_head())
        with decentralized.join(
            model, None if slip == "no optimizer" else optimizer, auto_sync=slip != "no sync"
        ):
            train(model, 20, *[optimizer] * (slip != "no step"))
            model[0].weight.data -= model[0].weight.grad
            if slip == "no optimizer":
                model.zero_grad()

    with pytest.raises(InputError, match="no round was run"):
        simulate(script, 2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_script_that_breaks_off_after_its_training_keeps_the_model(error, tmp_path):
    with (
        pytest.raises(error),
        decentralized.join(model := body_and_head(), optimizer := sgd(model), out=tmp_path / "run") as peer,
    ):
        train(model, 12, optimizer)
        peer.finish()
        raise error
    with decentralized.join(again := body_and_head(), sgd(again), out=tmp_path / "run"):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_numpy_integers_are_whole_numbers():
    def script():
        connection, model, two = decentralized.connect(), body_and_head(), np.int64(2)
        assert connection.all_gather("classes", [np.int32(rank())]) == {0: [0], 1: [1]}
        tables = {"sharing": {"budget": np.int32(500)}, "log": {"save_shared": [np.uint8(0)]}}
        optimizer = sgd(model)
        with decentralized.join(
            model, optimizer, local_steps=two, rounds=two, connection=connection, **tables
        ) as peer:
            train(model, 4, optimizer)
            return peer.done, peer.average(two, score=two)

    assert simulate(script, np.int64(2), seed=np.int64(1)) == [(True, {"score": 2})] * 2


def test_a_restart_from_a_checkpoint_with_another_head_takes_that_head(tmp_path):
    def script():
        optimizer = sgd(model := body_and_head(frozen=True))
        with decentralized.join(model, optimizer, checkpoint={"every": 5}, rounds=60) as peer:
            for step in range(1000):
                if peer.round >= 2 and model[2].out_features == 2:
                    unfreeze(model, optimizer)
                    model[2] = nn.Linear(8, 3)
                    optimizer = sgd(model)
                if peer.done:
                    return peer.finish() or (model, step)
                train(model, 1, optimizer)
                peer.checkpoint()

    crash = {"crashes": [{"node": 1, "at": 1, "restart": 1.2}]}
    models, steps = zip(*simulate(script, 2, out=tmp_path / "run", simulation=crash), strict=True)
    assert_one_good_model(models)
    assert steps[1] < steps[0]


def test_a_private_module_stays_home_when_its_tensors_change():
    def script():
        optimizer = sgd(model := body_and_head())
        with decentralized.join(model, optimizer, private=[model[2]]) as peer:
            nn.utils.parametrizations.weight_norm(model[2])
            train(model, 10, sgd(model))
            return len(peer.state_dict()["y"])

    assert simulate(script, 2) == [40, 40]


def test_weights_that_are_set_at_the_end_reach_their_own_layers_after_another_node_has_unfrozen():
    def script():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model[:2].requires_grad_(False)
        with decentralized.join(model, optimizer := sgd(model)):
            best = copy.deepcopy(model.state_dict())
            train(model, 10, optimizer)
            if rank():
                model[1].requires_grad_(True)
                train(model, 3, optimizer)
            else:
                model.load_state_dict(best)
        return torch.equal(model[0].weight, best["0.weight"])

    assert simulate(script, 2) == [True, True]


def test_a_snapshot_of_another_kind_of_optimizer_is_not_loaded_into_this_one():
    model = body_and_head()
    with decentralized.join(model, torch.optim.Adam(model.parameters())) as peer:
        train(model, 5, sgd(model))
        snapshot = peer.snapshot()
        train(model, 5, adam := torch.optim.Adam(model.parameters()))
        peer.rewind(snapshot)
        train(model, 5, adam)
    assert peer.round == 3


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("change", [replace_alike, replace_wider, resize, add, "load"])
def test_a_loop_that_runs_again_from_its_top_keeps_what_was_trained(change, nodes, launched, tmp_path):
    line = "model.load_state_dict(first)" if change == "load" else f"{change.__name__}(model, optimizer)"
    script = f"""
        from tests.peer.test_changing import *
        optimizer, first = sgd(model := body_and_head()), body_and_head().state_dict()
        optimizer.param_groups[0]|= {{"momentum": 0.1, "lr": RATE}}
        with decentralized.join(model, optimizer):
            train(model, {int(change is resize)}, optimizer)
            {line}
            optimizer.param_groups[-1]["lr"] = RATE
            train(model, 20, optimizer)
    """
    models = []
    for rate in ("0.1", "1e-5"):
        options = {"simulated": True, "resume": bool(models)}
        launched({"graph.nodes": nodes, "correction.method": "none"}, script.replace("RATE", rate), **options)
        models.append(load_file(tmp_path / "run/nodes/0/model.safetensors"))
    torch.testing.assert_close(*models, atol=1e-3, rtol=0)


def test_a_layer_that_is_made_anew_after_each_step_trains_with_all_nodes():
    def script():
        optimizer = sgd(model := body_and_head())
        model.codes = nn.Parameter(torch.zeros(2))
        with decentralized.join(model, optimizer):
            for _ in range(102):
                train(model, 1, optimizer)
                model.codes = nn.Parameter(model.codes.data.lerp(torch.eye(2)[rank()], 0.05))
        return model

    assert_one_good_model(models := simulate(script, 2))
    assert models[0].codes.tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_layer_that_is_put_back_at_the_end_is_the_same_at_all_nodes():
    def script():
        with decentralized.join(model := body_and_head(), optimizer := sgd(model)):
            train(model, 53, optimizer)
            best = copy.deepcopy(model[2])
            train(model, 9, optimizer)
            best.zero_grad()
            model[2], weight = best, best.weight.detach().clone()
        return model, torch.equal(model[2].weight, weight)

    models, kept = zip(*simulate(script, 2), strict=True)
    assert_one_good_model(models)
    assert sorted(kept) == [False, True]


def test_a_cast_after_join_shares_what_it_unties_and_lets_a_node_restart(tmp_path):
    def script():
        model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(4, 2))
        model[1].weight = nn.Parameter(model[0].weight.t())
        with decentralized.join(model, optimizer := sgd(model)):
            model.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            train(model, 100, optimizer)
        return model

    crash = {"step_ms": 100, "crashes": [{"node": 1, "at": 2, "restart": 2.5}]}
    assert_one_good_model(simulate(script, 2, out=tmp_path / "run", simulation=crash))
    assert "refused" not in (tmp_path / "run/nodes/1/metrics.jsonl").read_text()


def test_an_optimizer_that_is_made_after_join_gets_its_state_back(tmp_path):
    def run(rounds):
        model, options = body_and_head(), {"checkpoint": {"every": 1}, "out": tmp_path / "run"}
        with decentralized.join(model, sgd(model), rounds=rounds, **options) as peer:
            adam = torch.optim.Adam(model.parameters())
            while not peer.done:
                train(model, 5, adam)
                peer.checkpoint()
        return int(adam.state[model[0].weight]["step"])

    assert [run(2), run(4)] == [10, 20]


def test_pruning_masks_stay_masks_and_a_swapped_norm_is_shared():
    def script():
        model = nn.Sequential(nn.BatchNorm1d(4, affine=False), *body_and_head())
        with decentralized.join(model, optimizer := sgd(model)):
            for _ in range(3):
                train(model, 8, optimizer)
                prune.random_unstructured(model[1], "weight", 0.2)
            model[0] = nn.BatchNorm1d(4, affine=False)
            train(model, 60, optimizer)
        return model[1].weight_mask.unique().tolist(), model[0].running_mean.tolist()

    first, second = simulate(script, 2)
    assert first == second == ([0, 1], pytest.approx([1] * 4, abs=0.2))


def test_lbfgs_takes_no_jump_of_the_gossip_for_curvature():
    def script():
        model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(128, 8)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.3, max_iter=4, history_size=5)

        def closure():
            optimizer.zero_grad()
            (loss := (model(x)[:, 0] - x.sum(1)).square().mean()).backward()
            return loss

        with decentralized.join(model, optimizer, local_steps=2, sharing="full"):
            return max([optimizer.step(closure).item() for _ in range(24)][8:])

    assert max(loss for seed in range(3) for loss in simulate(script, 2, seed=seed)) < 0.5
