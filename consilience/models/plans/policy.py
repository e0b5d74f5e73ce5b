"""What a plan does at each set of sources, given what they said."""

from dataclasses import dataclass

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers

STOP = -1
# With more classes than this, a plan heeds only how sure the answer is, and not which it is.
_MOST_CLASSES = 12
_KNOTS = np.array([0, 0.01, 0.03, 0.07, 0.15, 0.25, 0.4, 0.6])


@dataclass(frozen=True, kw_only=True)
class Policy:
    """For each of the (sets, sources) `sets`: the sets that it may move to, or STOP, and how to choose among them.

    `weights` turn `features` into the expected cost of each move, of which the least is taken.
    """

    sets: Booleans
    moves: tuple[Integers, ...]
    weights: tuple[Floats, ...]

    def position(self, asked: Booleans) -> Integers:
        """Return, for each row of (rows, sources), the largest set that has been asked, or -1."""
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
    """Describe each row by a constant, the risk of its answer, the runner-up's, its classes and its `context`."""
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
    """The cost of a mistake that sets the scale of risks: the dearest that the most cautious decision can make."""
    return float(np.abs(cost).max(axis=0).min()) or float(np.abs(cost).max()) or 1.0
