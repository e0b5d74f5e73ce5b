"""Combine the masses of several sources into one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import product
from math import exp, log, prod
from operator import and_, or_
from typing import Literal

import numpy as np

from consilience.core.numerics import LOWEST_LOG, log_of
from consilience.evidence import sets
from consilience.evidence.mass import Mass, on_one_frame, weights_of
from consilience.evidence.options import TUPLE_RULES, Rule, rule_named
from consilience.evidence.sets import Focal

# A sum that is this small relative to its terms is treated as rounding error.
_ROUNDING = 1e-14


def combine(
    masses: Iterable[Mass],
    rule: str = "dpcr",
    *,
    alpha: float | Literal["pairwise", "per_source"] | None = None,
    delta: Literal["min", "jaccard"] | None = None,
    lam: float | None = None,
) -> Mass:
    """Combine the mass functions of several sources into one.

    Parameters
    ----------
    masses : iterable of Mass
        One for each source, all on the same frame. Leave a missing source out, because a vacuous mass is not neutral
        under the PCR rules.
    rule : str, default "dpcr"
        "conjunctive", "dempster", "yager", "disjunctive", "dubois_prade", "florea", "mixed", "pcr5", "pcr6", "dpcr",
        "mdpcr", "average", "murphy", "cautious" or "bold". "dempster_contour" gives the plausibility transform of
        "dempster" as a mass on single classes, and is fast for any number of sources.
    alpha : float or {"pairwise", "per_source"}, optional
        For "dpcr" and "mdpcr": the fraction of a conflict that returns to the conflicting sets. The rest goes to their
        union. "pairwise", the default of "dpcr", is the fraction of the pairs of sets that intersect. "per_source", the
        default of "mdpcr", also favours the sets that intersect the most others.
    delta : {"min", "jaccard"}, optional
        For "mixed" and "mdpcr": intersecting sets send the fraction 1 - |intersection| / n of their mass to their
        union. n is the size of the smallest set ("min", the default) or of the union ("jaccard").
    lam : float, optional
        For "florea": the parameter of the logarithmic form. By default the symmetric form is used.

    Returns
    -------
    Mass

    Raises
    ------
    TotalConflictError
        Under "dempster" and "dempster_contour", if no class is plausible to all sources.

    Examples
    --------
    >>> frame = ["car", "bus"]
    >>> combine([Mass({"car": 0.5, ("car", "bus"): 0.5}, frame), Mass({"bus": 1}, frame)], "dubois_prade")
    Mass({'bus': 0.5, ('car', 'bus'): 0.5}, frame=['car', 'bus'])
    """
    resolved, masses = rule_named(rule, alpha, delta, lam), on_one_frame(masses)
    first, focals = masses[0], [mass.bits for mass in masses]
    if rule in (*TUPLE_RULES, "florea") and any(mass.conflict for mass in masses):
        position = next(at for at, mass in enumerate(masses) if mass.conflict)
        raise ValueError(
            f"Mass {position} is subnormal, but {rule!r} allows nothing on the empty set. Use normalised()."
        )
    if rule == "dempster_contour":
        logs = sum(log_of(mass.contour().to_numpy()) for mass in masses)
        contour = np.exp(logs - np.max(logs, initial=LOWEST_LOG))
        return first.with_bits({1 << position: value for position, value in enumerate(contour.tolist())}).normalised()
    if len(masses) == 1 and rule not in ("dempster", "yager", "murphy"):
        return first
    if rule in TUPLE_RULES:
        sets.require_affordable(prod(map(len, focals)), f"The rule {rule!r}")
        tuples = product(*(focal.items() for focal in focals))
        return first.with_bits(sets.gather(part for chosen in tuples for part in _destinations(chosen, resolved)))
    if rule in ("cautious", "bold"):
        return first.with_bits(_least_weights(masses, disjunctive=rule == "bold"))
    if rule in ("average", "murphy"):
        mean = first.with_bits(_mixture((focal, 1 / len(focals)) for focal in focals))
        return mean if rule == "average" else combine([mean] * len(masses), "dempster")
    if rule == "dempster":
        return first.with_bits(_dempster(focals, first.whole)).normalised()
    fused = reduce(lambda a, b: sets.product(a, b, or_ if rule == "disjunctive" else and_), focals)
    if rule == "yager":
        fused = sets.gather((bits or first.whole, mass) for bits, mass in fused.items())
    elif rule == "florea":
        weights = resolved.florea_weights(fused.pop(0, 0.0))
        fused = _mixture(zip((fused, combine(masses, "disjunctive").bits), map(float, weights), strict=True))
    return first.with_bits(fused)


def _dempster(focals: list[Focal], whole: int) -> Focal:
    """Apply Dempster's rule in log space, since a set that many sources made negligible can matter in the end."""
    logs = {whole: 0.0}
    for focal in focals:
        sets.require_affordable(len(logs) * len(focal), "The rule 'dempster'")
        terms = defaultdict(list)
        for (own, value), (bits, mass) in product(logs.items(), focal.items()):
            terms[own & bits].append(value + log(mass))
        logs = {bits: float(np.logaddexp.reduce(values)) for bits, values in terms.items() if bits}
    peak = max(logs.values(), default=0.0)
    return {bits: exp(value - peak) for bits, value in logs.items()}


def _mixture(parts: Iterable[tuple[Focal, float]]) -> Focal:
    return sets.gather((bits, weight * mass) for focal, weight in parts for bits, mass in focal.items())


def _destinations(chosen: tuple[tuple[int, float], ...], rule: Rule) -> Iterator[tuple[int, float]]:
    """Yield the sets that receive the product of one focal set from each source, each with its part."""
    own, masses = zip(*chosen, strict=True)
    weight, common, union = prod(masses), reduce(and_, own), reduce(or_, own)
    if common:
        scale = {None: common, "min": min(own, key=int.bit_count), "jaccard": union}[rule.delta]
        kept = common.bit_count() / scale.bit_count()
        yield from [(common, weight * kept), (union, weight * (1 - kept))]
        return
    claims, alpha = list(chosen), rule.alpha
    if isinstance(alpha, str):
        overlaps = [sum(bool(bits & other) for other in own) - 1 for bits in own]
        if alpha == "per_source":
            claims = [(bits, mass * count) for (bits, mass), count in zip(chosen, overlaps, strict=True)]
        alpha = sum(overlaps) / (len(own) * (len(own) - 1))
    elif rule.name == "pcr5":
        claims = [(bits, prod(mass for other, mass in chosen if other == bits)) for bits in set(own)]
    yield union, weight * (1 - alpha)
    if alpha:
        total = sum(claim for _, claim in claims)
        yield from ((bits, weight * alpha * claim / total) for bits, claim in claims)


def _least_weights(masses: list[Mass], *, disjunctive: bool) -> Focal:
    """The cautious rule (Denœux 2008). The bold rule is the same on the complements."""
    whole, weights = masses[0].whole, [weights_of(mass, disjunctive=disjunctive) for mass in masses]
    fused, magnitudes = {whole: 1.0}, {whole: 1.0}
    for bits in sorted(set().union(*weights)):
        least = min(own.get(bits, 1.0) for own in weights)
        if abs(1 - least) > _ROUNDING:
            fused = sets.product(fused, {bits: 1 - least, whole: least}, and_)
            magnitudes = sets.product(magnitudes, {bits: abs(1 - least), whole: least}, and_)
    # Weights above 1 make negative terms, which cancel only up to rounding.
    fused = {bits: mass for bits, mass in fused.items() if mass > _ROUNDING * magnitudes[bits]}
    return sets.complemented(fused, whole) if disjunctive else fused
