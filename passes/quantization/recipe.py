"""A recipe: the format and the methods of each layer. It is all that the passes are told."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from relayq.ir import IRModule
from relayq.ops.formats import FORMATS, Format
from relayq.passes.quantization.attributes import RECIPE
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.weights import Grouped

# Each is also the option that allows it.
SMOOTH, ROTATE, EQUALIZE = "smooth", "rotate", "equalize"
BIAS_CORRECTION, ERROR_FEEDBACK = "bias_correction", "error_feedback"


class Choice(NamedTuple):
    """For one layer, or one embedding table. Weights are integers unless the input is float."""

    input: Format
    reason: str = ""
    methods: frozenset[str] = frozenset()
    is_int4: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    layers: Mapping[str, Choice]
    options: QConfig
    # Tensors, by their keys in a profile, that stay float between layers. A layer rounds a copy.
    unrounded: frozenset[str] = frozenset()
    # Layers whose weights came with four bits keep these scales, if they are to have four.
    given_int4: Mapping[str, Grouped] = dataclasses.field(default_factory=dict, compare=False)

    def with_inputs(self, formats: Mapping[str, Format], reason: str) -> Recipe:
        changed = {
            name: self.layers[name]._replace(input=new, reason=reason)
            for name, new in formats.items()
            if new != self.layers[name].input
        }
        return dataclasses.replace(self, layers={**self.layers, **changed})

    def with_method(self, method: str, names: Iterable[str]) -> Recipe:
        """The method applies to these layers, and to no others."""
        chosen = set(names)

        def methods(name: str, own: frozenset[str]) -> frozenset[str]:
            return own | {method} if name in chosen else own - {method}

        layers = {n: c._replace(methods=methods(n, c.methods)) for n, c in self.layers.items()}
        return dataclasses.replace(self, layers=layers)

    def with_int4(self, names: Container[str]) -> Recipe:
        """These layers have weights of four bits, and no others."""
        layers = {n: choice._replace(is_int4=n in names) for n, choice in self.layers.items()}
        return dataclasses.replace(self, layers=layers)

    def with_unrounded(self, keys: Iterable[str]) -> Recipe:
        return dataclasses.replace(self, unrounded=self.unrounded.union(keys))

    def using(self, method: str) -> set[str]:
        return {name for name, choice in self.layers.items() if method in choice.methods}

    def __repr__(self) -> str:
        rows = [(ascii(name)[1:-1], choice) for name, choice in self.layers.items()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(
            f"{name:{width}}  {c.input.name:15}  {', '.join(sorted(c.methods))}".rstrip()
            for name, c in rows
        )


def with_choices(mod: IRModule, layers: Mapping[str, Choice]) -> IRModule:
    """Record them as plain data, which a saved file keeps."""
    rows = [(name, c.input.name, c.reason, sorted(c.methods)) for name, c in layers.items()]
    return mod.with_attrs(**{RECIPE: rows})


def choices_of(mod: IRModule) -> dict[str, Choice]:
    return {
        name: Choice(FORMATS[kind], reason, frozenset(methods))
        for name, kind, reason, methods in mod.attrs.get(RECIPE, ())
    }
