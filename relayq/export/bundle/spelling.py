"""Names, text and numbers from a model, as C can read them."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable

import numpy as np

_LONGEST_IDENTIFIER = 48
# Not "?", which starts trigraphs.
_PLAIN_BYTES = frozenset(f"{string.ascii_letters}{string.digits} !#$%&'()+,-./:;<=>@[]^_{{|}}~")
# The keywords of C and C++, and macros in lower case that a program is likely to have.
_RESERVED = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
        char16_t char32_t class co_await co_return co_yield compl complex concept const const_cast
        consteval constexpr constinit continue decltype default delete do double dynamic_cast else
        enum errno explicit export extern false float for friend goto if inline int int64_t linux
        long mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private
        protected public register reinterpret_cast requires restrict return short signed sizeof
        static static_assert static_cast stderr stdin stdout struct switch template this
        thread_local throw true try typedef typeid typename typeof typeof_unqual union unix
        unsigned using virtual void volatile wchar_t while xor xor_eq""",
    )
)
_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}


def identifier(name: str) -> str:
    """The name's ASCII letters and digits, with an underscore for each gap. It may be empty."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))


def distinct_identifiers(names: Iterable[str]) -> list[str]:
    """In lower case, to follow a prefix. One that is taken gets a number."""
    found: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for position, name in enumerate(names):
        stem = chosen = identifier(name)[:_LONGEST_IDENTIFIER].rstrip("_").lower() or str(position)
        while chosen in found:
            repeats[stem] = repeats.get(stem, 1) + 1
            chosen = f"{stem}_{repeats[stem]}"
        found[chosen] = None
    return list(found)


def field_names(names: Iterable[str]) -> list[str]:
    """For the members of a struct, which have no prefix to keep them from C's own words."""
    plain = (identifier(name).lower() for name in names)
    return distinct_identifiers(
        name if name[:1].isalpha() and name not in _RESERVED else f"size_{name}" for name in plain
    )


def c_string(text: str) -> str:
    """UTF-8, in a literal that is safe in a comment too."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if chr(b) in _PLAIN_BYTES else f"\\{b:03o}" for b in data) + '"'


def c_float(number: float) -> str:
    return f"{np.format_float_scientific(np.float32(number), trim='0')}f"


def c_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")
