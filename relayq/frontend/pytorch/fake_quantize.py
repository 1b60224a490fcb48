"""Modules from quantization-aware training, frozen at the scales that they have learnt.

Their fake quantizers read flags and update buffers, which no trace can hold. Each becomes one
rounding with constant scales, which the import then keeps as it does a quantized ONNX file's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.ao.nn import qat
from torch.ao.nn.intrinsic import qat as fused

from relayq.errors import Error

aten = torch.ops.aten
Forward = Callable[[Any], Any]

# What each layer with a batch norm is, once that is folded in.
_FOLDED = {
    fused.ConvBn1d: qat.Conv1d,
    fused.ConvBn2d: qat.Conv2d,
    fused.ConvBn3d: qat.Conv3d,
    fused.ConvBnReLU1d: fused.ConvReLU1d,
    fused.ConvBnReLU2d: fused.ConvReLU2d,
    fused.ConvBnReLU3d: fused.ConvReLU3d,
    fused.LinearBn1d: qat.Linear,
}
_ROUNDINGS = (aten.fake_quantize_per_tensor_affine, aten.fake_quantize_per_channel_affine)
_LAYERS = ("conv1d", "conv2d", "conv3d", "linear")
# PyTorch's integer operators of both kinds give their result at their input's scale. The results of
# the first kind lie on it anyway.
_MOVES = """
    clone contiguous dropout feature_dropout flatten max_pool1d max_pool2d max_pool3d pad permute
    reshape select slice squeeze transpose unsqueeze view
"""
_KEEP_QPARAMS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
    clamp hardtanh mean relu relu6 upsample_bilinear2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d
"""


def is_quantizer(part: Any) -> bool:
    """One of PyTorch's or torchao's fake quantizers or observers, with its own `forward`."""
    bases = {kind.__name__ for kind in type(part).__mro__} & {"FakeQuantizeBase", "ObserverBase"}
    return bool(bases) and type(part).forward.__module__.startswith(("torch.ao.", "torchao."))


def freeze(module: Any) -> None:
    """This changes the module, so it takes a copy."""
    with torch.no_grad():
        for name, part in module.named_modules():
            if is_quantizer(part):
                part.forward = _frozen(part, name)
        for part in list(module.modules()):
            if type(part) in _FOLDED:
                _fold_batch_norm(part)
            _round_weight(part)


def _frozen(part: Any, name: str) -> Forward:
    if not getattr(part, "fake_quant_enabled", False):  # it only watches
        return lambda x: x
    observer = part.activation_post_process
    observing = getattr(part, "static_enabled", part.observer_enabled)
    is_fused = hasattr(part, "is_symmetric_quant")  # it takes its scale from its observer, always
    is_unset = not hasattr(observer, "scale") and bool((part.scale == 1).all())
    if observing and getattr(observer, "is_dynamic", False):
        return _refusal(
            f"{name!r} finds a new scale in each call, so it has learnt none: import the float "
            "module, and relayq.quantize chooses where scales are found at run time"
        )
    if (is_fused or (observing and is_unset)) and not _has_observed(observer):
        return _refusal(f"{name!r} has no scale yet: train the module, or run it on some data")
    if is_fused:
        part.disable_observer()
        part.forward(torch.zeros([1] * max(part.ch_axis, 0) + [observer.min_val.numel(), 1]))
    by_channel = "per_channel" in str(part.qscheme)
    # Only the learnable kind has an `eps`. Its parameters are whatever training left.
    is_learnable = hasattr(part, "eps")
    scale, zero_point = part.scale.detach().float(), part.zero_point.detach()
    bounds = part.quant_min, part.quant_max
    if is_learnable:
        scale = scale.clamp(min=float(part.eps))
        zero_point = (
            (zero_point * ("symmetric" not in str(part.qscheme))).round().clamp(*bounds).int()
        )
    if not by_channel:
        qparams = float(scale), int(zero_point), *bounds
        return lambda x: torch.fake_quantize_per_tensor_affine(x, *qparams)
    axis = part.ch_axis
    return lambda x: torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, *bounds)


def _has_observed(observer: Any) -> bool:
    low = getattr(observer, "min_val", None)
    return low is None or bool(low.numel() and low.isfinite().all())


def _refusal(message: str) -> Forward:
    """A quantizer that is never called, as in a head for training, stands in nobody's way."""
    return functools.partial(_refuse, message)


def _refuse(message: str, _: Any) -> None:
    raise Error(f"the fake quantizer {message}")


def _fold_batch_norm(layer: Any) -> None:
    """Training rounds the folded weights, and then undoes the fold for the batch norm to redo."""
    norm = layer.bn
    factor = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    bias = (0 if layer.bias is None else layer.bias) - norm.running_mean
    layer.weight = torch.nn.Parameter(
        layer.weight * factor.view(-1, *[1] * (layer.weight.ndim - 1))
    )
    layer.bias = torch.nn.Parameter(bias * factor + norm.bias)
    layer.__class__ = _FOLDED[type(layer)]
    del layer.bn


def _round_weight(layer: Any) -> None:
    """A channel's largest weight lies midway between two codes. PyTorch's arithmetic must pick."""
    rounding = getattr(layer, "weight_fake_quant", None)
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if rounding is None or weight is None or not is_quantizer(rounding):
        return
    if not isinstance(rounding.forward, functools.partial):
        layer.weight = torch.nn.Parameter(rounding(weight))


def round_layer_inputs(program: Any) -> None:
    """Eager training leaves out the rounding after a pool, which the converted module does.

    Without it, the next layer's input would not be codes, and the layer would stay float.
    """
    graph = program.graph
    for layer in [node for node in graph.nodes if _name(node) in _LAYERS]:
        source, weight = layer.args[:2]
        is_rounded = True
        while _name(source) in (*_MOVES.split(), *_KEEP_QPARAMS.split()):
            is_rounded &= _name(source) in _MOVES.split()
            source = source.args[0]
        is_fixed = source.target is aten.fake_quantize_per_tensor_affine.default
        if (
            is_fixed
            and not is_rounded
            and getattr(weight.target, "overloadpacket", None) in _ROUNDINGS
        ):
            data = layer.args[0]
            with graph.inserting_before(layer):
                rounded = graph.call_function(source.target, (data, *source.args[1:]))
            rounded.meta = {**source.meta, "val": data.meta["val"]}
            layer.update_arg(0, rounded)
            program.graph_module.recompile()


def _name(node: Any) -> str:
    """An operator's, without the mark of one that works in place."""
    packet = getattr(node.target, "overloadpacket", None)
    return str(packet.__name__).rstrip("_") if packet else ""
