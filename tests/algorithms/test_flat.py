import pytest
import safetensors.torch
import torch
from torch import nn

from decentralized.algorithms.model import FlatModel
from decentralized.errors import InputError


def test_the_vector_is_the_trainable_weights_in_order_and_tied_ones_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    flat = FlatModel(model)
    assert [segment.name for segment in flat.weights.segments] == ["0.weight", "1.bias", "2.weight", "2.bias"]
    assert [segment.name for segment in flat.buffers.segments] == ["2.running_mean", "2.running_var"]
    assert [*flat.frozen, *flat.loose] == ["0.bias", "2.num_batches_tracked"]
    flat.weights.write(torch.arange(10.0))
    assert model[1].weight.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_any_dtype_and_layout_is_read_and_written_in_logical_order(dtype, tmp_path):
    model = nn.Conv2d(2, 3, 2).to(dtype=dtype, memory_format=torch.channels_last)
    flat = FlatModel(model)
    flat.weights.write(torch.arange(27.0))
    assert model.weight.flatten().tolist() == list(range(24))
    assert model.weight.dtype == dtype and model.weight.is_contiguous(memory_format=torch.channels_last)
    model.bias.data.add_(1)
    assert flat.weights.read()[24:].tolist() == [25, 26, 27]


def test_the_model_still_saves_and_no_tensor_drags_the_others_along(tmp_path):
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 1))
    FlatModel(model)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(model[1].state_dict(), tmp_path / "head.pt")
    assert (tmp_path / "head.pt").stat().st_size < 4000
    assert torch.equal(
        safetensors.torch.load_file(tmp_path / "model.safetensors")["0.weight"], model[0].weight
    )


@pytest.mark.parametrize("model", [nn.ReLU(), nn.LazyLinear(3)])
def test_a_model_that_cannot_be_shared_is_refused(model):
    with pytest.raises(InputError):
        FlatModel(model)
