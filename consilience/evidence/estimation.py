"""Learn a correction from a source's outputs on labelled rows that it was not trained on."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from consilience.core.numerics import Array, Floats
from consilience.core.wording import require_choice, require_known
from consilience.evidence.mass import Mass, on_one_frame
from consilience.evidence.sets import rounded

Kind = Literal["discount", "reinforce", "negate"]
# Below this sum of squares the examples do not determine a beta, and it is left at 1.
_NO_LEVERAGE = 1e-24


class Confusion:
    """A source's confusion matrix, and the corrections that can be estimated from it.

    Parameters
    ----------
    counts : array, shape (classes, classes)
        `counts[k][l]` is the number of decisions k whose true class is l. This is the transpose of scikit-learn's
        layout.

    Examples
    --------
    >>> confusion = Confusion([[8, 2], [0, 10]])
    >>> confusion.accuracy, confusion.precision
    (0.9, array([0.8, 1. ]))
    """

    def __init__(self, counts: ArrayLike) -> None:
        self.counts = counts = np.array(counts, dtype=float)
        square = counts.ndim == 2 and counts.shape[0] == counts.shape[1]
        if not (square and np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
            raise ValueError("A confusion matrix is square, and holds finite counts, none negative and not all 0.")

    @classmethod
    def of(cls, decisions: Sequence[Hashable], truths: Sequence[Hashable], frame: Sequence[Hashable]) -> Self:
        """Build the matrix from decisions and true classes.

        Parameters
        ----------
        decisions, truths : sequence, shape (rows,)
            The decided and the true class of each row.
        frame : sequence
            All the classes, in the order of the matrix.

        Returns
        -------
        Confusion
        """
        require_known({*decisions, *truths}, frame, noun="class of the frame", where="A decision or truth")
        if len(decisions) != len(truths):
            raise ValueError(f"There are {len(decisions)} decisions but {len(truths)} truths. Give both for each row.")
        positions, counts = {label: at for at, label in enumerate(frame)}, np.zeros((len(frame), len(frame)))
        np.add.at(counts, ([positions[label] for label in decisions], [positions[label] for label in truths]), 1)
        return cls(counts)

    @property
    def accuracy(self) -> float:
        """The fraction of correct decisions, which can serve as the beta of `discount`."""
        return float(np.trace(self.counts) / self.counts.sum())

    @property
    def precision(self) -> Floats:
        """The precision of each class, of shape (classes,). A class that was never decided gets the accuracy."""
        return self._right_among(self.counts.sum(axis=1))

    @property
    def recall(self) -> Floats:
        """The recall of each class, of shape (classes,), which can serve as the betas of `contextual_discount`."""
        return self._right_among(self.counts.sum(axis=0))

    def _right_among(self, totals: Floats) -> Floats:
        return np.divide(np.diag(self.counts), totals, out=np.full(len(totals), self.accuracy), where=totals > 0)

    def sincerity(self, estimate: Literal["pignistic", "bayesian", "dempster"] = "pignistic") -> tuple[float, float]:
        """Estimate the arguments of the function `sincerity`.

        Parameters
        ----------
        estimate : {"pignistic", "bayesian", "dempster"}, default "pignistic"
            With the error rate e on N rows, "bayesian" gives (1 - e, e), and "dempster" that times N / (N + 1).
            "pignistic" gives (1 - 2e, 0) or (0, 2e - 1), whichever is not negative.

        Returns
        -------
        truthful, lying : float
        """
        require_choice(estimate, ("pignistic", "bayesian", "dempster"), "estimate")
        right, rows = self.accuracy, float(self.counts.sum())
        if estimate == "pignistic":
            return max(2 * right - 1, 0.0), max(1 - 2 * right, 0.0)
        committed = 1.0 if estimate == "bayesian" else rows / (rows + 1)
        return right * committed, (1 - right) * committed

    def correct(
        self,
        probabilities: ArrayLike,
        *,
        beta: Literal["global", "contextual"] = "global",
        scope: Literal["decision", "each"] = "decision",
        spread: Literal["uniform", "counts"] = "uniform",
    ) -> Floats:
        """Correct probabilities by the confusion-set method of Coquin et al. (2020).

        The fraction 1 - beta moves to the classes that have been mistaken for the decided one. That can overturn a
        confident and correct decision, so check on held-out rows that it helps.

        Parameters
        ----------
        probabilities : array, shape (classes,) or (rows, classes)
            The source's probabilities.
        beta : {"global", "contextual"}, default "global"
            Whether beta is the accuracy, or the precision of the decided class.
        scope : {"decision", "each"}, default "decision"
            Whether the most probable class sets the correction of the whole vector, or each class moves part of its own
            probability.
        spread : {"uniform", "counts"}, default "uniform"
            Whether the confused classes receive equal parts, or parts in proportion to their counts.

        Returns
        -------
        ndarray
            The corrected probabilities, in the same shape.
        """
        require_choice(beta, ("global", "contextual"), "beta")
        require_choice(scope, ("decision", "each"), "scope")
        require_choice(spread, ("uniform", "counts"), "spread")
        probabilities, classes = np.asarray(probabilities, dtype=float), len(self.counts)
        if probabilities.shape[-1:] != (classes,):
            raise ValueError(
                f"The probabilities have the shape {probabilities.shape}, but there are {classes} classes."
            )
        confused = (self.counts > 0 if spread == "uniform" else self.counts) * (1 - np.eye(classes))
        totals = confused.sum(axis=1, keepdims=True)
        kept = np.where(totals[:, 0] > 0, self.accuracy if beta == "global" else self.precision, 1)
        moved = (1 - kept[:, None]) * confused / np.where(totals > 0, totals, 1)
        if scope == "each":
            return probabilities * kept + probabilities @ moved
        decision = rounded(probabilities).argmax(axis=-1)
        return kept[decision, None] * probabilities + moved[decision]


def fit_discount(masses: Sequence[Mass], labels: Sequence[Hashable]) -> float:
    """Fit the beta of `discount`, by least squares between the discounted contours and the one-hot labels.

    Parameters
    ----------
    masses : sequence of Mass, shape (rows,)
        One source's mass functions, all on the same frame.
    labels : sequence, shape (rows,)
        The true classes.

    Returns
    -------
    float
        The reliability beta, from 0 to 1.
    """
    contours, truth = _examples(masses, labels)
    return float(least_squares(contours.reshape(-1, 1), truth.reshape(-1, 1), "discount")[0])


def fit_contextual(masses: Sequence[Mass], labels: Sequence[Hashable], kind: Kind = "discount") -> dict[Any, float]:
    """Fit a contextual correction, by least squares between contours and one-hot labels (Pichon et al. 2016).

    Parameters
    ----------
    masses : sequence of Mass, shape (rows,)
        One source's mass functions, all on the same frame.
    labels : sequence, shape (rows,)
        The true classes.
    kind : {"discount", "reinforce", "negate"}, default "discount"
        The correction to fit.

    Returns
    -------
    dict
        The `contexts` for `contextual_<kind>`. There is one for each class: the class itself for "discount", and the
        set of all other classes for "reinforce" and "negate".
    """
    require_choice(kind, get_args(Kind), "kind")
    betas, frame = least_squares(*_examples(masses, labels), kind).tolist(), masses[0].frame
    contexts = [label if kind == "discount" else frozenset(frame) - {label} for label in frame]
    return dict(zip(contexts, betas, strict=True))


def corrected_contours(contours: Floats, betas: Floats | float, kind: Kind) -> Floats:
    """Return the contours after a correction with one context for each class, without building any mass."""
    at_zero = {"discount": np.ones_like(contours), "reinforce": np.zeros_like(contours), "negate": 1 - contours}[kind]
    return at_zero + betas * (contours - at_zero)


def least_squares(contours: Floats, truth: Array, kind: Kind, weights: Floats | None = None) -> Floats:
    """Return each class's beta, from (examples, classes) contours and one-hot labels."""
    at_zero = corrected_contours(contours, 0.0, kind)
    weighted = (contours - at_zero) * (1 if weights is None else weights[:, None])
    leverage, pull = (weighted * (contours - at_zero)).sum(axis=0), (weighted * (truth - at_zero)).sum(axis=0)
    return np.clip(np.divide(pull, leverage, out=np.ones(len(pull)), where=leverage > _NO_LEVERAGE), 0, 1)


def _examples(masses: Sequence[Mass], labels: Sequence[Hashable]) -> tuple[Floats, Array]:
    masses = on_one_frame(masses)
    if len(masses) != len(labels):
        raise ValueError(f"There are {len(masses)} masses but {len(labels)} labels. Give one label for each mass.")
    require_known(labels, masses[0].frame, noun="class of the frame", where="A label")
    truth = [[label == other for other in masses[0].frame] for label in labels]
    return np.array([mass.contour() for mass in masses]), np.array(truth)
