"""Formatting and argument checks that error messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np


def show(value: Any) -> str:
    """Format a value as a user would type it, without NumPy's wrapper."""
    return repr(value.item() if isinstance(value, np.generic) else value)


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Format the first few values, and count the rest."""
    values = list(values)
    rest = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(show, values[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def require_choice(value: Any, choices: Iterable[Any], name: str) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ValueError(f"{name} is {show(value)}. Give one of {listing(choices, most=20)}.")


def require_count(value: Any, name: str) -> None:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise ValueError(f"{name} is {show(value)}. Give a whole number, at least 1.")


def require_known(names: Iterable[Any], known: Iterable[Any], *, noun: str, where: str) -> None:
    """Refuse a name that is not among the `known` ones, and suggest the nearest."""
    known = dict.fromkeys(known)
    for name in names:
        if name not in known:
            spelling = {str(other).lower(): other for other in known}
            near = get_close_matches(str(name).lower(), spelling, n=1)
            mend = f"Did you mean {show(spelling[near[0]])}?" if near else "Rename it or leave it out."
            raise ValueError(f"{where} names {show(name)}, which is not a {noun} ({listing(known)}). {mend}")
