import csv
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import decentralized
from decentralized.errors import InputError

L = pytest.importorskip("lightning.pytorch")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.loggers import CSVLogger  # noqa: E402

from decentralized.lightning import GossipCallback  # noqa: E402

ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.seen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), []

    def loss(self, x):
        return (self.second(self.first(x)) - x[:, :1]).square().mean()

    def training_step(self, x):
        self.seen += x[:, 0].tolist()
        self.log("loss", loss := self.loss(x))
        return loss

    def validation_step(self, x):
        self.log("val_loss", self.loss(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)

    def bits(self):
        return torch.nn.utils.parameters_to_vector(self.parameters()).tolist()


class Manual(Net):
    """Two optimizers that take turns, each with the other's layer frozen, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(x))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters(), lr=0.05) for layer in (self.first, self.second)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


def fit(kind, *callbacks, loader=None, resume=None, **arguments):
    L.seed_everything(0, verbose=False)
    model, loader = kind(), loader or DataLoader(ROWS[decentralized.rank() :: 2], 3)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    usual = {"max_epochs": 2, "logger": False, "enable_checkpointing": saves, "accelerator": "cpu"}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=list(callbacks), **(usual | quiet | arguments))
    trainer.fit(model, loader, DataLoader(ROWS, 24), ckpt_path=resume)
    return model


@pytest.mark.parametrize("kind", [Net, Manual])
def test_by_itself_it_equals_plain_training(kind):
    loader = DataLoader(ROWS, 3, shuffle=True)
    assert fit(kind, GossipCallback(3), loader=loader).bits() == fit(kind, loader=loader).bits()


@pytest.mark.parametrize("kind", [Net, Manual])
def test_nodes_end_with_one_model_and_resume_to_its_bits(kind):
    def script(epoch=None):
        rank, gossip = decentralized.rank(), GossipCallback(3, sharing={"alpha": 0.3})
        saver = ModelCheckpoint(f"saved{rank}", "{epoch}", save_top_k=-1)
        model = fit(kind, gossip, saver, resume=epoch and f"saved{rank}/epoch={epoch}.ckpt")
        return gossip.peer.round, model.bits()

    whole = decentralized.simulate(script, 2)
    assert whole[0] == whole[1] and whole[0][0] == 2 and whole[0][1] != fit(kind).bits()
    assert torch.load("saved1/epoch=0.ckpt", weights_only=True)["decentralized"]["round"] == 1
    assert Net.load_from_checkpoint("saved1/epoch=1.ckpt").bits() == whole[0][1]
    assert decentralized.simulate(lambda: script("0"), 2) == whole
    assert decentralized.simulate(lambda: script("1"), 2) == whole  # with no step left


def test_a_finished_run_goes_on_from_its_last_checkpoint_as_if_it_had_not_ended():
    def script(folder, epochs, resume=None):
        saver = ModelCheckpoint(f"{folder}{decentralized.rank()}", save_last=True)
        last = resume and f"{resume}{decentralized.rank()}/last.ckpt"
        return fit(Net, GossipCallback(3), saver, max_epochs=epochs, resume=last).bits()

    short = decentralized.simulate(lambda: script("short", 1), 2)
    assert Net.load_from_checkpoint("short1/last.ckpt").bits() == short[0]
    whole = decentralized.simulate(lambda: script("whole", 2), 2)
    assert decentralized.simulate(lambda: script("longer", 2, "short"), 2) == whole


def test_layers_that_a_finetuning_callback_unfreezes_are_shared():
    class Head(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.second.parameters(), lr=0.05)

    class Thaw(L.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.first)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.first, optimizer)

    first, second = decentralized.simulate(lambda: fit(Head, Thaw(), GossipCallback(3)), 2)
    assert first.bits() == second.bits()
    assert not torch.equal(first.first.weight, fit(Head, max_epochs=1).first.weight)


def test_a_checkpoint_with_no_gossip_is_refused():
    fit(Net, ModelCheckpoint("plain", "one"), max_epochs=1)
    with pytest.raises(InputError, match="holds no state of the gossip"):
        fit(Net, GossipCallback(), resume="plain/one.ckpt")


def test_more_steps_than_lightning_expects_do_not_outlast_the_privacy_budget():
    pytest.importorskip("opacus")

    class Twice(Manual):
        def training_step(self, x):
            super().training_step(x), super().training_step(x)

    with pytest.raises(InputError, match="spread over 4 rounds"):
        fit(Twice, GossipCallback(2, privacy={"clip": 1.0, "epsilon": 8.0}))


def test_no_node_overwrites_anothers_checkpoint():
    decentralized.simulate(lambda: fit(Net, GossipCallback(), enable_checkpointing=True), 2)
    saved = [torch.load(path, weights_only=True)["decentralized"] for path in Path().rglob("*.ckpt")]
    assert sorted(state["identity"]["the node's id"] for state in saved) == [0, 1]
    assert len({path.parent for path in Path().rglob("*.ckpt")}) == 2
    with pytest.raises(InputError, match="another node writes its checkpoints into"):
        decentralized.simulate(lambda: fit(Net, GossipCallback(), ModelCheckpoint("both")), 2)


def test_each_side_logs_the_others_metrics():
    def script():
        fit(Net, GossipCallback(2), logger=CSVLogger("logs", version=decentralized.rank()))

    decentralized.simulate(script, 2, out="run")
    theirs = list(csv.DictReader(Path("logs/lightning_logs/version_1/metrics.csv").read_text().splitlines()))
    ours = [json.loads(line) for line in Path("run/nodes/1/metrics.jsonl").read_text().splitlines()]
    assert [float(row["gossip/neighbours"]) for row in theirs if row["gossip/round"]] == [1] * 4
    scores = [float(row["val_loss"]) for row in theirs if row["val_loss"]]
    assert [row["loss"] for row in ours if "loss" in row] == scores and len(scores) == 2
    assert {row["round"] for row in ours if "train_loss" in row} == {1, 2, 3, 4}


def first_epochs(loader, seed=0):
    def script():
        return tuple(fit(Net, GossipCallback(), loader=loader(), max_epochs=1).seen)

    return decentralized.simulate(script, 2, seed=seed)


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"generator": torch.Generator().manual_seed(0)}, lambda: {"num_workers": 1}],
    ids=["plain", "generator", "worker"],
)
def test_each_node_and_each_seed_has_its_own_batches(options):
    def loader():
        return DataLoader(ROWS, 6, shuffle=True, **options())

    orders = {*first_epochs(loader), *first_epochs(loader, seed=1)}
    assert len(orders) == 4 and all(sorted(order) == sorted(ROWS[:, 0].tolist()) for order in orders)


def test_a_sampler_that_deals_the_data_out_among_the_nodes_still_does():
    shares = first_epochs(
        lambda: DataLoader(ROWS, 6, sampler=DistributedSampler(ROWS, 2, decentralized.rank()))
    )
    assert sorted(shares[0] + shares[1]) == sorted(ROWS[:, 0].tolist())


def test_a_moving_average_after_the_callback_still_gives_one_model():
    first, second = decentralized.simulate(
        lambda: fit(Net, GossipCallback(3), L.callbacks.EMAWeightAveraging(decay=0.9)), 2
    )
    assert first.bits() == second.bits()


def test_the_last_checkpoint_counts_the_privacy_of_the_last_exchange():
    def script():
        gossip = GossipCallback(3, sharing="broadcast", privacy={"clip": 1.0, "noise": 2.0})
        fit(Net, gossip, ModelCheckpoint(f"saved{decentralized.rank()}", "one"), max_epochs=1)
        return gossip.peer.state_dict()["noise"]["account"]

    assert (
        decentralized.simulate(script, 2)[0]
        == torch.load("saved0/one.ckpt")["decentralized"]["noise"]["account"]
    )


def test_a_module_that_opacus_has_wrapped_keeps_its_account_through_a_resume():
    opacus = pytest.importorskip("opacus")

    class Private(Net):
        def configure_optimizers(self):
            _, optimizer, self.loader = opacus.PrivacyEngine().make_private(
                module=self,
                optimizer=super().configure_optimizers(),
                data_loader=DataLoader(ROWS, 12),
                noise_multiplier=1.0,
                max_grad_norm=1.0,
                wrap_model=False,
            )
            return optimizer

        def train_dataloader(self):
            return self.loader

    def epsilon(epochs, resume=None):
        gossip, saver = GossipCallback(2), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(callbacks=[gossip, saver], max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(Private(), ckpt_path=resume)
        return gossip.peer.epsilon

    assert 0 < epsilon(1) < epsilon(3, resume="saved/epoch=0.ckpt") == pytest.approx(epsilon(3))
