"""Correct a mass for what is known of its source. Throughout, beta is the degree of trust: 1 changes nothing."""

from collections.abc import Callable, Mapping
from operator import and_, or_
from typing import Any

from consilience.evidence import sets
from consilience.evidence.mass import Mass, require_share

# What rounding can leave of a mass that is exactly 0.
_ROUNDING = 1e-12


def sincerity(mass: Mass, truthful: float, lying: float = 0.0) -> Mass:
    """Believe the source with `truthful`, its opposite with `lying`, and nothing with the rest (Pichon et al. 2012)."""
    require_share(truthful, "truthful")
    require_share(lying, "lying")
    doubt = 1 - truthful - lying
    if doubt < -_ROUNDING:
        raise ValueError(f"truthful and lying sum to {truthful + lying:g}. Together they cannot exceed 1.")
    parts = [(bits, truthful * value) for bits, value in mass.bits.items()]
    parts += [(mass.whole ^ bits, lying * value) for bits, value in mass.bits.items()]
    return mass.with_bits(sets.gather([*parts, (mass.whole, doubt if doubt > _ROUNDING else 0.0)]))


def discount(mass: Mass, beta: float) -> Mass:
    """Move the share 1 - beta of the mass to the whole frame (Shafer 1976)."""
    require_share(beta, "beta")
    return sincerity(mass, beta)


def negate(mass: Mass, beta: float) -> Mass:
    """Move the share 1 - beta of each set's mass to its complement."""
    require_share(beta, "beta")
    return sincerity(mass, beta, 1 - beta)


def undiscount(mass: Mass, beta: float) -> Mass:
    """Undo `discount` (Denœux and Smets 2006)."""
    require_share(beta, "beta")
    ignorance = mass.bits.get(mass.whole, 0.0)
    left = ignorance - (1 - beta)
    if beta == 0 or left < -_ROUNDING:
        raise ValueError(
            f"Undoing a discount of beta={beta:g} gives what is not a mass: the whole frame has only {ignorance:g}. "
            f"beta must be positive, and at least {1 - ignorance:g}."
        )
    focal = mass.bits | {mass.whole: left if left > _ROUNDING else 0.0}
    return mass.with_bits({bits: value / beta for bits, value in focal.items()})


def contextual_discount(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """For each set A with its beta, move the share 1 - beta of each focal set B to B | A (Mercier et al. 2008)."""
    return _in_contexts(mass, contexts, or_)


def contextual_reinforce(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """For each set A with its beta, move the share 1 - beta of each focal set B to B & A (Mercier et al. 2012)."""
    return _in_contexts(mass, contexts, and_)


def contextual_negate(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """For each set A with its beta, turn the share 1 - beta of each focal set round outside A (Pichon et al. 2016)."""
    return _in_contexts(mass, contexts, lambda bits, context: mass.whole ^ bits ^ context)


def contextual_relevance(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """The source is relevant in each set A with the chance beta. Add the classes that no relevant set covers."""
    uncovered = {mass.whole: 1.0}
    for classes, beta in contexts.items():
        require_share(beta, "beta")
        choice = sets.gather([(mass.whole ^ mass.bits_of(classes), beta), (mass.whole, 1 - beta)])
        uncovered = sets.product(uncovered, choice, and_)
    return mass.with_bits(sets.product(mass.bits, uncovered, or_))


def _in_contexts(mass: Mass, contexts: Mapping[Any, float], target: Callable[[int, int], int]) -> Mass:
    focal = mass.bits
    for classes, beta in contexts.items():
        require_share(beta, "beta")
        sets.require_affordable(2 * len(focal), "This correction")
        context = mass.bits_of(classes)
        moved = [(target(bits, context), (1 - beta) * value) for bits, value in focal.items()]
        focal = sets.gather([*((bits, beta * value) for bits, value in focal.items()), *moved])
    return mass.with_bits(focal)
