"""Approximate a mass function by one with few focal sets, so that it can be combined quickly."""

from collections.abc import Callable
from itertools import combinations
from math import fsum
from operator import and_, or_

from consilience.core.wording import require_count
from consilience.evidence import sets
from consilience.evidence.mass import Mass, require_fraction


def summation(mass: Mass, k: int = 10) -> Mass:
    """Keep the k - 1 heaviest focal sets, and merge the others into their union (Lowrance et al. 1986).

    Parameters
    ----------
    mass : Mass
        The mass function to approximate.
    k : int, default 10
        The largest number of focal sets in the result.

    Returns
    -------
    Mass
        No plausibility is lower than in `mass`, and a consonant mass stays consonant.
    """
    require_count(k, "k")
    ranked, union = sets.by_mass(mass.bits), 0
    for bits in ranked[k - 1 :]:
        union |= bits
    return mass.with_bits(
        sets.gather((bits if at < k - 1 else union, mass.bits[bits]) for at, bits in enumerate(ranked))
    )


def klx(mass: Mass, k: int = 1, l: int = 10, x: float = 0.01) -> Mass:  # noqa: E741
    """Keep only the heaviest focal sets, and renormalise: the k-l-x approximation (after Tessem 1993).

    Parameters
    ----------
    mass : Mass
        The mass function to approximate.
    k, l : int, default 1 and 10
        The smallest and the largest number of focal sets to keep.
    x : float, default 0.01
        Within those limits, sets are kept until the discarded mass is at most `x`.

    Returns
    -------
    Mass
    """
    require_count(k, "k")
    require_count(l, "l")
    require_fraction(x, "x")
    if k > l:
        raise ValueError(f"k is {k} and l is {l}, but k is the least number of sets and l the most.")
    kept: sets.Focal = {}
    for bits in sets.by_mass(mass.bits)[:l]:
        kept[bits] = mass.bits[bits]
        if len(kept) >= k and sets.rounded(fsum(kept.values())) >= sets.rounded(1 - x):
            break
    total = fsum(kept.values())
    return mass.with_bits({bits: value / total for bits, value in kept.items()})


def inner(mass: Mass, k: int = 10) -> Mass:
    """Cluster the focal sets, merging the most similar pairs into their intersections (after Denœux 2001).

    Parameters
    ----------
    mass : Mass
        The mass function to approximate.
    k : int, default 10
        The largest number of focal sets in the result.

    Returns
    -------
    Mass
        No plausibility is higher than in `mass`. The empty set may gain mass.
    """
    return _cluster(mass, k, and_)


def outer(mass: Mass, k: int = 10) -> Mass:
    """Cluster the focal sets, merging the most similar pairs into their unions (after Denœux 2001).

    Parameters
    ----------
    mass : Mass
        The mass function to approximate.
    k : int, default 10
        The largest number of focal sets in the result.

    Returns
    -------
    Mass
        No plausibility is lower than in `mass`.
    """
    return _cluster(mass, k, or_)


def _cluster(mass: Mass, k: int, merge: Callable[[int, int], int]) -> Mass:
    require_count(k, "k")
    focal = dict(mass.bits)
    sets.require_affordable(max(len(focal) ** 3 - k**3, 0) // 6, "Clustering")

    def cost(pair: tuple[int, int]) -> float:
        """The mass that moves, times the number of classes that it gains or loses."""
        merged = merge(*pair)
        return sets.rounded(sum(focal[bits] * (bits ^ merged).bit_count() for bits in pair))

    while len(focal) > k:
        pair = min(combinations(sorted(focal, key=sets.set_order), 2), key=cost)
        focal = sets.gather((merge(*pair) if bits in pair else bits, value) for bits, value in focal.items())
    return mass.with_bits(focal)
