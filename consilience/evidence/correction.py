"""Correct a mass function for the reliability of its source. Throughout, beta = 1 leaves the mass unchanged."""

from collections.abc import Callable, Mapping
from operator import and_, or_
from typing import Any

from consilience.evidence import sets
from consilience.evidence.mass import Mass, require_fraction

# A mass this close to 0 is treated as rounding error.
_ROUNDING = 1e-12


def sincerity(mass: Mass, truthful: float, lying: float = 0.0) -> Mass:
    """Correct for a source that may be truthful, lying or irrelevant (Pichon et al. 2012).

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    truthful : float
        The fraction of each mass that stays on its focal set.
    lying : float, default 0
        The fraction that moves to the set's complement. What remains moves to the whole frame.

    Returns
    -------
    Mass
    """
    require_fraction(truthful, "truthful")
    require_fraction(lying, "lying")
    rest = 1 - truthful - lying
    if rest < -_ROUNDING:
        raise ValueError(f"truthful and lying sum to {truthful + lying:g}. Together they cannot exceed 1.")
    parts = [(bits, truthful * value) for bits, value in mass.bits.items()]
    parts += [(mass.whole ^ bits, lying * value) for bits, value in mass.bits.items()]
    return mass.with_bits(sets.gather([*parts, (mass.whole, rest if rest > _ROUNDING else 0.0)]))


def discount(mass: Mass, beta: float) -> Mass:
    """Discount an unreliable source, by moving part of each mass to the whole frame (Shafer 1976).

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    beta : float
        The reliability, from 0 to 1: the fraction of each mass that stays.

    Returns
    -------
    Mass

    Examples
    --------
    >>> discount(Mass({"car": 1}, ["car", "bus"]), 0.8)
    Mass({'car': 0.8, ('car', 'bus'): 0.2}, frame=['car', 'bus'])
    """
    require_fraction(beta, "beta")
    return sincerity(mass, beta)


def negate(mass: Mass, beta: float) -> Mass:
    """Correct for a source that may be lying, by moving part of each focal set's mass to its complement.

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    beta : float
        The fraction of each mass that stays, from 0 to 1.

    Returns
    -------
    Mass
    """
    require_fraction(beta, "beta")
    return sincerity(mass, beta, 1 - beta)


def undiscount(mass: Mass, beta: float) -> Mass:
    """Invert `discount` (Denœux and Smets 2006).

    Parameters
    ----------
    mass : Mass
        A mass function with at least 1 - beta on the whole frame.
    beta : float
        The reliability with which it was discounted, above 0 and at most 1.

    Returns
    -------
    Mass
    """
    require_fraction(beta, "beta")
    ignorance = mass.bits.get(mass.whole, 0.0)
    left = ignorance - (1 - beta)
    if beta == 0 or left < -_ROUNDING:
        raise ValueError(
            f"The result of undoing beta={beta:g} is not a mass function: the whole frame has only {ignorance:g}. "
            f"beta must be positive, and at least {1 - ignorance:g}."
        )
    focal = mass.bits | {mass.whole: left if left > _ROUNDING else 0.0}
    return mass.with_bits({bits: value / beta for bits, value in focal.items()})


def contextual_discount(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """Discount a source by a reliability that depends on the true class (Mercier et al. 2008).

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    contexts : mapping from a class or a set of classes to float
        For each set A with its beta, the fraction 1 - beta of each focal set B moves to the union of A and B.

    Returns
    -------
    Mass
    """
    return _in_contexts(mass, contexts, or_)


def contextual_reinforce(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """Reinforce a source that is too cautious in some contexts (Mercier et al. 2012).

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    contexts : mapping from a class or a set of classes to float
        For each set A with its beta, the fraction 1 - beta of each focal set B moves to the intersection of A and B.

    Returns
    -------
    Mass
    """
    return _in_contexts(mass, contexts, and_)


def contextual_negate(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """Correct for a source that may be lying about some classes (Pichon et al. 2016).

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    contexts : mapping from a class or a set of classes to float
        For each set A with its beta, the fraction 1 - beta of each focal set B moves to the set that equals B within A,
        and the complement of B outside A.

    Returns
    -------
    Mass
    """
    return _in_contexts(mass, contexts, lambda bits, context: mass.whole ^ bits ^ context)


def contextual_relevance(mass: Mass, contexts: Mapping[Any, float]) -> Mass:
    """Discount a source that is relevant only in some contexts, which may overlap.

    Each focal set gains the classes that no relevant context covers. For contexts that partition the frame, this is
    `contextual_discount`.

    Parameters
    ----------
    mass : Mass
        The source's mass function.
    contexts : mapping from a class or a set of classes to float
        The probability that the source is relevant in each set, independently of the others.

    Returns
    -------
    Mass
    """
    uncovered = {mass.whole: 1.0}
    for classes, beta in contexts.items():
        require_fraction(beta, "beta")
        choice = sets.gather([(mass.whole ^ mass.bits_of(classes), beta), (mass.whole, 1 - beta)])
        uncovered = sets.product(uncovered, choice, and_)
    return mass.with_bits(sets.product(mass.bits, uncovered, or_))


def _in_contexts(mass: Mass, contexts: Mapping[Any, float], target: Callable[[int, int], int]) -> Mass:
    focal = mass.bits
    for classes, beta in contexts.items():
        require_fraction(beta, "beta")
        sets.require_affordable(2 * len(focal), "This correction")
        context = mass.bits_of(classes)
        moved = [(target(bits, context), (1 - beta) * value) for bits, value in focal.items()]
        focal = sets.gather([*((bits, beta * value) for bits, value in focal.items()), *moved])
    return mass.with_bits(focal)
