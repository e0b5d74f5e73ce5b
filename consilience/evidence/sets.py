"""Mass functions as dictionaries from focal sets to masses, where a set is an integer with one bit for each class."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import exp, fsum, log
from typing import Any

import numpy as np

Focal = dict[int, float]

# No operation on masses builds more sets, or visits more tuples of sets, than this.
MAX_WORK = 2_000_000
# Values that differ by less than 1 / TIE_SCALE tie. Fractions that are equal on paper often differ in floating point.
TIE_SCALE = 1e12


def rounded(values: Any) -> Any:
    """Quantise masses, costs or scores before they are compared, so that near-equal values tie."""
    return np.floor(values * TIE_SCALE + 0.5)


def members(bits: int) -> Iterator[int]:
    """Yield the indices of the classes in a set."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def set_order(bits: int) -> tuple[int, list[int]]:
    """Return the key that sorts sets by size, and then lexicographically."""
    return bits.bit_count(), list(members(bits))


def by_mass(focal: Focal) -> list[int]:
    """List the sets by descending mass, breaking ties by `set_order`."""
    return sorted(focal, key=lambda bits: (-rounded(focal[bits]), set_order(bits)))


def gather(parts: Iterable[tuple[int, float]]) -> Focal:
    """Merge equal sets, and drop those with no mass."""
    focal: Focal = defaultdict(float)
    for bits, mass in parts:
        focal[bits] += mass
    return {bits: mass for bits, mass in focal.items() if mass != 0}


def require_affordable(work: int, what: str) -> None:
    if work > MAX_WORK:
        raise ValueError(
            f"{what} would visit {work:,} combinations of focal sets; the limit is {MAX_WORK:,}. Approximate the "
            "masses first, for example with summation, or use the rule 'dempster_contour'."
        )


def product(a: Focal, b: Focal, operation: Callable[[int, int], int]) -> Focal:
    """Assign the product of each pair of masses to the set that `operation` makes from the pair."""
    require_affordable(len(a) * len(b), "This")
    return gather((operation(x, y), a[x] * b[y]) for x in a for y in b)


def complemented(focal: Focal, whole: int) -> Focal:
    return {whole ^ bits: mass for bits, mass in focal.items()}


def weights(focal: Focal, whole: int) -> Focal:
    """Return the conjunctive weights w(A). Only intersections of focal sets can have a weight other than 1.

    With q the commonality, the weights of the supersets of A multiply to q(whole) / q(A). So each weight can be solved
    """
    closure = {whole}
    for bits in focal:
        closure |= {bits & other for other in closure}
        require_affordable(len(closure) ** 2 // 2, "Finding the weights")
    logs: Focal = {}
    for bits in sorted(closure - {whole}, key=int.bit_count, reverse=True):
        commonality = fsum(mass for other, mass in focal.items() if bits & other == bits)
        logs[bits] = log(focal[whole] / commonality) - fsum(w for other, w in logs.items() if bits & other == bits)
    return {bits: exp(value) for bits, value in logs.items()}
