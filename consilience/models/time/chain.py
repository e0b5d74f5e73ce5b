"""What a fusion knows about time. `step.py` has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.records import stored

CONDITIONS = ("sound", "unrelated", "frozen")
#: A run of equal readings is one stage older each time its length doubles.
RUN_STAGES = 2 ** np.arange(1, 9)
# A class that the prior rules out keeps this share in the chain, which divides by it.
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
    """How the class and the sources' health carry over from one row to the next.

    Attributes
    ----------
    prior, transitions
        The share of each class, and the (classes, classes) chance of the next. The transitions preserve the shares.
    persistence
        The share of the link between two rows that survives each further step of time between them.
    novelty
        The exponent of a row's evidence in the chain: how much of it the row before had not already said.
    reliance, blind_reliance
        The chain's share of the answer, beside the row's own; and that share where no sound source reports.
    health_prior, health_transitions, health_persistence
        The same as for the class, over the `CONDITIONS`.
    steadiness, response
        For each source, how far its report foretells its next one, and how readily it follows the class.
    suspicion
        How much a source's disagreement counts against its health, from 0 to 1.
    repeats, repeat_rows, run_stages
        The chance that a working source repeats its reading exactly. Each source has a block of rows that starts at its
        `repeat_rows`, with one for each state, or for each class that a classifier may favour. The columns are stages.
    ignored_below, trusted_above
        Between these chances of being sound, a source's weight rises from 0 to 1.
    interval, dated
        The usual time between rows, if the training rows had time stamps. It is in seconds if they were dates.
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
        """Return the chain as it looks when time runs the other way."""
        return replace(
            self,
            transitions=_reversed(self.transitions, self.prior),
            health_transitions=_reversed(self.health_transitions, self.health_prior),
        )

    def suits(self, sizes: Sequence[int]) -> bool:
        """Tell whether `repeats` has the blocks for sources with so many states or classes."""
        shape = sum(sizes), len(self.run_stages) + 1
        return bool(self.repeats.shape == shape and np.array_equal(self.repeat_rows, np.cumsum(sizes) - sizes))

    def with_prior(self, prior: Floats) -> Self:
        return replace(self, **balanced(self.prior[:, None] * self.transitions, prior))


def balanced(pairs: Floats, prior: Floats) -> dict[str, Any]:
    """Scale positive counts of (class, next class) pairs until both margins are the `prior`. Return a chain's parts.

    Then a row about which nothing is known gets the prior, as it does without time.
    """
    prior = np.maximum(prior, _LEAST_SHARE) / np.maximum(prior, _LEAST_SHARE).sum()
    pairs = pairs * np.sqrt(np.outer(prior / pairs.sum(axis=1), prior / pairs.sum(axis=0)))
    for _ in range(_BALANCING_ROUNDS):
        pairs = pairs * (prior / pairs.sum(axis=0))
        pairs = pairs * (prior / pairs.sum(axis=1))[:, None]
    # Scaling converges slowly when classes last long. What is still astray is moved in one go (Altschuler et al. 2017).
    pairs = pairs * np.minimum(prior / pairs.sum(axis=0), 1)
    short, wanted = (np.maximum(prior - pairs.sum(axis=axis), 0) for axis in (1, 0))
    pairs = pairs + np.outer(short, wanted / (wanted.sum() or 1))
    by_chance = prior @ prior
    persistence = np.clip((np.trace(pairs) - by_chance) / max(1 - by_chance, _LEAST_SHARE), _LEAST_SHARE, 1 - 1e-9)
    return {"prior": prior, "transitions": pairs / pairs.sum(axis=1, keepdims=True), "persistence": float(persistence)}


def _reversed(transitions: Floats, shares: Floats) -> Floats:
    return np.ascontiguousarray((transitions * shares[:, None] / shares).T)
