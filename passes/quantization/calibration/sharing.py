"""One scale for tensors that only move between roundings, so that no rescale is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from relayq.ir import Function, Node, Role
from relayq.passes.quantization.fake_quant import qparams_of
from relayq.passes.quantization.scales import Range
from relayq.passes.quantization.traits import MOVES

# Sharing may cost a tensor one bit; a rescale, which rounds again, would cost it half of one.
_HARMLESS = 2.0
# Rounding before a move is dropped when it costs what follows more than two bits.
_HARMFUL = 4.0


@dataclass(eq=False)
class _Group:
    range: Range
    finest: float  # the narrowest width that any member would have had alone
    members: list[Node]
    is_pinned: bool


class SharedRanges:
    """A range for each static quantizer of a function, given the range that each would like.

    A quantizer that is `pinned` gets exactly its wish.
    """

    def __init__(
        self, function: Function, wish: Callable[[Node], Range], pinned: Callable[[Node], bool]
    ) -> None:
        self.quantizers = [node for node in function.nodes if qparams_of(node)]
        self.sources, computed_with = _trace(function)
        followers: dict[Node, list[Node]] = {quantizer: [] for quantizer in self.quantizers}
        for quantizer in self.quantizers:
            for source in self.sources[quantizer]:
                followers[source].append(quantizer)

        # Codes that are only moved need cover no more than what is read in the end.
        needs: dict[Node, Range] = {}
        for quantizer in reversed(self.quantizers):
            later = [needs[follower] for follower in followers[quantizer]]
            follows = later and quantizer not in computed_with and not pinned(quantizer)
            needs[quantizer] = _hull(later) if follows else wish(quantizer)
        # Quantizers whose readers want very different ranges, such as boxes beside scores.
        self.too_coarse = [
            quantizer
            for quantizer in self.quantizers
            if any(
                0 < _HARMFUL * _width(needs[f]) < _width(needs[quantizer])
                for f in followers[quantizer]
            )
        ]

        self._groups = {
            m: _Group(needs[m], _width(needs[m]), [m], pinned(m)) for m in self.quantizers
        }
        for quantizer in self.quantizers:
            for source in self.sources[quantizer]:
                self._share(source, quantizer)

    def __getitem__(self, quantizer: Node) -> Range:
        return self._groups[quantizer].range

    def _share(self, source: Node, quantizer: Node) -> None:
        before, after = self._groups[source], self._groups[quantizer]
        if before is after:
            return
        pins = {group.range for group in (before, after) if group.is_pinned}
        joint = _hull(pins or [before.range, after.range])
        if len(pins) > 1 or (after.is_pinned and joint != before.range):
            return
        # Finer codes would bring back nothing that the only source has lost.
        futile = len(self.sources[quantizer]) == 1 and joint == before.range
        widths = [before.finest] if futile else [before.finest, after.finest]
        finest = min(filter(None, widths), default=0.0)
        if futile or (not before.is_pinned and _width(joint) <= _HARMLESS * finest):
            small, large = sorted((before, after), key=lambda group: len(group.members))
            large.range, large.finest, large.is_pinned = joint, finest, bool(pins)
            large.members += small.members
            self._groups.update(dict.fromkeys(small.members, large))


def _trace(function: Function) -> tuple[dict[Node, list[Node]], set[Node]]:
    """The quantizers whose codes each one reads again, and those that arithmetic reads."""
    carried: dict[Node, list[Node]] = {}
    sources: dict[Node, list[Node]] = {}
    computed_with: set[Node] = set()
    for node in function.nodes:
        incoming = list(dict.fromkeys(m for x in node.inputs for m in carried.get(x, ())))
        if qparams_of(node):
            sources[node], carried[node] = incoming, [node]
        elif node.op.quantization in (*MOVES, Role.CLAMP):
            carried[node] = incoming
        else:
            computed_with.update(incoming)
    computed_with.update(quantizer for x in function.outputs for quantizer in carried.get(x, ()))
    return sources, computed_with


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _width(limits: Range) -> float:
    return limits[1] - limits[0]
