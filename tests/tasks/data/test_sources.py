import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from decentralized.errors import InputError
from decentralized.tasks.data import sources
from decentralized.tasks.data.settings import DataSettings

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)


@pytest.fixture
def load(tmp_path):
    def run(node=0, **settings):
        data = DataSettings(test_fraction=0, **settings).anchored(tmp_path)
        return sources.load(data, node=node, nodes=2, seed=0)

    return run


def test_npz_in_the_layout_of_keras(load, tmp_path):
    images = PIXELS.reshape(2, 32, 32, 3)
    np.savez(tmp_path / "d.npz", X_train=images, y_train=[[1], [0]], test_images=images[:1], test_labels=[1])
    train, test = load(path="d.npz")
    assert np.array_equal(train.x[:, 2], images[..., 2]) and train.x.flags.c_contiguous
    assert (train.y.tolist(), len(test)) == ([1, 0], 1)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "holds Python objects"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "sample 1 .* is NaN"),
        ({"x": np.eye(3), "y": [0, 1]}, "do not match"),
        ({"a": [1], "b": [1]}, "It has: a, b"),
        ({"x": [1], "y": [1], "x_test": [1], "y_tst": [1]}, "has 'x_test' but no y_test"),
    ],
)
def test_bad_npz_is_explained(load, tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=rf"d\.npz: .*{cause}"):
        load(path="d.npz")


def test_an_npz_that_announces_terabytes_is_refused_unread(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for name in "xy":
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="the limit is 8 GiB"):
        load(path="d.npz")


def test_an_npz_that_declares_more_than_it_holds_is_refused(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for name in "xy":
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
                np.lib.format.write_array_header_1_0(file, header)
                file.write(bytes(16))
    with pytest.raises(InputError, match=r"x\.npy declares 8,000,000,000 bytes and holds 16,"):
        load(path="d.npz")


def test_validation_arrays_are_used_and_others_are_named(load, workload, tmp_path, caplog):
    arrays = {"x": np.eye(9), "y": np.arange(9) % 2, "x_val": np.ones((3, 9)), "y_val": [0, 1, 1]}
    np.savez(tmp_path / "d.npz", **arrays, weights=[1])
    train, test = load(path="d.npz")
    assert (len(train), test.y.tolist()) == (9, [0, 1, 1]) and "not read: weights" in caplog.text

    np.savez(tmp_path / "d.npz", **arrays, x_test=np.ones((2, 9)), y_test=[0, 1])
    task = workload({"path": "d.npz"}).task(0, None)
    task.hold_out(0.5, 100)
    assert (task.samples, len(task.held_out), task.test_samples) == (9, 3, 2)


def test_an_image_folder(load, tmp_path):
    def save(name, *image):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(*image).save(tmp_path / "pets" / name)

    save("Train/Cat/a.PNG", "L", (6, 4), 9)
    save("Train/dog/b.png", "I;16", (6, 4), 0x8000)
    (tmp_path / "pets/Train/dog/._b.png").write_text("left by macOS")
    train, _ = load(path="pets")
    assert (train.x.shape, train.y.tolist()) == ((2, 1, 4, 6), ["cat", "dog"])
    assert train.x[:, 0, 0, 0].tolist() == [9, 128]

    save("val/cat/c.png", "RGBA", (8, 8), (1, 2, 3, 255))
    with pytest.raises(InputError, match=r"c\.png: is 8 × 8.*data\.image_size"):
        load(path="pets")
    train, test = load(path="pets", image_size=5)
    assert (train.x.shape, test.x[0, :, 0, 0].tolist()) == ((2, 3, 5, 5), [1, 2, 3])

    (tmp_path / "pets/val/cat/d.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"d\.jpg: cannot be read"):
        load(path="pets", image_size=5)


@pytest.fixture
def draw(tmp_path):
    def save(name, pixels, dtype="u1"):
        (tmp_path / "art" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array([pixels], dtype)).save(tmp_path / "art" / name)

    return save


@pytest.mark.parametrize(
    ("dtype", "bright", "dark", "expected"),
    [
        ("f4", 1, 0.25, [255, 63]),
        ("f4", 200.5, 1, [200, 1]),
        ("i4", 255, 7, [255, 7]),
        ("u2", 4095, 160, [255, 10]),
        ("u2", 65535, 4095, [255, 15]),
    ],
)
def test_deep_images_share_one_scale(load, draw, dtype, bright, dark, expected):
    draw("a/1.tif", [bright], dtype)
    draw("b/1.tif", [dark], dtype)
    assert load(path="art")[0].x.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "value"), [("f4", np.nan), ("f4", 1.5), ("f4", 300), ("i4", -1), ("i4", 1e5)]
)
def test_an_image_of_unknown_range_is_refused(load, draw, dtype, value):
    draw("a/1.tif", [0, value], dtype)
    with pytest.raises(InputError, match=r"1\.tif: has values"):
        load(path="art")


def test_a_drawing_on_a_transparent_ground_shows(load, draw):
    draw("black/1.png", [[0, 0, 0, 255], [0, 0, 0, 0]])
    draw("white/1.png", [[255, 255, 255, 255], [255, 255, 255, 0]])
    assert load(path="art")[0].x[:, 0, 0].tolist() == [[0, 255], [255, 0]]


def test_split_folders_are_no_classes(load, draw):
    for name in (
        "a/Training/cat",
        "a/Training/dog",
        "a/Testing/cat",
        "b/train",
        "b/test",
        "c/train",
        "c/bus",
    ):
        draw(f"{name}/1.png", [0])
    assert [part.y.tolist() for part in load(path="art/a")] == [["cat", "dog"], ["cat"]]
    with pytest.raises(InputError, match="train: has no subfolders with images"):
        load(path="art/b")
    assert load(path="art/c")[0].y.tolist() == ["bus", "train"]


def test_cifar10_binary(load, tmp_path):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        (folder / f"{name}.bin").write_bytes(np.c_[np.uint8([9, 4]), PIXELS].tobytes())
    train, test = load(name="CIFAR-10", path=".")
    assert train.y.tolist() == [9, 4] * 5
    assert np.array_equal(test.x, PIXELS.reshape(2, 3, 32, 32))
    (folder / "test_batch.bin").write_bytes(bytes(5000))
    with pytest.raises(InputError, match=r"test_batch\.bin: .*cut short"):
        load(name="cifar10", path=".")


def python2_batch():
    """The opcodes that Python 2, which made the published files, writes for such a dict."""
    return (
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04"
        b"K\x00\x85U\x01b\x87Rq\x05(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<i", PIXELS.size)
        + PIXELS.tobytes()
        + b"tbU\x0bfine_labelsq\x08]q\t(KcK\x04eu."
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar100_python(load, tmp_path, protocol, order):
    batch = {b"fine_labels": [99, 4], b"coarse_labels": [1, 2], b"data": np.array(PIXELS, order=order)}
    (tmp_path / "train").write_bytes(pickle.dumps(batch, protocol))
    (tmp_path / "test").write_bytes(python2_batch())
    for samples in load(name="cifar100", path="."):
        assert np.array_equal(samples.x.reshape(2, -1), PIXELS) and samples.y.tolist() == [99, 4]


def test_a_pickle_is_never_run(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (tmp_path / "train").write_bytes(pickle.dumps({"fine_labels": [1], "data": Trap()}))
    with pytest.raises(InputError, match="not a batch of CIFAR-100"):
        load(name="cifar100", path=".")
    assert not (tmp_path / "sprung").exists()


def test_leaf_keeps_its_users(load, tmp_path):
    def save(name, **users):
        records = {user: {"x": [[0.5] * 784] * len(y), "y": y} for user, y in users.items()}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"users": list(users), "user_data": records}), "utf-16")

    save("train/a.json", ann=[1, 2], idle=[], bob=[3])
    save("train/b.json", ann=[4])
    save("test/a.json", ann=[5])
    train, test = load(name="leaf", path=".")
    assert (train.x.shape, train.users.tolist(), test.y.tolist()) == ((4, 1, 28, 28), [0, 0, 1, 0], [5])

    (tmp_path / "text.json").write_text('{"user_data": {"will": {"x": ["to be"], "y": ["o"]}}}')
    with pytest.raises(InputError, match=r"text\.json, user 'will': .*numbers"):
        load(path="text.json")


@pytest.mark.parametrize(
    ("result", "tests"),
    [
        ("x, y", 0),
        ("x.tolist(), y.tolist()", 0),
        ("(x, y), (x[:1], y[:1])", 1),
        ("Data(x, y)", 0),
        ("Data(x, y), Data(x[:2], y[:2])", 2),
        ("list(zip(x, y))", 0),
        ("dict(x=x, y=y, x_test=x, y_test=y)", 3),
    ],
)
def test_a_function_may_return_many_forms(load, code, result, tests):
    code(
        f"Data = torch.utils.data.TensorDataset\nx, y = torch.eye(3), torch.arange(3)\nf = lambda: ({result})"
    )
    train, test = load(name="own.py:f")
    assert (train.x.tolist(), train.y.tolist(), len(test)) == (np.eye(3).tolist(), [0, 1, 2], tests)


def test_a_function_draws_the_same_in_every_process_and_anew_for_each_node(load, code):
    code("def f(node, rows): return torch.randn(rows, 2) + np.random.rand(), [node] * rows")
    first, again, other = (load(node, name="own.py:f", options={"rows": 4})[0] for node in (0, 0, 1))
    assert np.array_equal(first.x, again.x) and not np.array_equal(first.x, other.x)
    assert other.y.tolist() == [1] * 4
