"""Learn a correction from a source's answers on labelled rows that it was not trained on."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np

from consilience.core.numerics import Array, Floats
from consilience.core.wording import require_choice, require_known
from consilience.evidence.mass import Mass, on_one_frame
from consilience.evidence.sets import rounded

Kind = Literal["discount", "reinforce", "negate"]
# Below this, the examples say nothing of a beta, and it is left at 1.
_NO_LEVERAGE = 1e-24


class Confusion:
    """A source's confusion matrix, and the corrections that it gives.

    `counts[k][l]` is the number of decisions k whose truth is l: the transpose of scikit-learn's layout.
    """

    def __init__(self, counts: Any) -> None:
        self.counts = counts = np.array(counts, dtype=float)
        square = counts.ndim == 2 and counts.shape[0] == counts.shape[1]
        if not (square and np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
            raise ValueError("A confusion matrix is square, and holds finite counts, none negative and not all 0.")

    @classmethod
    def of(cls, decisions: Sequence[Hashable], truths: Sequence[Hashable], frame: Sequence[Hashable]) -> Self:
        """Count pairs of classes."""
        require_known({*decisions, *truths}, frame, noun="class of the frame", where="A decision or truth")
        if len(decisions) != len(truths):
            raise ValueError(f"There are {len(decisions)} decisions but {len(truths)} truths. Give one of each a row.")
        positions, counts = {label: at for at, label in enumerate(frame)}, np.zeros((len(frame), len(frame)))
        np.add.at(counts, ([positions[label] for label in decisions], [positions[label] for label in truths]), 1)
        return cls(counts)

    @property
    def accuracy(self) -> float:
        """The beta for `discount`."""
        return float(np.trace(self.counts) / self.counts.sum())

    @property
    def precision(self) -> Floats:
        """For each decision, the share that were right: its sincerity. One never made gets the accuracy."""
        return self._right_among(self.counts.sum(axis=1))

    @property
    def recall(self) -> Floats:
        """For each true class, the share that were found: the betas for `contextual_discount`."""
        return self._right_among(self.counts.sum(axis=0))

    def _right_among(self, totals: Floats) -> Floats:
        return np.divide(np.diag(self.counts), totals, out=np.full(len(totals), self.accuracy), where=totals > 0)

    def sincerity(self, estimate: Literal["pignistic", "bayesian", "dempster"] = "pignistic") -> tuple[float, float]:
        """Return (truthful, lying) for `sincerity`.

        With the error rate e on N rows, these are (1 - e, e) for "bayesian"; that times N / (N + 1) for "dempster";
        and for "pignistic", 1 - 2e as truthful or 2e - 1 as lying, whichever is positive.
        """
        require_choice(estimate, ("pignistic", "bayesian", "dempster"), "estimate")
        right, rows = self.accuracy, float(self.counts.sum())
        if estimate == "pignistic":
            return max(2 * right - 1, 0.0), max(1 - 2 * right, 0.0)
        committed = 1.0 if estimate == "bayesian" else rows / (rows + 1)
        return right * committed, (1 - right) * committed

    def correct(
        self,
        probabilities: Any,
        *,
        beta: Literal["global", "contextual"] = "global",
        scope: Literal["decision", "each"] = "decision",
        spread: Literal["uniform", "counts"] = "uniform",
    ) -> Floats:
        """Apply the confusion-set method of Coquin et al. (2020) to a vector of probabilities, or to rows of them.

        The share 1 - beta goes to the classes that the decision was ever mistaken for. That can overturn a confident
        and right decision, so check on held-out rows that it helps.

        Parameters
        ----------
        beta : the accuracy, or the precision of the decision
        scope : move a share of everything as the top class dictates, or let each class hand over its own
        spread : share equally among the confused classes, or by their counts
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
        trust = np.where(totals[:, 0] > 0, self.accuracy if beta == "global" else self.precision, 1)
        handed = (1 - trust[:, None]) * confused / np.where(totals > 0, totals, 1)
        if scope == "each":
            return probabilities * trust + probabilities @ handed
        decision = rounded(probabilities).argmax(axis=-1)
        return trust[decision, None] * probabilities + handed[decision]


def fit_discount(masses: Sequence[Mass], labels: Sequence[Hashable]) -> float:
    """Return the beta for `discount` that brings the contours nearest to the labels, by least squares."""
    contours, truth = _examples(masses, labels)
    return float(least_squares(contours.reshape(-1, 1), truth.reshape(-1, 1), "discount")[0])


def fit_contextual(masses: Sequence[Mass], labels: Sequence[Hashable], kind: Kind = "discount") -> dict[Any, float]:
    """Return the contexts for `contextual_<kind>` that bring the contours nearest to the labels (Pichon et al. 2016).

    There is one for each class: the class itself for "discount", and all other classes for "reinforce" and "negate".
    """
    require_choice(kind, get_args(Kind), "kind")
    betas, frame = least_squares(*_examples(masses, labels), kind).tolist(), masses[0].frame
    contexts = [label if kind == "discount" else frozenset(frame) - {label} for label in frame]
    return dict(zip(contexts, betas, strict=True))


def corrected_contours(contours: Floats, betas: Floats | float, kind: Kind) -> Floats:
    """Return the contours after a correction with one context for each class. No mass need be built."""
    untrusted = {"discount": np.ones_like(contours), "reinforce": np.zeros_like(contours), "negate": 1 - contours}[kind]
    return untrusted + betas * (contours - untrusted)


def least_squares(contours: Floats, truth: Array, kind: Kind, weights: Floats | None = None) -> Floats:
    """Return each class's beta, from (examples, classes) contours and one-hot labels."""
    untrusted = corrected_contours(contours, 0.0, kind)
    weighted = (contours - untrusted) * (1 if weights is None else weights[:, None])
    leverage, pull = (weighted * (contours - untrusted)).sum(axis=0), (weighted * (truth - untrusted)).sum(axis=0)
    return np.clip(np.divide(pull, leverage, out=np.ones(len(pull)), where=leverage > _NO_LEVERAGE), 0, 1)


def _examples(masses: Sequence[Mass], labels: Sequence[Hashable]) -> tuple[Floats, Array]:
    masses = on_one_frame(masses)
    if len(masses) != len(labels):
        raise ValueError(f"There are {len(masses)} masses but {len(labels)} labels. Give one label a mass.")
    require_known(labels, masses[0].frame, noun="class of the frame", where="A label")
    truth = [[label == other for other in masses[0].frame] for label in labels]
    return np.array([mass.contour() for mass in masses]), np.array(truth)
