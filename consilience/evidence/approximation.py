"""Reduce a mass to a few focal sets, so that it can be combined quickly."""

from collections.abc import Callable
from itertools import combinations
from math import fsum
from operator import and_, or_

from consilience.core.wording import require_count
from consilience.evidence import sets
from consilience.evidence.mass import Mass, require_share


def summation(mass: Mass, k: int = 10) -> Mass:
    """Keep the k - 1 heaviest sets, and give the rest of the mass to the union of the others (Lowrance et al. 1986).

    No plausibility falls, and a consonant mass stays consonant.
    """
    require_count(k, "k")
    ranked, union = sets.by_mass(mass.bits), 0
    for bits in ranked[k - 1 :]:
        union |= bits
    return mass.with_bits(
        sets.gather((bits if at < k - 1 else union, mass.bits[bits]) for at, bits in enumerate(ranked))
    )


def klx(mass: Mass, k: int = 1, l: int = 10, x: float = 0.01) -> Mass:  # noqa: E741
    """Keep the heaviest sets, at least k and at most l, until at most x is lost; then rescale (after Tessem 1993)."""
    require_count(k, "k")
    require_count(l, "l")
    require_share(x, "x")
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
    """Merge the most alike sets into their intersection until k are left (after Denœux 2001). No plausibility rises."""
    return _cluster(mass, k, and_)


def outer(mass: Mass, k: int = 10) -> Mass:
    """Merge the most alike sets into their union until k are left (after Denœux 2001). No plausibility falls."""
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
