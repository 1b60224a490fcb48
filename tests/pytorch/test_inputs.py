"""Example inputs, dynamic sizes and datasets."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support.torch_models import Forward, assert_matches, function, input_shapes, nn, torch

Dim, DataLoader = torch.export.Dim, torch.utils.data.DataLoader
SEQUENCES = ({0: "batch", 1: "sequence"},)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x, shift=None, gate=None, *, scale=1.0, **more):
        return self.fc(x) * gate * scale - more.get("offset", 0)


@pytest.mark.parametrize(
    "spell",
    [
        lambda x, gate: (x, None, gate),
        lambda x, gate: (x, {"gate": gate}),
        lambda x, gate: {"gate": gate, "x": x},
        lambda x, gate: [x.numpy(), None, gate.numpy()],
        lambda x, gate: (x, None, x),
    ],
)
def test_every_spelling_of_a_call_gives_the_inputs_in_the_order_of_forward(spell):
    module = Gated()
    imported = from_pytorch(module, spell(torch.randn(1, 16), torch.randn(1, 16)))
    assert list(input_shapes(imported).items()) == [("x", ("batch", 16)), ("gate", ("batch", 16))]
    assert_matches(imported, module, torch.randn(3, 16), gate=torch.randn(3, 16))


def test_other_arguments_are_fixed_and_an_input_with_no_batch_stays_so():
    module, feed = Gated(), {"gate": torch.randn(16), "offset": torch.randn(())}
    imported = from_pytorch(module, (torch.randn(2, 16), {"scale": 3.0, **feed}))
    assert input_shapes(imported) == {"x": ("batch", 16), "gate": (16,), "offset": ()}
    assert_matches(imported, lambda **kw: module(**kw, scale=3.0), x=torch.randn(5, 16), **feed)


def test_tensors_inside_an_argument_are_inputs():
    module = function(lambda x: x["image"] - x["state"][0] * x["state"][1])
    a, b, c = torch.randn(3, 2, 4)
    shapes = {"x": {"image": {1: "n"}, "state": [{1: "n"}, {1: "n"}]}}
    imported = from_pytorch(module, {"image": a, "state": (b, c)}, dynamic_shapes=shapes)
    assert input_shapes(imported) == dict.fromkeys(["image", "state.0", "state.1"], (2, "n"))
    assert_matches(imported, lambda a, b, c: a - b * c, *torch.randn(3, 2, 7))


@pytest.mark.parametrize(
    ("dynamic_shapes", "shape"),
    [
        ({}, (1, 5, 4)),
        ({"x": {-2: "time"}}, (1, "time", 4)),
        (((Dim("n"), Dim("t", min=2, max=64), None),), ("n", "t", 4)),
        ({"x": [Dim.DYNAMIC, Dim.AUTO, Dim.AUTO]}, ("batch", "x_1", 4)),
    ],
)
def test_dynamic_shapes_are_spelled_as_for_torch_export_or_by_name(dynamic_shapes, shape):
    module = Forward(lambda m, x: m.fc(x), fc=nn.Linear(4, 2))
    imported = from_pytorch(module, torch.randn(1, 5, 4), dynamic_shapes=dynamic_shapes)
    assert input_shapes(imported) == {"x": shape}


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * 2 if x.shape[0] > 8 else x + 1,
        lambda x: x * 2 if x.shape[0] == 1 else x + 1,
        lambda x: x * 2 if x.shape[0] % 2 else x + 1,
        lambda x: x.reshape(len(x), -1),
    ],
)
def test_the_batch_is_fixed_where_the_trace_would_not_hold_for_others(body):
    x = torch.randn(4, 3)
    imported = from_pytorch(function(body), x)
    assert input_shapes(imported) == {"x": (4, 3)}
    assert_matches(imported, body, x)


def test_a_batch_of_one_that_the_module_fixes_stays_one():
    module, x = function(lambda x: x.reshape(len(x), -1)), torch.randn(1, 3)
    assert_matches(from_pytorch(module, x), module, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(6, 8, 2, bias=False, dropout=0.5),
        lambda: nn.GRU(6, 8, 2, batch_first=True, bidirectional=True),
        lambda: nn.RNN(6, 8, 2, batch_first=True, bidirectional=True),
        lambda: nn.RNN(6, 8, nonlinearity="relu", bias=False),
        lambda: Forward(lambda m, x: m.lstm(x)[0].reshape(-1, 4), lstm=nn.LSTM(6, 8)),
    ],
)
def test_recurrent_layers_stay_whole_and_take_any_length(make):
    module = make().eval()
    imported = from_pytorch(module, torch.randn(2, 5, 6), dynamic_shapes=SEQUENCES)
    assert len(relayq.layers(imported[0])) == getattr(module, "num_layers", 1)
    assert_matches(imported, module, torch.randn(3, 9, 6))
    assert_matches(imported, module, torch.randn(1, 1, 6))


def test_a_data_loader_calibrates_as_its_arrays_would():
    x = torch.randn(20, 16)
    imported = from_pytorch(nn.Linear(16, 16), x[:1])
    loader = DataLoader(torch.utils.data.TensorDataset(x, torch.arange(20)), batch_size=8)
    expected = relayq.quantize(*imported, [part.numpy() for part in x.split(8)])
    qmod = relayq.quantize(*imported, loader)
    relayq.assert_structural_equal(qmod, expected)
    model = relayq.build(qmod, target="reference")
    np.testing.assert_array_equal(model(x.clone().requires_grad_()), model(x.numpy()))


@pytest.mark.parametrize("labelled", [lambda feed: {**feed, "labels": 1}, lambda feed: (feed, 1)])
def test_a_data_loader_of_dicts_may_carry_labels(labelled):
    samples = [{"x": torch.randn(16), "gate": torch.rand(16)} for _ in range(12)]
    plain = DataLoader(samples, batch_size=4)
    imported = from_pytorch(Gated(), next(iter(plain)))
    qmod = relayq.quantize(*imported, DataLoader(list(map(labelled, samples)), batch_size=4))
    relayq.assert_structural_equal(qmod, relayq.quantize(*imported, plain))
