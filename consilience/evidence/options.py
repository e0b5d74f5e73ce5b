"""The combination rules by name, and their options."""

from dataclasses import dataclass
from math import log
from numbers import Real
from typing import Any

import numpy as np

from consilience.core.wording import require_choice, show

# These rules visit every tuple of one focal set from each source, and send its mass to the tuple's intersection, its
# union, or its own members.
TUPLE_RULES = "dubois_prade", "mixed", "pcr5", "pcr6", "dpcr", "mdpcr"
RULES = (
    "conjunctive",
    "dempster",
    "dempster_contour",
    "yager",
    "disjunctive",
    "florea",
    *TUPLE_RULES,
    "average",
    "murphy",
    "cautious",
    "bold",
)
_TAKEN_BY = {"alpha": ("dpcr", "mdpcr"), "delta": ("mixed", "mdpcr"), "lam": ("florea",)}


@dataclass(frozen=True)
class Rule:
    """A combination rule with its options resolved. Every tuple rule is stored as a special case of MDPCR.

    Attributes
    ----------
    alpha : float, "pairwise" or "per_source"
        The fraction of a conflicting tuple's mass that goes back to its members. The rest goes to their union.
    delta : "min", "jaccard" or None
        How to measure the fraction of an intersecting tuple's mass that goes to the union.
    lam : float or None
        For Florea's rule: the parameter of the logarithmic form, or None for the symmetric form.
    """

    name: str
    alpha: float | str
    delta: str | None
    lam: float | None

    def florea_weights(self, conflict: Any) -> tuple[Any, Any]:
        """Return the weights of the conjunctive and the disjunctive combination."""
        if self.lam is None:
            weight = (1 - conflict) / (1 - conflict + conflict**2)
        else:
            weight = (log(1 + self.lam) - np.log(conflict + self.lam)) / log((1 + self.lam) / self.lam)
        return weight, 1 - (1 - conflict) * weight


def rule_named(name: str, alpha: Any = None, delta: Any = None, lam: Any = None) -> Rule:
    """Check a rule's options, and fill in their defaults."""
    require_choice(name, RULES, "rule")
    for option, value in {"alpha": alpha, "delta": delta, "lam": lam}.items():
        if value is not None and name not in _TAKEN_BY[option]:
            raise ValueError(
                f"The rule {name!r} has no {option}. That is an option of {' and '.join(_TAKEN_BY[option])}."
            )
    if alpha is None:
        alpha = {"pcr5": 1.0, "pcr6": 1.0, "dpcr": "pairwise", "mdpcr": "per_source"}.get(name, 0.0)
    if alpha not in ("pairwise", "per_source") and not (isinstance(alpha, Real) and 0 <= float(alpha) <= 1):
        raise ValueError(f"alpha is {show(alpha)}. Give 'pairwise', 'per_source', or a number from 0 to 1.")
    if name in _TAKEN_BY["delta"]:
        delta = "min" if delta is None else delta
        require_choice(delta, ("min", "jaccard"), "delta")
    if lam is not None and not (isinstance(lam, Real) and 0 < float(lam) < np.inf):
        raise ValueError(f"lam is {show(lam)}. Give a positive number, or None for the symmetric form.")
    return Rule(name, alpha, delta, None if lam is None else float(lam))
