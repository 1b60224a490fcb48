"""Modules from quantization-aware training, and PT2E's graphs, keep their scales."""

import copy
import importlib

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support import sqnr_db
from support.torch_models import Forward, nn, torch

quantization = importlib.import_module("torch.ao.quantization")
quantize_fx = importlib.import_module("torch.ao.quantization.quantize_fx")
learnable = importlib.import_module("torch.ao.quantization._learnable_fake_quantize")
importlib.import_module("torch.ao.quantization.fx._decomposed")  # PT2E's operators

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")

X86 = quantization.get_default_qat_qconfig
SIGNED = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}


def pictures(count=8):
    return torch.randn(count, 3, 6, 6) + torch.randn(count, 3, 1, 1)


def network(pool=nn.MaxPool2d):
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), pool(4), nn.Flatten()
    head = nn.Linear(8, 16), nn.BatchNorm1d(16), quantization.DeQuantStub()
    return nn.Sequential(quantization.QuantStub(), *features, *head)


def prepared(qconfig, pool=nn.MaxPool2d):
    net = quantization.fuse_modules_qat(network(pool), [["1", "2", "3"], ["6", "7"]])
    net.qconfig = qconfig
    return quantization.prepare_qat(net)


def trained(net):
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for _ in range(6):
        optimizer.zero_grad()
        net(pictures()).square().mean().backward()
        optimizer.step()
    return net


def four_bits():
    weight = quantization.FakeQuantize.with_args(quant_min=-8, quant_max=7, **SIGNED)
    activation = quantization.FakeQuantize.with_args(quant_min=0, quant_max=15)
    return prepared(quantization.QConfig(activation, weight))


def with_learnt_scales():
    kind, observer = learnable._LearnableFakeQuantize, quantization.MovingAverageMinMaxObserver
    weight = kind.with_args(observer=observer, quant_min=-127, quant_max=127, **SIGNED)
    net = trained(prepared(quantization.QConfig(kind.with_args(observer=observer), weight)))
    for part in net.modules():
        if isinstance(part, kind):
            part.enable_param_learning()
    return net


def by_fx():
    mapping = quantization.get_default_qat_qconfig_mapping("x86")
    return quantize_fx.prepare_qat_fx(network()[1:-1], mapping, (pictures(),))


def frozen(net):
    net = copy.deepcopy(net).eval()
    for part in net.modules():
        if isinstance(part, quantization.FakeQuantizeBase):
            part.disable_observer()
    return net


def assert_same_codes(mod, net, step):
    """A sum that lies at a tie may round the other way, and no more than that."""
    x = pictures(64)
    error = np.abs(relayq.build(mod, target="reference")(x) - net(x).detach().numpy())
    assert np.mean(error > step / 2) < 0.03


def quantizers(net):
    return [part for part in net.modules() if isinstance(part, quantization.FakeQuantizeBase)]


@pytest.mark.parametrize("make", [lambda: prepared(X86()), four_bits, with_learnt_scales, by_fx])
def test_a_module_in_training_keeps_its_scales_and_is_not_changed(make):
    net = trained(make())
    state, text = copy.deepcopy(net.state_dict()), repr(net)
    mod, params = from_pytorch(net, pictures())
    assert net.training and repr(net) == text
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)

    qmod = relayq.quantize(mod, params, [pictures()])
    first, last = relayq.layers(qmod)
    assert [(x.name, x.precision) for x in (first, last)] == [("1", "int8"), ("6", "int8")]
    activations = [x for x in quantizers(net) if x.dtype == torch.quint8]
    qparams = activations[0].scale.item(), round(activations[0].zero_point.item())
    assert (first.input_scale, first.input_zero_point) == qparams
    for layer in first, last:
        learnt = net.get_submodule(layer.name).weight_fake_quant.scale.detach()
        np.testing.assert_array_equal(np.ravel(layer.weight_scale), learnt)
    assert_same_codes(qmod, frozen(net), activations[-1].scale.item())


def test_an_average_is_rounded_as_in_the_converted_module():
    net = frozen(trained(prepared(X86(), nn.AvgPool2d)))
    mod, _ = from_pytorch(net, pictures())
    assert [layer.precision for layer in relayq.layers(mod)] == ["int8", "int8"]
    net[4].register_forward_hook(lambda _, x, y: net[1].activation_post_process(y))
    assert_same_codes(mod, net, net[6].activation_post_process.scale.item())


def test_quantizers_that_only_observe_leave_the_module_float():
    net, x = trained(prepared(X86())).apply(quantization.disable_fake_quant), pictures()
    model = relayq.build(*from_pytorch(net, x), target="reference")
    assert sqnr_db(frozen(net)(x).detach().numpy(), model(x)) > 100


def test_a_quantizer_with_no_scale_to_keep_is_named():
    with pytest.raises(relayq.Error, match=r"'0\.activation_post_process' has no scale yet"):
        from_pytorch(prepared(X86()), pictures(), dynamic_shapes={})
    dynamic = quantization.default_dynamic_fake_quant()
    dynamic(pictures())
    with pytest.raises(relayq.Error, match="'0' finds a new scale in each call"):
        from_pytorch(nn.Sequential(dynamic), pictures(), dynamic_shapes={})


def test_a_table_with_float_zero_points_and_a_quantizer_of_ones_own():
    table = nn.Embedding(9, 8)
    table.qconfig = quantization.default_embedding_qat_qconfig
    net = Forward(
        lambda m, x: torch._fake_quantize_learnable_per_channel_affine(
            torch._fake_quantize_learnable_per_tensor_affine(
                m.table(x), m.scale, m.zero_point, -32, 31
            ),
            m.scales,
            m.zero_point.repeat(8),
            1,
            0,
            15,
        ),
        scales=nn.Parameter(torch.rand(8) + 0.1),
        table=torch.ao.nn.qat.Embedding.from_float(table),
        scale=nn.Parameter(torch.tensor([0.07])),
        zero_point=nn.Parameter(torch.tensor([2.7])),
    )
    want = net(ids := torch.arange(9)).detach()
    got = relayq.build(*from_pytorch(net, ids[:4]), target="reference")(ids)
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_graph_from_pt2e_runs_on_its_own_scales():
    """Written as `convert_pt2e` leaves it, which is torchao's."""
    steps, scales = torch.ops.quantized_decomposed, torch.rand(8) / 500 + 1e-3
    codes = torch.randint(-127, 128, (8, 3, 3, 3), dtype=torch.int8)

    def rounded(x, *qparams):
        qparams = *qparams, 0, 255, torch.uint8
        return steps.dequantize_per_tensor(steps.quantize_per_tensor(x, *qparams), *qparams)

    def forward(_, x):
        qparams = scales, torch.zeros(8, dtype=torch.int64), 0, -127, 127, torch.int8
        weight = steps.dequantize_per_channel(codes, *qparams)
        return rounded(nn.functional.conv2d(rounded(x, 0.03125, 128), weight).relu(), 0.02, 0)

    net = Forward(forward)
    mod, _ = from_pytorch(torch.export.export(net, (pictures(64),)))
    (layer,) = relayq.layers(mod)
    assert (layer.precision, layer.input_scale, layer.input_zero_point) == ("int8", 0.03125, 128)
    np.testing.assert_array_equal(layer.weight_scale, scales)
    assert_same_codes(mod, net, 0.02)
