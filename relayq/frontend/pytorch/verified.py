"""Which of onnxscript's translations are used, and for which arguments.

Each one here was read, and, but for torchvision's three, gave PyTorch's results in the sweep or in
`tests/pytorch`. A translation that is not here is never used, so a new release cannot add one.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

_ON_REAL = """
    __lshift__.Scalar __rshift__.Scalar _fft_r2c _local_scalar_dense _log_softmax
    _native_batch_norm_legit.no_stats _prelu_kernel _softmax _to_copy _unique2 _unsafe_index.Tensor
    _unsafe_index_put _unsafe_view _upsample_bicubic2d_aa _upsample_bilinear2d_aa abs acos acosh
    add.Scalar add.Tensor addbmm addcdiv addcmul addmm alias amax amin arange arange.start
    arange.start_step argmax argmin asin asinh atan atanh avg_pool1d avg_pool2d avg_pool3d baddbmm
    bilinear bincount bitwise_and.Scalar bitwise_and.Scalar_Tensor bitwise_and.Tensor
    bitwise_left_shift.Scalar_Tensor bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar
    bitwise_not bitwise_or.Scalar bitwise_or.Scalar_Tensor bitwise_or.Tensor
    bitwise_right_shift.Scalar_Tensor bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar
    bitwise_xor.Scalar bitwise_xor.Scalar_Tensor bitwise_xor.Tensor bmm cat ceil celu clamp
    clamp.Tensor clamp_max clamp_max.Tensor clamp_min clamp_min.Tensor clone col2im complex
    constant_pad_nd conv1d conv2d convolution copy cos cosh cross cumsum deg2rad detach div.Scalar
    div.Tensor dot einsum elu embedding embedding_renorm empty.memory_format empty_like
    empty_strided eq.Scalar eq.Tensor erf erfc exp exp2 expand fill.Scalar
    fill.Tensor flip floor floor_divide fmod.Scalar fmod.Tensor frac full full_like gather ge.Scalar
    ge.Tensor gelu glu grid_sampler grid_sampler_2d group_norm gru.input gt.Scalar gt.Tensor
    hardsigmoid hardswish hardtanh histc im2col index.Tensor index_put index_select instance_norm
    isnan layer_norm le.Scalar le.Tensor leaky_relu lerp.Scalar lerp.Tensor linalg_cross linalg_det
    linalg_vector_norm linspace log log10 log2 log_softmax.int logical_and logical_not logical_or
    logical_xor logsumexp lstm.input lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor
    masked_scatter matmul max max.dim max_pool1d max_pool1d_with_indices max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices maximum mean mean.dim min min.dim
    minimum mish mm mul.Scalar mul.Tensor mv native_dropout native_group_norm native_layer_norm
    ne.Scalar ne.Tensor neg new_empty new_empty_strided new_full new_ones new_zeros nll_loss nonzero
    ones ones_like pad permute pixel_shuffle pixel_unshuffle polar pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor prelu prod prod.dim_int rad2deg reciprocal reflection_pad1d reflection_pad2d
    reflection_pad3d relu relu6 remainder.Scalar remainder.Scalar_Tensor remainder.Tensor repeat
    repeat_interleave.Tensor replication_pad1d replication_pad2d replication_pad3d roll round
    round.decimals rsqrt scalar_tensor scatter.src scatter.value scatter_add scatter_reduce.two
    select.int select_scatter selu sigmoid sign silu sin sinc sinh slice.Tensor slice_scatter
    softmax.int softplus sort split.Tensor split_with_sizes sqrt stack stft sub.Scalar sub.Tensor
    sum sum.dim_IntList sym_size.int t tan tanh tile topk transpose.int tril triu true_divide.Tensor
    trunc type_as unbind.int unfold unique_consecutive unique_dim unsafe_split.Tensor unsqueeze
    upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d upsample_nearest1d
    upsample_nearest1d.vec upsample_nearest2d upsample_nearest2d.vec upsample_nearest3d
    upsample_nearest3d.vec upsample_trilinear3d upsample_trilinear3d.vec view view_as_complex
    where.Scalar where.ScalarOther where.ScalarSelf where.self zeros zeros_like prims::abs
    prims::acos prims::acosh prims::add prims::asin prims::asinh prims::atan prims::atanh
    prims::broadcast_in_dim prims::ceil prims::convert_element_type prims::cos prims::cosh
    prims::div prims::eq prims::erf prims::exp prims::floor prims::ge prims::gt prims::le prims::log
    prims::lt prims::mul prims::ne prims::neg prims::pow prims::remainder prims::reshape
    prims::round prims::sin prims::sinh prims::sqrt prims::sub prims::sum prims::tan prims::tanh
    prims::var prims::where quantized_decomposed::dequantize_per_channel
    quantized_decomposed::dequantize_per_tensor quantized_decomposed::quantize_per_channel
    torchvision::deform_conv2d torchvision::nms torchvision::roi_align
"""
_ON_COMPLEX = """
    _conj _fft_c2c _fft_c2r _unsafe_view abs add.Tensor cat clone div.Tensor flip mean mean.dim
    mul.Tensor neg permute reciprocal roll slice.Tensor squeeze.dim stack sub.Tensor sum
    sum.dim_IntList t transpose.int view view_as_real
"""

# Parameters that change no value: they place a tensor, or are for training or for speed.
_WITHOUT_EFFECT = re.compile(
    r"""
    .*\ (device|layout|memory_format|non_blocking|pin_memory|cudnn_enabled?|implicit)
    | .*\ (scale_grad_by_freq|sparse|sparse_grad|requires_grad)
    | aten::repeat_interleave.*\ output_size
    | aten::embedding\ padding_idx
    | aten::_native_batch_norm_legit_no_training\ momentum
    | aten::einsum\ path
    | aten::(new_)?empty_strided\ stride
    | aten::native_group_norm\ (N|C|HxW)
    | aten::stft\ return_complex
    | aten::(_unique2?|unique_dim)\ sorted
    | aten::unique_consecutive\ return_.*
    | aten::rnn_.*\ (dropout|train)
    | aten::.*upsample.*\ scales.*  # `resizing` leaves only those that the sizes imply
    | quantized_decomposed::dequantize.*\ quant_m(in|ax)
    """,
    re.VERBOSE,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(name if "::" in name else f"aten::{name}" for name in text.split())


_VERIFIED = {False: _names(_ON_REAL), True: _names(_ON_COMPLEX)}


def is_verified(name: str, on_complex: bool) -> bool:
    return name in _VERIFIED[on_complex]


def may_ignore(name: str, parameter: str) -> bool:
    return _WITHOUT_EFFECT.fullmatch(f"{name} {parameter}") is not None


Given = Mapping[str, Any]


def _mixes_complex(given: Given) -> bool:
    kinds = {torch.is_tensor(x) and x.is_complex() for x in (given["self"], given["other"])}
    return len(kinds) > 1 or isinstance(given["other"], complex)


def _mixes_masks(given: Given) -> bool:
    indices = [index for index in given["indices"] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    plain = len(masks) == len(indices) and (len(masks) == 1 or all(m.ndim == 1 for m in masks))
    return bool(masks) and not (plain and all(mask.dtype == torch.bool for mask in masks))


def _changes_type(given: Given) -> bool:
    return given["dtype"] not in (None, given["self"].dtype)


def _abbreviates(rank: int) -> Callable[[Given], bool]:
    return lambda given: any(len(given[k]) < rank for k in ("stride", "padding", "dilation"))


# The calls that a translation gets wrong though it reads all of their arguments.
_MISFITS: list[tuple[str, str, Callable[[Given], Any]]] = [
    ("add.Tensor sub.Tensor mul.Tensor div.Tensor", "of real and complex numbers", _mixes_complex),
    ("index.Tensor _unsafe_index.Tensor", "with a mask among other indices", _mixes_masks),
    ("softmax.int log_softmax.int", "with dtype", _changes_type),
    ("conv2d", "with one number for both axes", _abbreviates(2)),
    ("elu", "with input_scale", lambda given: given["input_scale"] != 1),
    ("addmm addbmm baddbmm", "with beta=0", lambda given: given["beta"] == 0),
    ("im2col", "with no batch", lambda given: given["self"].ndim == 3),
    ("native_dropout", "in training", lambda given: given["train"] is not False),
]
_MISFIT = {name: (what, test) for names, what, test in _MISFITS for name in _names(names)}


def misfit(name: str, given: Given) -> str | None:
    what, test = _MISFIT.get(name, (None, lambda _: False))
    return what if test(given) else None
