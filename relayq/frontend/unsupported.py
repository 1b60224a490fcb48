"""One message for all the operators that a front end lacks, so that one attempt shows them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from relayq.errors import Error, listed


def refuse_operators(
    names: Iterable[str], advice: str, places: Mapping[str, Sequence[str]] | None = None
) -> None:
    """`names` has an entry for each use of an unsupported operator, and may be empty."""
    entries = []
    for name, count in sorted(Counter(names).items()):
        where = f" {listed(dict.fromkeys(places[name]), 3, str)}" if places else ""
        entries.append(f"{name} ({count}x){where}")
    if entries:
        joint = "; " if places else ", "
        raise Error(f"the model has unsupported operators: {joint.join(entries)}. {advice}")
