"""What a function needs of its symbolic sizes, beyond what its type rules check."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from relayq.errors import Error, suggest
from relayq.ir import dims
from relayq.ir.dims import Dim, Sizes
from relayq.ir.types import as_dim

# How each relation reads, and when it is certain. For integers, certain is the same as true.
_RELATIONS: dict[str, tuple[str, Callable[[Dim, Dim], bool]]] = {
    "equal": ("be", lambda a, b: a == b),
    "not_equal": ("not be", lambda a, b: any(map(dims.is_nonnegative, (a - b - 1, b - a - 1)))),
    "at_least": ("be at least", lambda a, b: dims.is_nonnegative(a - b)),
    "at_most": ("be at most", lambda a, b: dims.is_nonnegative(b - a)),
    "multiple_of": ("be a multiple of", lambda a, b: (a if b == 0 else a % b) == 0),
}


@dataclass(frozen=True)
class Condition:
    """A relation between two sizes, without which a function's results would be wrong.

    `reason` starts the error's message. `layer` is the source operation that needs it, if one does.
    """

    size: Dim
    relation: str
    other: Dim
    reason: str
    layer: str = ""

    def __post_init__(self) -> None:
        if self.relation not in _RELATIONS:
            hint = suggest(self.relation, _RELATIONS)
            raise Error(f"the relation {self.relation!r} is not one of {list(_RELATIONS)}{hint}")
        object.__setattr__(self, "size", as_dim(self.size))
        object.__setattr__(self, "other", as_dim(self.other))

    @property
    def symbols(self) -> set[str]:
        return dims.symbols(self.size) | dims.symbols(self.other)

    @property
    def always_holds(self) -> bool:
        """True only when that is certain."""
        return _RELATIONS[self.relation][1](self.size, self.other)

    @property
    def assumption(self) -> dims.Assumption:
        gap = self.size - self.other
        if self.relation == "multiple_of":
            return (dims.zero(self.size if self.other == 0 else self.size % self.other),)
        if self.relation == "not_equal":
            return (gap - 1,), (-gap - 1,)
        return ({"equal": dims.zero(gap), "at_least": (gap,), "at_most": (-gap,)}[self.relation],)

    @property
    def problem(self) -> str:
        """The error's message, without the values of the symbols."""
        return f"{self.reason} ({self._need})"

    @property
    def _need(self) -> str:
        return f"{self.size} must {_RELATIONS[self.relation][0]} {self.other}"

    def at(self, sizes: Sizes) -> Condition:
        """With the symbols that `sizes` has replaced."""
        size, other = (dims.substitute(dim, sizes) for dim in (self.size, self.other))
        return replace(self, size=size, other=other)

    def check(self, sizes: Sizes) -> None:
        """Raise an error if it fails. While a symbol has no value, it passes."""
        known = self.at(sizes)
        if not known.symbols and not known.always_holds:
            found = " and ".join(f"{name} is {sizes[name]}" for name in sorted(self.symbols))
            raise Error(f"{self.reason} ({self._need}{', but ' if found else ''}{found})")


def check_conditions(conditions: Iterable[Condition], sizes: Sizes) -> None:
    for condition in conditions:
        condition.check(sizes)
