"""The Trainer of transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import decentralized
from decentralized.errors import InputError
from decentralized.trainers.state_file import STATE_FILE

transformers = pytest.importorskip("transformers")

from decentralized.huggingface import GossipCallback  # noqa: E402

ROWS = [{"x": x} for x in torch.randn(32, 4, generator=torch.Generator().manual_seed(0))]
NOISE = {"clip": 1.0, "noise": 4.0}


class Net(torch.nn.Linear):
    def __init__(self, fits=100):
        super().__init__(4, 2)
        self.fits, self.batches, self.draws = fits, [], []

    def forward(self, x):
        if len(x) > self.fits:
            raise RuntimeError("CUDA out of memory.")
        self.batches.append(x.sum().item())
        self.draws.append(torch.rand(()).item())
        return {"loss": super().forward(x).square().mean()}


class Preempt(transformers.TrainerCallback):
    """Does what SIGTERM does, once its grace period is over."""

    def __init__(self, trainer, step):
        (jit,) = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
        self.manager, self.step = jit.jit_manager, step

    def on_step_end(self, args, state, control, **given):
        self.manager.is_checkpoint_requested = state.global_step == self.step


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda: 0)  # accelerate's calls take most of a small run's time


def trainer_for(model, folder, *callbacks, **arguments):
    usual = {"max_steps": 8, "per_device_train_batch_size": 4, "save_strategy": "no", "learning_rate": 0.1}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **(usual | quiet | arguments))
    return transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=list(callbacks))


@pytest.mark.parametrize(("step", "rounds_shown"), [(4, 4), (3, 5)])
def test_a_just_in_time_checkpoint_keeps_the_account_wherever_it_is_moved(step, rounds_shown):
    """The Trainer takes one more step after that checkpoint, so a round may be shown twice."""
    pytest.importorskip("opacus")
    whole, first, second = (GossipCallback(2, privacy=NOISE) for _ in range(3))
    trainer_for(Net(), "whole", whole, max_steps=2 * rounds_shown).train()
    trainer = trainer_for(Net(), "first", first, enable_jit_checkpoint=True)
    trainer.add_callback(Preempt(trainer, step))
    trainer.train()
    shutil.move(f"first/checkpoint-{step}", "moved")
    trainer_for(Net(), "second", second).train("moved")
    assert first.peer.epsilon < whole.peer.epsilon == second.peer.epsilon
    assert second.peer.round == 4


def test_a_resume_into_other_folders_gives_the_bits_of_an_unbroken_run():
    def script(folder, earlier=None):
        model, rank = Net(), decentralized.rank()
        gossip = GossipCallback(2, sharing={"alpha": 0.3})
        trainer = trainer_for(model, f"{folder}{rank}", gossip, save_strategy="steps", save_steps=3)
        trainer.train(earlier and f"{earlier}{rank}/checkpoint-3")
        return gossip.peer.round, model.weight.tolist()

    whole = decentralized.simulate(lambda: script("whole"), 2)
    assert decentralized.simulate(lambda: script("resumed", "whole"), 2) == whole == [whole[0]] * 2


def test_the_last_checkpoint_holds_the_common_model():
    def script():
        folder = f"out{decentralized.rank()}"
        trainer_for(model := Net(), folder, GossipCallback(3), save_strategy="steps").train()
        return load_file(f"{folder}/checkpoint-8/model.safetensors")["weight"].tolist(), model.weight.tolist()

    first, second = decentralized.simulate(script, 2)
    assert first[0] == first[1] == second[0]


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_checkpoint_with_no_gossip_is_refused(fault, tmp_path):
    trainer_for(Net(), "plain", max_steps=2, save_strategy="steps").train()
    if fault == "damaged":
        (tmp_path / "plain/checkpoint-2" / STATE_FILE).write_bytes(b"")
    with pytest.raises(InputError, match=f"{STATE_FILE} is {fault}"):
        trainer_for(Net(), "plain", GossipCallback()).train(True)


def test_two_nodes_cannot_share_an_output_dir():
    with pytest.raises(InputError, match="another node writes its checkpoints into both"):
        decentralized.simulate(
            lambda: trainer_for(Net(), "both", GossipCallback(), save_strategy="steps").train(), 2
        )


def test_nodes_find_their_batch_sizes_and_end_with_one_model():
    def script():
        model, gossip = Net(fits=3 + decentralized.rank()), GossipCallback(2)
        trainer = trainer_for(model, "out", gossip, auto_find_batch_size=True)
        trainer.train()
        return trainer.state.train_batch_size, gossip.peer.round, model.weight.tolist()

    first, second = decentralized.simulate(script, 2)
    assert (first[0], second[0]) == (3, 4) and first[1:] == second[1:] and first[1] == 4


def test_a_smaller_batch_does_not_outlast_the_privacy_budget():
    pytest.importorskip("opacus")
    gossip = GossipCallback(2, privacy={"clip": 1.0, "epsilon": 8.0})
    trainer = trainer_for(Net(fits=3), "out", gossip, auto_find_batch_size=True, max_steps=-1)
    with pytest.raises(InputError, match="Pass rounds=16"):
        trainer.train()


def trained(*callbacks):
    torch.manual_seed(0)
    trainer_for(model := Net(), "out", *callbacks).train()
    return model


def test_each_node_and_each_seed_has_its_own_batches_and_dropout():
    def run(seed):
        return decentralized.simulate(lambda: trained(GossipCallback()), 2, seed=seed)

    models = [*run(0), *run(1)]
    assert len({tuple(model.batches) for model in models}) == len({model.draws[0] for model in models}) == 4


def test_by_itself_it_equals_plain_training():
    assert torch.equal(trained(GossipCallback(3)).weight, trained().weight)


def test_loading_the_best_model_under_privacy_is_refused_before_training():
    trainer = trainer_for(model := Net(), "out", GossipCallback(privacy={"secure": True}))
    trainer.args.load_best_model_at_end = True
    with pytest.raises(InputError, match="load_best_model_at_end"):
        trainer.train()
    assert not model.batches


def test_a_new_trainer_goes_on_in_the_folder_of_one_that_was_interrupted():
    class Interrupt(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    first, second = GossipCallback(2), GossipCallback(2)
    with pytest.raises(KeyboardInterrupt):
        trainer_for(Net(), "out", first, Interrupt(), save_strategy="steps", save_steps=4).train()
    trainer_for(Net(), "out", second, save_strategy="steps").train(True)
    assert (first.peer.round, second.peer.round) == (2, 4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_opacus_has_wrapped_keeps_its_account_through_a_resume():
    opacus = pytest.importorskip("opacus")

    class Private(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def epsilon(steps, resume=None):
        model, gossip = Private(torch.nn.Linear(4, 2)), GossipCallback(2)
        _, optimizer, loader = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=torch.utils.data.DataLoader(ROWS, 16),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            wrap_model=False,
        )
        trainer = trainer_for(model, "out", gossip, max_steps=steps, save_strategy="steps", save_steps=3)
        trainer.optimizer, trainer.get_train_dataloader = optimizer, lambda: loader
        trainer.train(resume)
        return gossip.peer.epsilon

    assert 0 < epsilon(3) < epsilon(6, "out/checkpoint-3") == pytest.approx(epsilon(6))
