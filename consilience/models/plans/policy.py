"""The policy of a plan: which move to make at each set of asked sources, given their reports."""

from dataclasses import dataclass

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers

STOP = -1
# With more classes than this, the features include only the risk of the decision, and not the class probabilities.
_MOST_CLASSES = 12
_KNOTS = np.array([0, 0.01, 0.03, 0.07, 0.15, 0.25, 0.4, 0.6])


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The moves at each of the `sets`, which is a (sets, sources) boolean array sorted by size.

    `moves` has the positions of the sets that may follow each one, or STOP. `weights` map the `features` to the
    expected cost of each move, and the cheapest is taken.
    """

    sets: Booleans
    moves: tuple[Integers, ...]
    weights: tuple[Floats, ...]

    def position(self, asked: Booleans) -> Integers:
        """Return the position of the largest set within each row of the (rows, sources) `asked`, or -1."""
        within = ~(~asked @ self.sets.T)
        return np.where(within.any(axis=1), len(self.sets) - 1 - within[:, ::-1].argmax(axis=1), -1)

    def sources(self, asked: Booleans, described: Floats) -> Integers:
        """Return the source to ask next in each row, or STOP. The free ones come first."""
        position = self.position(asked)
        wanted = np.tile(self.sets[0], (len(asked), 1))
        for at in np.unique(position[position >= 0]).tolist():
            rows = position == at
            weights = self.weights[at]
            moves = self.moves[at][(described[rows, : len(weights)] @ weights).argmin(axis=1)]
            wanted[rows] = self.sets[np.where(moves == STOP, at, moves)]
        wanted &= ~asked
        return np.where(wanted.any(axis=1), wanted.argmax(axis=1), STOP)


def features(probability: Floats, cost: Floats, context: Floats) -> Floats:
    """Return the policy's features for each row.

    They are a constant, a linear spline of the best decision's risk (its expected cost), the margin to the second best,
    and the `context` and the class probabilities, each also multiplied by the risk.
    """
    risks = np.partition(probability @ cost, 1, axis=1)[:, :2] / _usual_mistake(cost)
    risk = risks[:, :1]
    parts = [
        np.ones_like(risk),
        np.maximum(risk - _KNOTS, 0),
        np.minimum(risks[:, 1:] - risk, 1),
        context,
        context * risk,
    ]
    if probability.shape[1] <= _MOST_CLASSES:
        parts += [probability, probability * risk]
    return np.hstack(parts)


def _usual_mistake(cost: Floats) -> float:
    """Return the scale of the risks: the worst-case cost of the minimax decision."""
    return float(np.abs(cost).max(axis=0).min()) or float(np.abs(cost).max()) or 1.0
