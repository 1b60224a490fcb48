"""The MXNet front end. Only live blocks and symbols need MXNet itself."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from relayq.host import file_kinds
from relayq.ir import Array, IRModule


def from_mxnet(
    symbol: Any,
    shape: Mapping[str, Sequence[int | str | None]] | None = None,
    dtype: str | Mapping[str, str] = "float32",
    arg_params: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    aux_params: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> tuple[IRModule, dict[str, Array]]:
    """Import a Gluon block, a `Symbol` or a `-symbol.json` file as a module and its weights.

    `shape` maps input names to shapes, in which a string names a symbolic size. An input that it
    leaves out takes the shape that its first layer implies. `dtype` is the element type of all
    the inputs, or a dict of them. `arg_params` and `aux_params` are dicts of arrays or paths of
    `.params` files; by default, the one `.params` file beside a `-symbol.json` is read.
    """
    from relayq.frontend.mxnet.importer import import_model  # noqa: PLC0415 - slow to load

    with file_kinds.expecting(file_kinds.MXNET, symbol):
        return import_model(symbol, shape, dtype, arg_params, aux_params)
