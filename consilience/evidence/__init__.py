"""Belief functions on named classes: masses, their corrections and approximations, combination and decision.

>>> m = Mass({"oak": 0.6, ("oak", "elm"): 0.3, ("oak", "elm", "ash"): 0.1}, frame=["oak", "elm", "ash"])
>>> combine([m, Mass({"elm": 1}, m.frame)], rule="yager")
Mass({'elm': 0.4, ('oak', 'elm', 'ash'): 0.6}, frame=['oak', 'elm', 'ash'])
"""

from consilience.evidence.approximation import inner, klx, outer, summation
from consilience.evidence.construction import from_probabilities
from consilience.evidence.correction import (
    contextual_discount,
    contextual_negate,
    contextual_reinforce,
    contextual_relevance,
    discount,
    negate,
    sincerity,
    undiscount,
)
from consilience.evidence.decision import (
    best_act,
    best_set,
    expected_utility,
    interval_dominance,
    top,
    weak_dominance,
)
from consilience.evidence.estimation import Confusion, fit_contextual, fit_discount
from consilience.evidence.mass import Mass, TotalConflictError
from consilience.evidence.pipeline import combine_scores
from consilience.evidence.rules import combine

__all__ = [
    "Confusion",
    "Mass",
    "TotalConflictError",
    "best_act",
    "best_set",
    "combine",
    "combine_scores",
    "contextual_discount",
    "contextual_negate",
    "contextual_reinforce",
    "contextual_relevance",
    "discount",
    "expected_utility",
    "fit_contextual",
    "fit_discount",
    "from_probabilities",
    "inner",
    "interval_dominance",
    "klx",
    "negate",
    "outer",
    "sincerity",
    "summation",
    "top",
    "undiscount",
    "weak_dominance",
]
