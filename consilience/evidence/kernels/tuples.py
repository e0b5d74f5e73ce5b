"""Code that the kernels share: how a tuple of focal sets divides its mass, and what each class receives from a set."""

from consilience.core.kernels import inline
from consilience.core.numerics import Floats, Integers
from consilience.evidence.tuples import (
    BY_DISTINCT_SET,
    DROPPED,
    MIN_DELTA,
    NO_DELTA,
    PAIRWISE,
    PER_SOURCE,
    PIGNISTIC,
    PLAUSIBILITY,
    TupleRule,
)

# `divide` needs one row of scratch for each source, and this many more.
SPARE_ROWS = 3
# Added to the claims on a conflict, so that no branch is needed where there are none.
_LEAST_CLAIM = 1e-300


@inline
def share(channel: int, size: float) -> float:
    """Return the fraction of a set's mass that each of its classes receives in one channel."""
    if channel == PIGNISTIC:
        return 1.0 / (size if size > 1.0 else 1.0)
    return 1.0 if channel == PLAUSIBILITY or size == 1 else 0.0


@inline
def divide(
    rule: TupleRule,
    lanes: int,
    masses: Floats,
    sizes: Floats,
    chosen: Integers,
    meets: Floats,
    pairs: Integers,
    cell: int,
    unions: Floats,
    scratch: Floats,
    to_common: Floats,
    to_union: Floats,
    returned: Floats,
) -> None:
    """Divide the mass of one tuple in each of several rows, the lanes, which are the last axis of every float array.

    The tuple's sets are the `chosen` rows of `masses`, `sizes` and `returned`. Row `pairs[s, t]` of `meets` is the size
    of the intersection of two of them, for t < s. Row `cell` of `meets` and of `unions` is the size of the intersection
    and of the union of all, and that of `to_common` and `to_union` receives their masses.
    """
    count = len(chosen)
    weight, total, alpha = count, count + 1, count + 2
    for lane in range(lanes):
        scratch[weight, lane], scratch[total, lane], scratch[alpha, lane] = 1.0, 0.0, rule.alpha
    own_claim = 0.0 if rule.claims == PER_SOURCE else 1.0
    for source in range(count):
        own = chosen[source]
        for lane in range(lanes):
            scratch[weight, lane] *= masses[own, lane]
            scratch[source, lane] = own_claim * masses[own, lane]
    if rule.claims in (PAIRWISE, PER_SOURCE, BY_DISTINCT_SET):
        _weigh_pairs(rule, lanes, masses, sizes, chosen, meets, pairs, scratch)
    if rule.claims == DROPPED:
        for lane in range(lanes):
            to_common[cell, lane] = scratch[weight, lane] if meets[cell, lane] > 0 else 0.0
        return
    for source in range(count):
        for lane in range(lanes):
            scratch[total, lane] += scratch[source, lane]
    for lane in range(lanes):
        mass, back = scratch[weight, lane], scratch[alpha, lane]
        conflict = 0.0 if meets[cell, lane] > 0 else mass
        to_common[cell, lane], to_union[cell, lane] = mass - conflict, conflict * (1 - back)
        scratch[total, lane] = conflict * back / (scratch[total, lane] + _LEAST_CLAIM)
    for source in range(count):
        own = chosen[source]
        for lane in range(lanes):
            returned[own, lane] += scratch[total, lane] * scratch[source, lane]
    for lane in range(lanes if rule.delta != NO_DELTA else 0):
        scale = unions[cell, lane]
        for source in range(count if rule.delta == MIN_DELTA else 0):
            scale = min(scale, sizes[chosen[source], lane])
        moved = to_common[cell, lane] * (1 - meets[cell, lane] / max(scale, 1.0))
        to_common[cell, lane] -= moved
        to_union[cell, lane] += moved


@inline
def _weigh_pairs(
    rule: TupleRule,
    lanes: int,
    masses: Floats,
    sizes: Floats,
    chosen: Integers,
    meets: Floats,
    pairs: Integers,
    scratch: Floats,
) -> None:
    """Adjust alpha, and each set's claim on the conflict, for the sets that it intersects or equals."""
    count = len(chosen)
    alpha, step = count + 2, 2.0 / max(count * (count - 1), 1)
    for source in range(count):
        for other in range(source):
            pair, own, theirs = pairs[source, other], chosen[source], chosen[other]
            if rule.claims == BY_DISTINCT_SET:
                for lane in range(lanes):
                    if sizes[own, lane] == meets[pair, lane] == sizes[theirs, lane]:
                        scratch[other, lane] *= masses[own, lane]
                        scratch[source, lane] = 0.0
                continue
            for lane in range(lanes):
                scratch[alpha, lane] += step if meets[pair, lane] > 0 else 0.0
            for lane in range(lanes if rule.claims == PER_SOURCE else 0):
                scratch[source, lane] += masses[own, lane] if meets[pair, lane] > 0 else 0.0
                scratch[other, lane] += masses[theirs, lane] if meets[pair, lane] > 0 else 0.0
