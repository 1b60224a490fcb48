"""The one exception and the two warnings that users see."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec

__all__ = ["AccuracyWarning", "Error", "PerformanceWarning"]


class Error(Exception):
    """Anything a user can get wrong. The message names the cause and what to do."""


class AccuracyWarning(UserWarning):
    """The quantized model may be far from the float one."""


class PerformanceWarning(UserWarning):
    """The model is correct, but runs slower than it could."""


def warn(message: str, category: type[Warning] = AccuracyWarning) -> None:
    """Point at the first caller outside relayq, however deep the passes are nested."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("relayq."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def require_extra(user: str, extra: str, *packages: str) -> None:
    # A bare folder of that name is found too, with no origin.
    if missing := [name for name in packages if not getattr(find_spec(name), "origin", None)]:
        raise Error(f"{user} needs {' and '.join(missing)}: pip install 'relayq[{extra}]'")


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause for an error message that offers the nearest known name, if one is near."""
    import difflib  # noqa: PLC0415 - only errors need it

    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[str], most: int = 6, show: Callable[[str], str] = repr) -> str:
    """The first few names for an error message, and the number of the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(show, names[:most])) or "nothing") + rest
