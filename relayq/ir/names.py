"""Names that must not repeat."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def take(self, name: str) -> str:
        self._taken.add(name)
        return name

    def fresh(self, stem: str) -> str:
        """The stem if it is free, and otherwise the stem with `_1`, `_2` and so on."""
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        return self.take(name)
