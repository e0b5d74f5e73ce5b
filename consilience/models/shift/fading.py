"""Out-of-distribution shrinkage: where a row's reports are unlike training, shrink towards their geometric mean.

With z_i the centred log probabilities of source i, and mu_ic and v_i their class means and variance on held-out rows:

    D = min over classes c of the mean of |z_i - mu_ic|^2 / v_i over the sources, without the farthest source
    w = (D^3 + least * reach^3) / (D^3 + reach^3)
    answer = (1 - w) * fused + w * softmax(sharpness * mean of z_i)

The geometric mean (a logarithmic opinion pool) does not depend on the learned trust, so drift cannot invalidate it. The
farthest source is left out of D because the fusion already tolerates one failed source. The term's message is the ratio
of the answer to the fused posterior.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, Self

import numpy as np
from array_api_compat import array_namespace
from sklearn.metrics import average_precision_score

from consilience.core.arrays import clipped, log_softmax, safe_log
from consilience.core.compiling import Kernels
from consilience.core.numerics import Floats
from consilience.core.records import stored
from consilience.models.constants import NOTABLE_SHARE, TELLING_ROWS
from consilience.models.data.training import FOLDS
from consilience.models.learning.failures import Simulator, real_rows
from consilience.models.learning.significance import wins
from consilience.models.learning.trust import MOST_SHIFT_UNKNOWNS
from consilience.models.trust.corrections import BeliefRule
from consilience.models.trust.messages import LEAST_MESSAGE, Messages
from consilience.models.trust.parameters import HeldOut, Parameters, TermInputs
from consilience.models.trust.reports import MANY_CLASSES, Reports

#: A mean of several opinions is underconfident, and this inverse temperature partly corrects that.
MEAN_SHARPNESS: Final = 1.4
#: The accuracy that the shrinkage may cost on held-out rows.
ACCURACY_COST: Final = 0.001
#: The log loss that it may cost, as a fraction of the held-out log loss plus half a nat.
LOSS_COST: Final = 0.01
#: At most this fraction of the held-out rows may be farther away than `reach`.
MOST_FADED: Final = 0.2

# An offset is added to probabilities before taking logarithms, since the smallest are mostly noise. It is the first
# number, or less if the total over the classes would exceed the second.
_LEAST_PROBABILITY, _MOST_ADDED = 0.01, 0.08
_REACHES_TRIED = 16
# The fused log posterior is floored at this in the message's denominator, so that the ratio cannot overflow.
_LEAST_LOG = -100.0
_KERNELS = Kernels("consilience.models.shift.fading_kernels")


def _kernels_for(values: Any) -> Any:
    """Return the Numba kernels if they suit these `values`, whose last axis is the class, or else None."""
    return (
        _KERNELS.for_work(values.size) if isinstance(values, np.ndarray) and values.shape[-1] >= MANY_CLASSES else None
    )


def _offset(classes: int) -> float:
    return min(_LEAST_PROBABILITY, _MOST_ADDED / classes)


def centred_logs(probabilities: Any) -> Any:
    """Return the centred log-ratio transform of probabilities whose last axis is the class."""
    xp = array_namespace(probabilities)
    logs = xp.log(probabilities + _offset(probabilities.shape[-1]))
    return logs - xp.sum(logs, axis=-1, keepdims=True) / probabilities.shape[-1]


@stored(means="sources classes classes", precisions="sources")
@dataclass(frozen=True, kw_only=True)
class FadingTerm:
    """The term that applies the shrinkage.

    `means` has mu by source and class, and `precisions` has 1 / v. `reach` is the distance at which about half of the
    weight goes to the geometric mean, and `least` is its weight at distance 0.
    """

    name: ClassVar[str] = "fading"
    means: Any
    precisions: Any
    reach: float = 1.0
    least: float = 0.0
    sharpness: float = MEAN_SHARPNESS

    @property
    def width(self) -> int:
        return 2 * self.means.shape[0] * self.means.shape[1]

    def suits(self, sizes: Sequence[int]) -> bool:
        return bool(self.reach > 0 and 0 <= self.least < 1)

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        reports, presence = inputs.reports, inputs.presence
        xp = array_namespace(presence)
        logits = xp.log(inputs.class_shares) + xp.sum(inputs.tempered, axis=0) + inputs.earlier
        mean, distance = self._mean_and_distance(reports, presence)
        # The distance leaves one source out, so the term needs at least two.
        exponent = clipped(xp.sum(presence, axis=0) - 1, 0.0, 1.0)
        if kernels := _kernels_for(logits):
            logits, mean = map(np.ascontiguousarray, (logits, mean))
            return kernels.log_ratio(logits, mean, *self._weights(distance), _LEAST_LOG), exponent
        log_fused = log_softmax(logits)
        return safe_log(self._answer(xp.exp(log_fused), mean, distance)) - clipped(log_fused, _LEAST_LOG), exponent

    def faded(self, fused: Any, parameters: Parameters, reports: Reports, present: Any) -> Any:
        """Apply the shrinkage to probabilities that were fused outside the network, as by the belief engine."""
        xp = array_namespace(fused)
        presence = xp.astype(present, fused.dtype)
        mean, distance = self._mean_and_distance(reports, presence)
        mean = mean * (parameters.prior / parameters.trust.class_shares)
        answer = self._answer(fused, mean / xp.sum(mean, axis=1, keepdims=True), distance)
        return xp.where(xp.sum(presence, axis=0)[:, None] > 1, answer, fused)

    def _mean_and_distance(self, reports: Reports, presence: Any) -> tuple[Any, Any]:
        """Return the sources' (rows, classes) geometric mean, and the distance D of each row."""
        if kernels := _kernels_for(reports.probabilities):
            arrays = map(np.ascontiguousarray, (reports.probabilities, presence, self.means, self.precisions))
            return kernels.mean_and_distance(*arrays, _offset(self.means.shape[1]), self.sharpness)
        # The arrays are laid out as (sources, classes, rows), so that NumPy's inner loops are long.
        xp = array_namespace(presence)
        logs, count = centred_logs(reports.probabilities).mT, xp.sum(presence, axis=0)
        mean = xp.sum(logs * presence[:, None, :], axis=0) / clipped(count, 1.0)
        mean = xp.exp(self.sharpness * mean)
        squares = (-2 * self.means) @ logs
        squares += xp.sum(logs * logs, axis=1, keepdims=True)
        squares += xp.sum(self.means * self.means, axis=2, keepdims=True)
        squares = squares * (self.precisions[:, None] * presence)[:, None, :]
        distance = clipped(xp.min(xp.sum(squares, axis=0) - xp.max(squares, axis=0), axis=0), 0.0)
        return (mean / xp.sum(mean, axis=0)).mT, distance / clipped(count - 1, 1.0)

    def _weights(self, distance: Any) -> tuple[Any, Any]:
        """Return each row's mixture weights: 1 - w for the fused posterior, and w for the geometric mean."""
        ratio = distance / self.reach
        cube = ratio * ratio * ratio
        return (1 - self.least) / (1 + cube), (cube + self.least) / (1 + cube)

    def _answer(self, fused: Any, mean: Any, distance: Any) -> Any:
        fused_weight, mean_weight = self._weights(distance[:, None])
        return fused_weight * fused + mean_weight * mean

    @classmethod
    def fit(cls, held_out: HeldOut, rule: BeliefRule | None = None) -> Self | None:
        """Choose the shortest `reach` that costs almost nothing on held-out rows, fused by the network or a `rule`.

        A fusion of only votes and categories gets no such term, since their values cannot be out of distribution.
        """
        parameters, sources = held_out.parameters, held_out.sources
        has_numbers = any(source.states_ is None or source.ordered for source in sources)
        is_feasible = len(sources) * len(held_out.classes) ** 2 <= MOST_SHIFT_UNKNOWNS
        if not (held_out.settings.fading and has_numbers and is_feasible):
            return None
        is_used = (parameters.trust.nu_alone > 0)[:, None]
        reports = held_out.reports.take(np.flatnonzero((held_out.reports.present & is_used).sum(axis=0) > 1))
        if len(reports.labels) < 2 * TELLING_ROWS:
            return None
        term = cls._from_reports(reports)
        simulator = Simulator(reports, held_out.settings.order, np.random.default_rng(held_out.settings.seed))
        failed = reports.from_donors(simulator.failed(real_rows(reports).donors, several=1.0))

        def parts(rows: Reports) -> tuple[Floats, Floats, Floats]:
            messages = Messages(parameters, rows)
            fused = rule.fused(messages, rows.present) if rule else np.exp(messages.log_posterior(rows.present))
            return fused, *term._mean_and_distance(rows, 1.0 * (rows.present & is_used))

        (fused, mean, distance), failing = parts(reports), parts(failed)
        if not distance.any():
            return None
        shortest = np.quantile(distance[distance > 0], 1 - MOST_FADED)
        # With only n groups in training, a new group is more extreme than all of them with probability 1 / (n + 1).
        groups = len(np.unique(held_out.reports.folds))
        least = 1 / (groups + 1) if groups < FOLDS else 0.0
        for reach in np.geomspace(shortest, 2 * distance.max(), _REACHES_TRIED):
            candidate = replace(term, reach=float(reach))
            # The mean is less robust than the fusion, so it must not dominate in rows where a few sources fail.
            is_fragile = _loses_accuracy(candidate._answer(*failing), failing[0], failed)
            if not (is_fragile or _costs_much(candidate._answer(fused, mean, distance), fused, reports)):
                return replace(candidate, least=least)
        return None

    @classmethod
    def _from_reports(cls, reports: Reports) -> Self:
        """Estimate mu and v. Each class mean is shrunk towards the source's overall mean by one pseudo-row."""
        logs = centred_logs(reports.probabilities)
        weights = reports.present * (reports.weights / reports.weights.mean())
        by_class = (reports.labels == np.arange(logs.shape[2])[:, None]) * weights[:, None, :]
        sums, totals = by_class @ logs, by_class.sum(axis=2, keepdims=True)
        overall = sums.sum(axis=1, keepdims=True) / np.maximum(totals.sum(axis=1, keepdims=True), 1)
        means = (sums + overall) / (totals + 1)
        squares = ((logs - means[:, reports.labels]) ** 2).sum(axis=2)
        # A pseudo-row at unit distance keeps the variance of a flawless source from being 0.
        return cls(means=means, precisions=(weights.sum(axis=1) + 1) / ((weights * squares).sum(axis=1) + 1))


def _loses_accuracy(faded: Floats, fused: Floats, reports: Reports) -> bool:
    """Test for a loss of accuracy. The observed loss is noisy, so it is averaged with the loss that `fused` expects."""
    old, new, rows = fused.argmax(axis=1), faded.argmax(axis=1), np.arange(len(fused))
    lost = (1.0 * (old == reports.labels) - (new == reports.labels) + fused[rows, old] - fused[rows, new]) / 2
    return wins(lost, reports.weights, margin=ACCURACY_COST)


def _costs_much(faded: Floats, fused: Floats, reports: Reports) -> bool:
    """Tell whether the shrinkage costs too much log loss, accuracy, or average precision of a rare class."""
    labels, weights, rows = reports.labels, reports.weights, np.arange(len(reports.labels))
    before, after = (np.average(-np.log(p[rows, labels] + LEAST_MESSAGE), weights=weights) for p in (fused, faded))
    if after - before > LOSS_COST * (before + 0.5) or _loses_accuracy(faded, fused, reports):
        return True
    # The rows of a rare class are unusual by nature, and losing them would barely change the log loss or the accuracy.
    counts = np.bincount(labels, weights)
    rare = np.flatnonzero((counts > 0) & (counts < NOTABLE_SHARE * counts.mean()))
    precisions = [
        [average_precision_score(labels == label, p[:, label], sample_weight=weights) for p in (fused, faded)]
        for label in rare[np.argsort(-counts[rare])[:1]]
    ]
    return any(before - after > ACCURACY_COST for before, after in precisions)


def without_fading(parameters: Parameters) -> Parameters:
    """Remove the shrinkage term. It lowers the confidence on changed rows, and so would hide a change from a test."""
    return replace(parameters, terms=tuple(term for term in parameters.terms if not isinstance(term, FadingTerm)))
