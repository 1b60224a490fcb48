"""How close two sets of outputs are."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def sqnr_db(expected: ArrayLike, actual: ArrayLike) -> float:
    """Signal to noise in decibels: infinite for equal arrays, minus infinity for a stray NaN."""
    signal, result = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    if signal.shape != result.shape:
        raise ValueError(f"expected the shape {signal.shape}, not {result.shape}")
    finite = np.isfinite(signal)
    if not np.array_equal(signal[~finite], result[~finite], equal_nan=True):
        return -math.inf
    signal, result = signal[finite], result[finite]
    power, noise = float(np.square(signal).sum()), float(np.square(result - signal).sum())
    if noise == 0:
        return math.inf
    return 10 * math.log10(power / noise) if power > 0 and math.isfinite(noise) else -math.inf


def worst_sqnr_db(expected: Sequence[ArrayLike], actual: Sequence[ArrayLike]) -> float:
    """Each output is scored apart, so that a large one cannot hide the ruin of a small one."""
    return min(sqnr_db(*pair) for pair in zip(expected, actual, strict=True))


def kl_divergence(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """Of two sets of logits: the mean over tokens, in nats."""

    def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
        shifted = (logits - logits.max(-1, keepdims=True)).astype(np.float64)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def percent_in_class(logits: NDArray[Any], classes: ArrayLike) -> float:
    return 100 * float(np.mean(logits.argmax(-1) == classes))


def percent_in_int8(layers: Sequence[Any]) -> float:
    """The share of multiply-adds that integer kernels do, from the rows of `relayq.layers`."""
    integer = sum(layer.macs for layer in layers if layer.is_integer)
    return float(100 * integer / sum(layer.macs for layer in layers))
