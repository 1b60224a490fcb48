"""Functions and modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from relayq.errors import Error, suggest
from relayq.ir.conditions import Condition
from relayq.ir.lazy import cached_property
from relayq.ir.node import VAR, Attrs, Node, freeze
from relayq.ir.types import TensorType, require

# The module attribute with a function that computes what `main` does, in another way.
FALLBACK = "fallback"
# The one with pairs of names: an output of `main`, and the input that it feeds in the next call.
STATE = "state"


def walk(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` need, inputs first, leaving out those in or behind `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    unvisited = [iter(roots)]  # of the roots, and of the inputs of each node on the path
    while True:
        for node in unvisited[-1]:
            if node not in seen and node not in stop:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(node.inputs))
                break
        else:
            if not path:
                return order
            unvisited.pop()
            order.append(path.pop())


def _as_nodes(values: Node | Iterable[Node]) -> tuple[Node, ...]:
    nodes = tuple(values) if isinstance(values, Iterable) else (values,)
    for node in nodes:
        require(isinstance(node, Node), f"a function is made of nodes, not {type(node).__name__}")
        _ = node.type  # a variable that has no shape yet says so here
    return nodes


def free_vars(body: Node | Sequence[Node]) -> list[Node]:
    """The variables that an expression reads, in order of first use."""
    return [node for node in walk(_as_nodes(body)) if node.op is VAR]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Function:
    """A closed graph. It is what its outputs need, so dead code cannot exist in it."""

    params: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Kept apart from the nodes' names: rewriting may merge an output with another tensor.
    output_names: tuple[str, ...]
    # Checked each time that it runs on new sizes. No node holds them, so no rewrite meets them.
    conditions: tuple[Condition, ...]

    def __init__(
        self,
        params: Iterable[Node],
        body: Node | Sequence[Node],
        output_names: Iterable[str] | TensorType | None = None,
        conditions: Iterable[Condition] = (),
    ) -> None:
        outputs = _as_nodes(body)
        params = _as_nodes(params)
        if isinstance(output_names, TensorType):  # Relay has the result's type in this place
            found = [node.type for node in outputs]
            require(found == [output_names], f"the function gives {found}, not {output_names}")
            output_names = None
        names = _default_names(outputs) if output_names is None else tuple(output_names)
        require(len(names) == len(outputs), f"{len(outputs)} outputs have {len(names)} names")
        object.__setattr__(self, "params", params)
        object.__setattr__(self, "outputs", outputs)
        object.__setattr__(self, "output_names", names)
        open_ones = (condition for condition in conditions if not condition.always_holds)
        object.__setattr__(self, "conditions", tuple(dict.fromkeys(open_ones)))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The parameters, then every other node after its inputs."""
        return (*self.params, *walk(self.outputs, set(self.params)))

    @cached_property
    def readers(self) -> Mapping[Node, tuple[Node, ...]]:
        """For each node, the nodes that read it, once for each operand."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return {node: tuple(readers) for node, readers in found.items()}

    def uses(self) -> Counter[Node]:
        """How often each node is read; being an output counts."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    @property
    def body(self) -> Node | tuple[Node, ...]:
        """Relay's name for the output, or the tuple of several."""
        return self.outputs[0] if len(self.outputs) == 1 else self.outputs

    def with_outputs(self, outputs: Sequence[Node]) -> Function:
        if tuple(outputs) == self.outputs:
            return self
        return Function(self.params, outputs, self.output_names, self.conditions)

    def with_conditions(self, conditions: Iterable[Condition]) -> Function:
        """The same graph, with these conditions in place of its own."""
        return Function(self.params, self.outputs, self.output_names, conditions)

    def __reduce__(self) -> tuple[Any, ...]:
        """With the nodes in order, pickle has met the inputs of each, and so never goes deep."""
        fields = self.params, self.outputs, self.output_names, self.conditions
        return _restored, (self.nodes, *fields)

    def __str__(self) -> str:
        return str(IRModule({"main": self}))

    def __repr__(self) -> str:
        inputs, outputs = ([str(n.type) for n in side] for side in (self.params, self.outputs))
        return f"<function ({', '.join(inputs)}) -> {', '.join(outputs)}>"


def _restored(nodes: Sequence[Node], *fields: Any) -> Function:
    return Function(*fields)


def _default_names(outputs: Sequence[Node]) -> tuple[str, ...]:
    names = [node.name or f"output{index}" for index, node in enumerate(outputs)]
    distinct = len(set(names)) == len(names)
    return tuple(names if distinct else (f"output{index}" for index in range(len(names))))


@dataclass(frozen=True, eq=False, init=False, repr=False)
class IRModule:
    """Named functions, of which `main` is the model, and facts about the whole."""

    functions: Mapping[str, Function]
    attrs: Attrs

    def __init__(
        self, functions: Mapping[str, Function] | None = None, attrs: Attrs | None = None
    ) -> None:
        functions = {} if functions is None else functions
        if not isinstance(functions, Mapping) or not all(
            isinstance(function, Function) for function in functions.values()
        ):
            raise Error("a module maps names to functions; for one, use IRModule.from_expr")
        frozen = {key: freeze(value) for key, value in (attrs or {}).items()}
        object.__setattr__(self, "functions", MappingProxyType(dict(functions)))
        object.__setattr__(self, "attrs", MappingProxyType(frozen))

    @staticmethod
    def from_expr(expr: Function | Node | Sequence[Node]) -> IRModule:
        """A module of one function; an expression's free variables become the parameters."""
        main = expr if isinstance(expr, Function) else Function(free_vars(expr), expr)
        return IRModule({"main": main})

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            raise Error(f"the module has no function {name!r}{suggest(name, self.functions)}")
        return self.functions[name]

    def __setitem__(self, name: str, function: Function) -> None:
        raise Error("a module never changes: write mod = mod.with_main(function)")

    @property
    def main(self) -> Function:
        return self["main"]

    def with_main(self, main: Function) -> IRModule:
        """Another `main` keeps the state that it has, and no fallback: it may compute otherwise."""
        is_same = main is self.functions.get("main")
        attrs = {key: value for key, value in self.attrs.items() if is_same or key != FALLBACK}
        return IRModule({**self.functions, "main": main}, trim_state(attrs, main))

    def map_main(self, change: Callable[[Function], Function]) -> IRModule:
        """Make the same change to `main` and to its fallback."""
        mod = self.with_main(change(self.main))
        if FALLBACK not in self.attrs:
            return mod
        return mod.with_attrs(**{FALLBACK: change(self.attrs[FALLBACK])})

    def with_attrs(self, **attrs: Any) -> IRModule:
        return IRModule(self.functions, {**self.attrs, **attrs})

    def astext(self, show_meta_data: bool = True) -> str:
        """The text form. Without the data of large constants it is short, but does not parse."""
        from relayq.ir.printer import module_text  # noqa: PLC0415 - the printer needs this module

        return module_text(self, data=show_meta_data)

    def __reduce__(self) -> tuple[Any, ...]:
        return IRModule, (dict(self.functions), dict(self.attrs))

    def __str__(self) -> str:
        return self.astext()

    def __repr__(self) -> str:
        return self.astext(show_meta_data=False)


def trim_state(attrs: Attrs, main: Function) -> Attrs:
    """A module's attributes, with only the pairs of the state that `main` has both ends of."""
    if STATE not in attrs:
        return attrs
    inputs = {param.label for param in main.params}
    pairs = [(new, old) for new, old in attrs[STATE] if new in main.output_names and old in inputs]
    return {**attrs, STATE: pairs} if pairs else {k: v for k, v in attrs.items() if k != STATE}


def require_module(mod: object) -> IRModule:
    """Check the first argument of a public call."""
    if isinstance(mod, IRModule):
        return mod
    if isinstance(mod, Function):
        return IRModule.from_expr(mod)
    hint = "; a front end returns the pair (mod, params)" if isinstance(mod, tuple) else ""
    raise Error(f"expected an IRModule, not {type(mod).__name__}{hint}")
