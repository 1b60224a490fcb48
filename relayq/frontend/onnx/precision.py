"""The element types that a model computes in. `narrowing.py` decides for float64."""

import numpy as np

from relayq.ir import Array


def computed_dtype(declared: str) -> str:
    return "float32" if declared == "float16" else declared


def computed_array(value: Array) -> Array:
    return value.astype(np.float32) if value.dtype == np.float16 else value
