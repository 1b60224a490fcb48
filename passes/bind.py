"""Turn the inputs that hold weights into constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.ir import (
    CONST,
    Array,
    Function,
    IRModule,
    Node,
    const,
    dims,
    map_functions,
    require_module,
    substitute,
    transform,
)
from relayq.runtime.feeds import as_array


class BindParams:
    """Replace each input that `params` names by a constant copy of its array.

    Other names are ignored, as in Relay, so a module whose weights are bound takes them again.
    """

    def __init__(self, params: Mapping[str, Any] | None) -> None:
        if params is not None and not isinstance(params, Mapping):
            raise Error(f"params must map names to arrays, but is a {type(params).__name__}")
        self.params = params or {}

    def __call__(self, mod: IRModule) -> IRModule:
        return require_module(mod).map_main(self._bound)

    def _bound(self, main: Function) -> Function:
        inputs = {param.label: param for param in main.params}
        constants = {
            param: self._constant(param, _checked(param, self.params[name])).replace(
                name=param.name
            )
            for name, param in inputs.items()
            if name in self.params
        }
        if not constants:
            return main
        free = [param for param in main.params if param not in constants]
        outputs = substitute(main.outputs, constants)
        return Function(free, outputs, main.output_names, main.conditions)

    def _constant(self, param: Node, array: Array) -> Node:
        return const(array, param.dtype)


class BorrowParams(BindParams):
    """Bind without copying, for work that is over before the caller can change an array.

    A module that outlives that work must pass through `detached`.
    """

    def __init__(self, params: Mapping[str, Any] | None) -> None:
        super().__init__(params)
        self._borrowed: dict[int, Array] = {}

    def _constant(self, param: Node, array: Array) -> Node:
        if not (array.dtype == param.dtype and array.flags.c_contiguous and array.flags.aligned):
            return const(array, param.dtype)
        view = array.view()
        view.flags.writeable = False
        self._borrowed[id(_owner(view))] = _owner(view)
        return CONST(value=view)

    def detached(self, mod: IRModule) -> IRModule:
        """With a copy of whatever is still borrowed."""

        def visit(old: Node, inputs: Sequence[Node]) -> Node:
            if old.is_const and id(_owner(old.value)) in self._borrowed:
                return old.replace(attrs=const(old.value).attrs)
            return map_functions(old.with_inputs(inputs), lambda body: transform(body, visit))

        return mod.map_main(lambda function: transform(function, visit))


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _checked(param: Node, value: Any) -> Array:
    array = as_array(value)
    fits = array.ndim == param.rank and all(map(dims.may_equal, array.shape, param.shape))
    if not fits or not np.can_cast(array.dtype, param.dtype, "same_kind"):
        raise Error(
            f"params[{param.name!r}] is {array.dtype} of shape {array.shape}, "
            f"but the model takes {param.type}"
        )
    return array
