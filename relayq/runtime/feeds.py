"""Checking and converting the arrays that users pass, for inference and calibration alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import Error, listed, suggest
from relayq.host.limits import require_memory
from relayq.ir import Array, Function, Node, Shape, Symbolic
from relayq.runtime.device_arrays import DeviceArray
from relayq.runtime.shapes import ShapeBinder, fits


class Signature:
    """A function's inputs, as a user meets them."""

    def __init__(self, function: Function, *, takes_device_arrays: bool = False) -> None:
        self._convert = _convert_unless_on_device if takes_device_arrays else _convert
        self._params = function.params
        self.names = tuple(param.label for param in function.params)
        self._dtypes = [np.dtype(param.dtype) for param in function.params]
        self._binder = ShapeBinder([param.tensor for param in function.params])
        self._last_checked: list[tuple[int, ...]] | None = None

    def arrays(self, feed: Mapping[str, Any]) -> list[Array]:
        """The feed's values in input order: contiguous, of the right types and valid shapes."""
        if not isinstance(feed, Mapping):
            kind = type(feed).__name__
            raise Error(f"a feed is a dict of the inputs {listed(self.names)}, not a {kind}")
        if len(feed) != len(self.names) or not all(name in feed for name in self.names):
            raise self._naming_error(feed)
        return self.ordered([feed[name] for name in self.names])

    def ordered(self, values: Sequence[Any]) -> list[Array]:
        """The same, for values given in input order."""
        if len(values) > len(self.names):
            raise Error(f"{len(values)} inputs were given; the model takes {listed(self.names)}")
        if len(values) < len(self.names):
            raise self._naming_error(dict(zip(self.names, values, strict=False)))
        arrays = list(map(self._convert, values, self.names, self._dtypes))
        shapes = [array.shape for array in arrays]
        if shapes != self._last_checked and self._binder.plain_sizes(shapes) is None:
            arrays = list(map(_with_batch_axis, arrays, self._params))
            shapes = [array.shape for array in arrays]
            self._check_shapes(shapes)
        self._last_checked = shapes
        return arrays

    def mixed(self, values: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        """The same, for leading values in input order and the others by name."""
        feed = dict(zip(self.names, values, strict=False))
        if twice := [name for name in named if name in feed]:
            raise Error(f"the input {listed(twice)} was given both by position and by name")
        return self.arrays({**feed, **named})

    def _expected(self, shapes: Sequence[tuple[int, ...]]) -> list[Shape]:
        """The shapes that these must fit."""
        return [param.shape for param in self._params]

    def _naming_error(self, feed: Mapping[str, Any]) -> Error:
        for name in feed:
            if name not in self.names:
                hint = suggest(name, self.names)
                return Error(
                    f"there is no input {name!r}; the model has {listed(self.names)}{hint}"
                )
        missing = [param for param in self._params if param.label not in feed]
        hint = "; if they are weights, pass `params` with the module" if len(missing) > 1 else ""
        described = listed([param.label for param in missing])
        return Error(f"no value was given for the input {described}{hint}")

    def _check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        expected = self._expected(shapes)
        sizes: dict[str, int] = {}
        owners: dict[str, str] = {}
        for param, wanted, shape in zip(self._params, expected, shapes, strict=True):
            if not fits(shape, wanted):
                raise shape_error(param, shape)
            for dim, size in zip(wanted, shape, strict=True):
                if isinstance(dim, Symbolic) and dim.name is not None:
                    owner = owners.setdefault(dim.name, param.label)
                    if sizes.setdefault(dim.name, size) != size:
                        raise Error(
                            f"input {param.label!r} has shape {shape}, so {dim} is {size}, "
                            f"but input {owner!r} makes it {sizes[dim.name]}"
                        )


def as_array(value: Any) -> Array:
    """Anything that NumPy or DLPack can read."""
    if hasattr(value, "asnumpy"):  # MXNet's NDArray has neither protocol
        return np.asarray(value.asnumpy())
    if hasattr(value, "detach"):  # a PyTorch tensor that tracks gradients refuses both
        value = value.detach()
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _convert(value: Any, name: str, dtype: np.dtype[Any]) -> Array:
    if type(value) is np.ndarray and value.dtype == dtype and value.flags.carray:
        return value
    if isinstance(value, Mapping):
        raise Error(f"input {name!r} was given a dict: pass a whole feed to model.run(feed)")
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as problem:
        raise Error(f"input {name!r} cannot be read as an array: {problem}") from None
    # Integers for a float input are most often pixels that nobody scaled. A list has no type.
    kinds = {"f": "fiu" if isinstance(value, list | int) else "f"}.get(dtype.kind, "iub")
    is_bfloat16 = dtype.kind == "f" and array.dtype.name == "bfloat16"  # which has no kind
    if array.dtype.kind not in kinds and not is_bfloat16:
        raise Error(
            f"input {name!r} has the type {array.dtype} but the model takes {dtype}; "
            f"if its values are what the model expects, convert it with .astype({dtype.name!r})"
        )
    require_memory(array.size * dtype.itemsize, f"input {name!r}")
    converted = np.require(array, dtype, ["C", "A"])
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(converted, array):
        raise Error(f"input {name!r} has values that do not fit the model's type, {dtype}")
    return converted


def _convert_unless_on_device(value: Any, name: str, dtype: np.dtype[Any]) -> Any:
    on_device = DeviceArray.of(value, name, dtype)
    return _convert(value, name, dtype) if on_device is None else on_device


def _with_batch_axis(array: Array, param: Node) -> Array:
    """One sample as a batch of one, where no other axis can be the missing one."""
    shape, wanted = array.shape, param.shape
    if not shape or len(shape) != len(wanted) - 1 or not isinstance(array, np.ndarray):
        return array
    first, *others = (fits((*shape[:n], 1, *shape[n:]), wanted) for n in range(len(wanted)))
    is_batch = wanted[0] == 1 or "batch" in str(wanted[0]).lower()
    return array[None] if first and (is_batch or not any(others)) else array


def shape_error(param: Node, shape: tuple[int, ...], hint: str = "") -> Error:
    wanted = param.shape
    hint = hint or _layout_hint(shape, wanted)
    return Error(f"input {param.label!r} has shape {shape} but the model takes {wanted}{hint}")


def _layout_hint(shape: tuple[int, ...], wanted: Shape) -> str:
    if fits(shape, wanted[1:]):
        return "; if it lacks the batch axis, use x[None]"
    if len(shape) == 3 and fits((shape[2], *shape[:2]), wanted[1:]):
        return "; it looks like HWC: use x.transpose(2, 0, 1)[None]"
    if len(shape) == 4 and fits((shape[3], *shape[1:3]), wanted[1:]):
        return "; it looks like NHWC: use x.transpose(0, 3, 1, 2)"
    return ""
