"""Models with every kind of tensor that torch allows."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import decentralized
from decentralized import InputError, rank, simulate

WIDTH = 4


class Cast(nn.Linear):
    def __init__(self, dtype):
        super().__init__(WIDTH, WIDTH, dtype=dtype)

    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).abs().float()


class Tied(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.whole = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)
        self.view, self._view = nn.Parameter(view(self.whole.data)), view

    def forward(self, x):
        assert torch.equal(self._view(self.whole), self.view)
        return x @ self.whole + self.view.sum(0)


class Holder(nn.Module):
    def __init__(self, held, change=lambda held: held):
        super().__init__()
        self.register_buffer("held", held)
        self._change = change

    def forward(self, x):
        self.held = self._change(self.held)
        return x


def with_frozen(tensor):
    layer = nn.Identity()
    layer.fixed = nn.Parameter(tensor, requires_grad=False)
    return layer


def fake_quantized():
    from torch.ao.quantization import get_default_qat_qconfig, prepare_qat

    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    layer.qconfig = get_default_qat_qconfig("x86")
    return prepare_qat(layer)


PARTS = {
    "float64": lambda: Cast(torch.float64),
    "bfloat16": lambda: Cast(torch.bfloat16),
    "complex64": lambda: Cast(torch.complex64),
    "complex128": lambda: Cast(torch.complex128),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "frozen sparse": lambda: with_frozen(torch.eye(3).to_sparse()),
    "frozen expanded": lambda: with_frozen(torch.ones(1).expand(3)),
    "frozen codes": lambda: with_frozen(torch.randint(9, (3,))),
    "transposed": lambda: Tied(torch.t),
    "sliced": lambda: Tied(lambda whole: whole[1:3]),
    "norm": lambda: nn.BatchNorm1d(WIDTH),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "fake quantized": fake_quantized,
    "lowest": lambda: Holder(torch.full((3, 3), torch.finfo(torch.float32).min).triu(1)),
    "infinite": lambda: Holder(torch.full((3, 3), -torch.inf).triu(1)),
    "masked later": lambda: Holder(torch.zeros(3, 3), lambda held: held.fill_(-torch.inf).triu_(1)),
    "whole later": lambda: Holder(torch.zeros(2), lambda held: held.long() + 2**40 + rank()),
    "random": lambda: Holder(torch.rand(5, dtype=torch.float64)),
    "float8": lambda: Holder(torch.ones(2).to(torch.float8_e4m3fn)),
    "sparse": lambda: Holder(torch.eye(3).to_sparse()),
    "compressed": lambda: Holder(torch.eye(3).to_sparse_csr()),
    "expanded": lambda: Holder(torch.ones(1).expand(3)),
    "empty": lambda: Holder(torch.empty(0)),
    "phase": lambda: Holder(torch.ones(2, dtype=torch.complex64), lambda held: held * 1j),
    "counter": lambda: Holder(torch.tensor(0), lambda held: held + 1 + rank()),
    "fine counter": lambda: Holder(torch.tensor(1e9, dtype=torch.float64), lambda held: held + 1 + rank()),
    "growing": lambda: Holder(torch.zeros(1), lambda held: torch.zeros(len(held) + 1 + rank())),
}
MODELS = st.lists(st.sampled_from(list(PARTS)), min_size=1, max_size=4)
pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|[cC]omplex|Sparse)")


def train(parts, joins=True, **tables):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(PARTS[name]() for name in parts))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with decentralized.join(model, optimizer, local_steps=2, **tables) if joins else contextlib.nullcontext():
        for _ in range(7):
            optimizer.zero_grad()
            (model(torch.randn(8, WIDTH)) - 1).square().mean().backward()
            optimizer.step()
    return {name: t.float() if t.itemsize == 1 else t for name, t in model.state_dict().items()}


@settings(max_examples=30)
@given(MODELS, st.sampled_from(["broadcast", "delta", "full", "topk"]))
def test_a_network_of_one_is_plain_training_bit_for_bit(parts, sharing):
    torch.manual_seed(0)
    plain = train(parts, joins=False)
    torch.manual_seed(0)
    torch.testing.assert_close(train(parts, sharing=sharing), plain, rtol=0, atol=0)


@settings(max_examples=30)
@given(MODELS, st.booleans())
def test_two_nodes_end_alike(parts, overlap):
    torch.testing.assert_close(
        *simulate(lambda: train(parts), 2, network={"overlap": overlap}), rtol=0, atol=0
    )


@pytest.mark.parametrize("tables", [{}, {"sharing": "delta"}, {"correction": "proximal"}], ids=str)
def test_every_part_trains_and_is_saved(tables, tmp_path):
    one, other = simulate(lambda: train(PARTS, **tables, checkpoint={}), 2, out=tmp_path / "run")
    assert (one["0.weight"] - other["0.weight"]).abs().max() < 0.05
    assert (tmp_path / "run/nodes/0/model.safetensors").exists()


@pytest.mark.parametrize(("sharing", "tolerance"), [("broadcast", 1e-3), ("full", 0.07)])
def test_steps_that_are_too_small_for_float32_add_up_in_float64(sharing, tolerance):
    def script():
        model = nn.ParameterList([torch.tensor([1e6 + 0.01], dtype=torch.float64)])
        optimizer = torch.optim.SGD(model.parameters(), 0.005)
        with decentralized.join(model, optimizer, sharing=sharing):
            for _ in range(1500):
                model[0].grad = model[0].detach() - (1e6 + 1.01)
                optimizer.step()
        return model[0].item() - 1e6

    assert simulate(script, 2) == [pytest.approx(1.01, abs=tolerance)] * 2


@pytest.mark.parametrize("sharing", ["broadcast", "delta"])
def test_a_buffer_that_never_changes_costs_no_bytes(sharing):
    def script(size):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 999), nn.BatchNorm1d(999), Holder(torch.ones(size)))
        with decentralized.join(
            model, optimizer := torch.optim.SGD(model.parameters(), 0.1), sharing=sharing
        ) as peer:
            for _ in range(20):
                model(torch.randn(8, WIDTH) + rank()).sin().mean().backward()
                optimizer.step()
            return peer.metrics["bytes_values"]

    small, large = (simulate(lambda size=size: script(size), 2) for size in (1, 100_000))
    assert large == pytest.approx(small, rel=0.05)


def test_a_parameter_with_a_mask_in_it_is_named_at_once():
    with pytest.raises(InputError, match=r"moves holds -inf"):
        decentralized.join(nn.ParameterDict({"moves": torch.tensor([0, -torch.inf])}))


def test_quantized_layers_and_buffers_that_change_come_back_from_a_checkpoint(tmp_path):
    from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

    def run(seed):
        torch.manual_seed(seed)
        body = quantize_dynamic(nn.Sequential(nn.Linear(WIDTH, WIDTH)), {"0": per_channel_dynamic_qconfig})
        codes = Holder(torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8))
        model = nn.Sequential(body, codes, PARTS["growing"](), PARTS["masked later"](), Cast(torch.float32))
        with decentralized.join(model, rounds=2, checkpoint={"every": 1}, out=tmp_path / "run") as peer:
            while not peer.done:
                model(torch.ones(1, WIDTH))
                peer.sync()
                peer.checkpoint()
        return body(torch.ones(1, WIDTH)), codes.held.int_repr(), model[2].held, model[3].held

    torch.testing.assert_close(run(0), run(1), rtol=0, atol=0)


@pytest.mark.parametrize("sharing", ["broadcast", "delta"])
def test_every_part_goes_on_from_a_checkpoint(sharing, tmp_path):
    def run(rounds, out):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(make() for make in PARTS.values()))
        optimizer, options = torch.optim.Adam(model.parameters(), 0.01), {"checkpoint": {"every": 1}}
        with decentralized.join(
            model, optimizer, local_steps=1, sharing=sharing, rounds=rounds, out=out, **options
        ) as peer:
            while not peer.done:
                optimizer.zero_grad()
                (model(torch.randn(8, WIDTH)) - 1).square().mean().backward()
                optimizer.step()
                peer.checkpoint()
        return {name: t.float() if t.itemsize == 1 else t for name, t in model.state_dict().items()}

    run(2, tmp_path / "broken")
    torch.testing.assert_close(run(4, tmp_path / "broken"), run(4, tmp_path / "whole"), rtol=0, atol=0)


def test_a_state_that_holds_tied_weights_apart_still_loads():
    """As those of version 1 do."""

    def model_with(tie):
        model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))
        model[1].weight = nn.Parameter(tie(model[0].weight.detach().t()))
        return model

    with decentralized.join(apart := model_with(torch.clone), sharing="delta") as peer:
        peer.sync()
        state = peer.state_dict()
    with decentralized.join(tied := model_with(lambda weight: weight), state=state) as peer:
        assert peer.round == 1
        torch.testing.assert_close(tied.state_dict(), apart.state_dict())
