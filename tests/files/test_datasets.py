"""Arrays from files, and how samples become batches."""

import zipfile

import numpy as np
import pytest

import relayq
from relayq import data
from support.files import noise, taking, write_picture

X = noise(5, 1, 6, 8).astype(np.float32)
ANY_BATCH = taking(x=("n", 1, 6, 8))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joined(dataset, name="x"):
    return np.concatenate([batch[name] for batch in dataset])


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize(
    "stored",
    [X, X.astype(np.float64), np.asfortranarray(X), X.astype(">f4"), X[:, None], X[:, 0]],
    ids=["plain", "float64", "fortran", "big-endian", "stacked batches", "no channel axis"],
)
def test_every_form_of_an_array(stored, batch):
    np.save("a.npy", stored)
    np.savez_compressed("a.npz", anything=stored, labels=np.arange(5))
    for source in "a.npy", "a.npz":
        found = joined(data.load(source, taking(x=(batch, 1, 6, 8))))
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, X)


def test_a_folder_of_samples_with_and_without_the_batch_axis():
    for name, part in {"0": X[0], "1": X[1:2], "2": X[2:]}.items():
        np.save(name, part)
    dataset = data.load(".", ANY_BATCH, minibatch=2)
    assert [batch.samples for batch in dataset] == [
        ("0.npy", "1.npy"),
        ("2.npy[0]", "2.npy[1]"),
        ("2.npy[2]",),
    ]
    assert len(dataset) == 3
    np.testing.assert_array_equal(joined(dataset), X)
    assert [len(batch["x"]) for batch in data.load(".", ANY_BATCH, minibatch=None)] == [1, 1, 3]


def test_a_short_last_batch_is_filled_for_a_model_with_a_fixed_batch():
    np.save("a.npy", X)
    first, last = data.load("a.npy", taking(x=(3, 1, 6, 8)))
    np.testing.assert_array_equal(first["x"], X[:3])
    np.testing.assert_array_equal(last["x"], X[[3, 4, 3]])
    assert last.samples == ("a.npy[3]", "a.npy[4]")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_an_array_of_pixels_is_read_as_pictures_on_request(axes):
    np.save("a.npy", X.astype(np.uint8).transpose(axes))
    np.testing.assert_array_equal(joined(data.load("a.npy", ANY_BATCH, image_mode="0to1")), X / 255)
    with pytest.raises(relayq.Error, match=r"a\.npy.*give the image mode"):
        list(data.load("a.npy", ANY_BATCH))


def test_one_colour_picture_in_an_array_for_an_input_with_no_batch_axis():
    np.save("a.npy", noise(3, 6, 8))
    dataset = data.load("a.npy", taking(x=("h", "w", 3)), image_mode="0to255")
    assert not dataset.batched
    np.testing.assert_array_equal(joined(dataset), noise(3, 6, 8).transpose(1, 2, 0))


def test_several_inputs(tmp_path):
    mod, y = taking(x=("n", 1, 6, 8), y=("n",)), np.arange(5, dtype=np.float32)
    np.savez("named.npz", y=y, x=X, other=X + 1)
    np.savez("ordered.npz", X, y)
    for index, sample in enumerate(X):
        write_picture(tmp_path / "pictures" / f"{index}.png", sample[0].astype(np.uint8))
    for source in "named.npz", "ordered.npz", {"y": "ordered.npz:arr_1", "x": "pictures"}:
        options = {"image_mode": "0to255"} if isinstance(source, dict) else {}
        dataset = data.load(source, mod, minibatch=2, **options)
        np.testing.assert_array_equal(joined(dataset), X)
        np.testing.assert_array_equal(joined(dataset, "y"), y)


def test_inputs_with_no_batch_axis_stay_whole_and_share_a_lone_value():
    mod = taking(frames=("t", 8), state=(1, 8), rate=())
    np.save("long.npy", X[0, 0])
    np.save("short.npy", X[1, 0, :2])
    np.savez("rest.npz", state=np.ones((1, 8)), rate=16.0)
    sources = {"frames": ["long.npy", "short.npy"], "state": "rest.npz", "rate": "rest.npz"}
    shapes = [[array.shape for array in batch.values()] for batch in data.load(sources, mod)]
    assert shapes == [[(6, 8), (1, 8), ()], [(2, 8), (1, 8), ()]]


def test_weights_are_not_inputs_when_params_is_given():
    np.save("a.npy", X)
    dataset = data.load("a.npy", taking(x=("n", 1, 6, 8), w=(3,)), {"w": np.ones(3)})
    assert [list(batch) for batch in dataset] == [["x"]] * 5


@pytest.mark.parametrize(
    ("source", "mod", "options", "message"),
    [
        ("a.npy", taking(x=("n", 3, 6, 8)), {}, r"a\.npy.*shape \(5, 1, 6, 8\).*'x'"),
        ("colour.npy", taking(x=("n", 1, "h", "w")), {}, "not that of samples"),
        ("a.npy", ANY_BATCH, {"image_mode": "0to1"}, "only pictures"),
        ("a.npy", ANY_BATCH, {"minibatch": 0}, "positive"),
        ("none.npy", ANY_BATCH, {}, r"none\.npy.*no samples"),
        ("two.npz", ANY_BATCH, {}, r"several.*two\.npz:train"),
        ("two.npz:trian", ANY_BATCH, {}, "did you mean 'train'"),
        ("objects.npy", ANY_BATCH, {}, r"objects\.npy.*plain numbers"),
        ("objects.npz", ANY_BATCH, {}, r"objects\.npz.*plain numbers"),
        ("cut.npy", ANY_BATCH, {}, r"cannot read .*cut\.npy"),
        ("cut.npz", ANY_BATCH, {}, r"cannot read .*cut\.npz"),
        ("huge.npy", ANY_BATCH, {}, r"cannot read .*huge\.npy"),
        ("huge.npz", ANY_BATCH, {}, r"cannot read .*huge\.npz"),
        ("a.npy", taking(x=(1,), y=(1,)), {}, "NAME=PATH"),
        ("two.npz", taking(x=(1,), y=(1,)), {}, "no array for the input 'x'"),
        ({"x": "a.npy"}, taking(x=(1,), y=(1,)), {}, "no data .* 'y'"),
        ({"z": "a.npy"}, ANY_BATCH, {}, "no input 'z'"),
        (
            {"x": "a.npy", "y": "wide.npy"},
            taking(x=(1, 6, 8), y=(1, 6, 9)),
            {},
            "'x' has 5, 'y' has 1",
        ),
        (["a.npy", "wide.npy"], taking(x=("n", 6, "w")), {"minibatch": 9}, "cannot share a batch"),
    ],
)
def test_bad_data(tmp_path, source, mod, options, message):
    np.save("a.npy", X)
    np.save("colour.npy", X.repeat(3, 1))
    np.save("none.npy", X[:0])
    np.save("wide.npy", np.zeros((1, 6, 9)))
    np.savez("two.npz", train=X, test=X)
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "two.npz").read_bytes()[:-30])
    with open("huge.npy", "wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**14, 1, 6, 8)}
        np.lib.format.write_array_header_1_0(stream, header)
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.write("huge.npy", "x.npy")
    with pytest.raises(relayq.Error, match=message):
        list(data.load(source, mod, **options))
