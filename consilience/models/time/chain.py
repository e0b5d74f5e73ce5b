"""The parameters of the hidden Markov model. `step.py` has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.records import stored

CONDITIONS = ("sound", "unrelated", "frozen")
#: The lengths at which a run of equal readings enters its next stage, a column of `Chain.repeats`.
RUN_STAGES = 2 ** np.arange(1, 9)
# The chain divides by the prior, so a class that the prior rules out keeps this probability.
_LEAST_SHARE = 1e-12
_BALANCING_ROUNDS = 200


@stored(
    prior="classes",
    transitions="classes classes",
    health_prior="3",
    health_transitions="3 3",
    steadiness="sources",
    response="sources",
)
@dataclass(frozen=True, kw_only=True)
class Chain:
    """The Markov chains of the class and of the sources' health.

    Attributes
    ----------
    prior, transitions
        The class distribution, and the (classes, classes) transition matrix, whose stationary distribution it is.
    persistence
        The factor by which the link between two rows decays in each further time step. See `step.links`.
    novelty
        The evidence exponent: the power of a row's evidence in the chain. It is below 1 if errors are autocorrelated.
    reliance, blind_reliance
        The mixture weight of the chain beside the row's own posterior, and that weight where no working source reports.
    health_prior, health_transitions, health_persistence
        The same as for the class, over the `CONDITIONS`.
    steadiness, response
        For each source, how well its report predicts its next one, and how quickly it follows a change of class.
    suspicion
        How much a source's disagreement with the class counts against its health, from 0 to 1.
    repeats, repeat_rows, run_stages
        The probability that a working source repeats its reading exactly. Each source has a block of rows that starts
        at its entry in `repeat_rows`, with a row for each state, or for each class that a classifier may favour. The
        columns are the stages of a run, whose bounds are `run_stages`.
    ignored_below, trusted_above
        A source's weight rises from 0 to 1 as its probability of working rises from the first to the second.
    interval, dated
        The median time between training rows, if they had time stamps, and whether those were dates. If so, it is in
        seconds.
    """

    prior: Any
    transitions: Any
    persistence: float
    novelty: float
    reliance: float
    blind_reliance: float
    health_prior: Any
    health_transitions: Any
    health_persistence: float
    steadiness: Any
    response: Any
    suspicion: float
    repeats: Any
    repeat_rows: Any
    run_stages: Any
    ignored_below: float
    trusted_above: float
    interval: float | None = None
    dated: bool = False

    def backwards(self) -> Self:
        """Return the time-reversed chain."""
        return replace(
            self,
            transitions=_reversed(self.transitions, self.prior),
            health_transitions=_reversed(self.health_transitions, self.health_prior),
        )

    def suits(self, sizes: Sequence[int]) -> bool:
        """Tell whether `repeats` has the right blocks for sources with these numbers of states or classes."""
        shape = sum(sizes), len(self.run_stages) + 1
        return bool(self.repeats.shape == shape and np.array_equal(self.repeat_rows, np.cumsum(sizes) - sizes))

    def with_prior(self, prior: Floats) -> Self:
        """Return the chain with its transitions rescaled to another stationary distribution."""
        return replace(self, **balanced(self.prior[:, None] * self.transitions, prior))


def balanced(pairs: Floats, prior: Floats) -> dict[str, Any]:
    """Return a chain's `prior`, `transitions` and `persistence`, from positive counts of (class, next class) pairs.

    Iterative proportional fitting (Sinkhorn scaling) makes both margins equal to the `prior`. A row about which nothing
    is known then gets the prior, as it does without time.
    """
    prior = np.maximum(prior, _LEAST_SHARE) / np.maximum(prior, _LEAST_SHARE).sum()
    pairs = pairs * np.sqrt(np.outer(prior / pairs.sum(axis=1), prior / pairs.sum(axis=0)))
    for _ in range(_BALANCING_ROUNDS):
        pairs = pairs * (prior / pairs.sum(axis=0))
        pairs = pairs * (prior / pairs.sum(axis=1))[:, None]
    # Scaling converges slowly when classes last long, so a rounding step makes the margins exact (Altschuler et al.
    # 2017).
    pairs = pairs * np.minimum(prior / pairs.sum(axis=0), 1)
    short, wanted = (np.maximum(prior - pairs.sum(axis=axis), 0) for axis in (1, 0))
    pairs = pairs + np.outer(short, wanted / (wanted.sum() or 1))
    by_chance = prior @ prior
    persistence = np.clip((np.trace(pairs) - by_chance) / max(1 - by_chance, _LEAST_SHARE), _LEAST_SHARE, 1 - 1e-9)
    return {"prior": prior, "transitions": pairs / pairs.sum(axis=1, keepdims=True), "persistence": float(persistence)}


def _reversed(transitions: Floats, shares: Floats) -> Floats:
    return np.ascontiguousarray((transitions * shares[:, None] / shares).T)
