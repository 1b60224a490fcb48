"""Whatever is wrong with a checkpoint or a call is an error that names it."""

import json
import random
import struct
import sys

import numpy as np
import pytest

import relayq
from relayq.frontend import from_mxnet
from relayq.frontend.mxnet.arrays import read_arrays
from relayq.frontend.mxnet.registry import CONVERTERS
from support.mxnet_models import (
    ARRAY_LAYOUTS,
    SPELLINGS,
    params_bytes,
    small_network,
    write_checkpoint,
)

SHAPE = {"data": (1, 3, 4, 4)}
LAYERS, WEIGHTS = small_network()


@pytest.fixture
def symbol(tmp_path):
    return write_checkpoint(tmp_path, LAYERS, WEIGHTS)


def test_all_unsupported_operators_are_listed_at_once(tmp_path):
    layers = [
        ("Correlation", "a", ["data"], {}),
        ("Correlation", "b", ["a"], {}),
        ("Custom", "c", ["b"], {"op_type": "proposal"}),
        ("ROIPooling", "only_for_the_label", ["label"], {}),
        ("SoftmaxOutput", "prob", ["c", "only_for_the_label"], {}),
    ]
    listed = r"operators: Correlation \(2x\), Custom\[proposal\] \(1x\)\. "
    with pytest.raises(relayq.Error, match=listed):
        from_mxnet(write_checkpoint(tmp_path, layers), SHAPE)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("relu", {"leak": 0.1}, "the attribute leak=0.1 is not supported"),
        ("Activation", {"act_type": "mish"}, "'mish' is not supported"),
        ("Activation", {}, "act_type"),
        ("Dropout", {"mode": "always"}, "at random"),
        ("Pooling", {"kernel": "(2, x)"}, "kernel cannot be"),
        ("Pooling", {"kernel": (2, 2), "global_pool": "maybe"}, "global_pool cannot be"),
        ("Reshape", {"shape": (7, -1)}, "48 elements do not fill"),
    ],
)
def test_a_node_that_cannot_be_imported_is_named(tmp_path, op, attrs, message):
    with pytest.raises(relayq.Error, match=f"the {op} node 'odd': .*{message}"):
        from_mxnet(write_checkpoint(tmp_path, [(op, "odd", ["data"], attrs)]), SHAPE)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_missing_parameter_is_named(symbol, name):
    others = {key: value for key, value in WEIGHTS.items() if key != name}
    with pytest.raises(relayq.Error, match=f"lack '{name}'; check that they belong"):
        from_mxnet(symbol, SHAPE, arg_params=others)


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("change", [lambda w: w[:1], lambda w: w.repeat(2, -1)])
def test_a_parameter_of_another_shape_is_named(symbol, name, change):
    with pytest.raises(relayq.Error, match=f"'{name}' of float32.*belong to this symbol"):
        from_mxnet(symbol, SHAPE, arg_params=WEIGHTS | {name: change(WEIGHTS[name])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (1, 3, 4, 4)}, "`shape` is a dict"),
        ({"shape": {"dta": (1, 3, 4, 4)}}, "did you mean 'data'"),
        ({"shape": {"data": (1, 3.5)}}, "the shape of 'data' must be"),
        ({"shape": {"data": "nchw"}}, "the shape of 'data' must be"),
        ({"shape": {"data": (1, 4, 4, 3)}}, "Convolution node 'conv'.*check `shape`"),
        ({"dtype": {"image": "uint8"}}, "`dtype` names 'image'"),
        ({"dtype": "complex64"}, "complex64"),
        ({"arg_params": {}}, "lack 'conv_weight', .* and 2 more; pass them"),
        ({"arg_params": {"features.0.weight": np.ones(1)}}, "block.export"),
        ({"arg_params": WEIGHTS | {"conv_bias": "text"}}, "the parameter 'conv_bias'"),
        ({"arg_params": [np.ones(1)]}, "a dict of arrays"),
        ({"arg_params": "absent.params"}, "'absent.params': No such file"),
    ],
)
def test_bad_arguments(symbol, arguments, message):
    with pytest.raises(relayq.Error, match=message):
        from_mxnet(symbol, **arguments)


def test_an_input_of_unknown_shape_asks_for_one(tmp_path):
    with pytest.raises(relayq.Error, match=r"pass shape=\{'data'"):
        from_mxnet(write_checkpoint(tmp_path, [("relu", "relu", ["data"], {})]))


def test_files_in_the_wrong_place(symbol):
    params = symbol.with_name("model-0000.params")
    with pytest.raises(relayq.Error, match=r"give the -symbol\.json file"):
        from_mxnet(params)
    with pytest.raises(relayq.Error, match=r"does not start as a \.params file does"):
        from_mxnet(symbol, arg_params=symbol)
    symbol.with_name("model-0001.params").write_bytes(params.read_bytes())
    with pytest.raises(relayq.Error, match=r"several checkpoints.*model-0001"):
        from_mxnet(symbol)


GOOD = params_bytes(WEIGHTS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD[:100], "truncated.*array 1 of 7"),
        (GOOD + b"\0", "1 stray bytes"),
        (GOOD[:16] + struct.pack("<Q", 2**62) + GOOD[24:], "array 8 of"),
        (GOOD[:28] + struct.pack("<i", 1) + GOOD[32:], "not dense"),
        (GOOD[:36] + struct.pack("<q", 2**60) + GOOD[44:], "truncated"),
        (GOOD[:36] + struct.pack("<2q", 2**62, 0) + GOOD[52:], "impossible shape"),
        (params_bytes(list(WEIGHTS.values())), "no names"),
        (GOOD.replace(b"conv_bias", b"norm_beta"), "the same name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_parameter_file_is_named(symbol, data, message):
    symbol.with_name("model-0000.params").write_bytes(data)
    with pytest.raises(relayq.Error, match=rf"model-0000\.params'.*{message}"):
        from_mxnet(symbol, SHAPE)


def test_without_mxnet_an_object_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxnet.gluon", None)
    with pytest.raises(relayq.Error, match=r"pip install 'relayq\[mxnet\]'"):
        from_mxnet(object())


@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_every_truncation_of_a_parameter_file_is_refused(layout):
    data = params_bytes(WEIGHTS, layout)
    for length in range(len(data)):
        with pytest.raises(relayq.Error, match="truncated"):
            read_arrays(data[:length])


def is_refused(*arguments):
    """Any other exception fails the test."""
    try:
        from_mxnet(*arguments)
    except relayq.Error:
        return True
    return False


@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_fuzzed_parameter_files(symbol, layout):
    rng, data, refused = random.Random(layout), params_bytes(WEIGHTS, layout), []
    for _ in range(250):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, patch = rng.randrange(len(data)), rng.choice([b"\0", b"\xff" * 4, rng.randbytes(1)])
            damaged[at : at + len(patch)] = patch
        symbol.with_name("model-0000.params").write_bytes(damaged)
        refused.append(is_refused(symbol, SHAPE))
    assert 0 < sum(refused) < len(refused)  # damage to the values alone cannot be seen


ODD_VALUES = [None, -1, 0, 1, 99, 1.5, True, [], {}, [[0]], "", "null", "None", "-1", "0", "nan"]
ODD_VALUES += ["()", "(0,0)", "(-1, 2)", "(1,1,1,1)", "(99999999999,1)", "1e999", "True", "data"]


def places(value):
    """Each container in a document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_fuzzed_symbols(tmp_path, spelling):
    path = write_checkpoint(tmp_path, LAYERS, WEIGHTS, spelling)
    rng, text, refused = random.Random(spelling), path.read_text(), []
    for _ in range(500):
        document = json.loads(text)
        container, key = rng.choice(list(places(document)))
        container[key] = rng.choice(list(CONVERTERS) if key == "op" else ODD_VALUES)
        if rng.random() < 0.2:
            del container[key]
        path.write_text(json.dumps(document))
        refused.append(is_refused(path, rng.choice([SHAPE, None])))
    assert 0 < sum(refused) < len(refused)


@pytest.mark.parametrize(
    "text", [b"", b"[]", b'{"nodes": [', b"\xff\xfe\xfd", b"[" * 100_000], ids=len
)
def test_what_is_no_symbol_is_named(symbol, text):
    symbol.write_bytes(text)
    with pytest.raises(relayq.Error, match=r"symbol file '.*model-symbol\.json'"):
        from_mxnet(symbol, SHAPE)


def test_weights_that_git_lfs_has_not_fetched_are_named_as_such(symbol):
    symbol.with_name("model-0000.params").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(relayq.Error, match=r"model-0000\.params' is a Git LFS pointer"):
        from_mxnet(symbol)
