"""Measure what each source adds to the fusion, and detect sources that have begun to fail since training."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import NOTABLE_SHARE, STRONG_EVIDENCE
from consilience.models.trust.messages import Messages, combine
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

# If the rows cannot tell which of two sources failed, this ridge penalty divides the faults between them.
_RIDGE = 0.1
# The cost of `changes` is quadratic in the number of sources, so with many the training rows are subsampled.
_WATCHED_CELLS, _FEWEST_WATCHED = 10**8, 100


def _mean(values: Array, weights: Floats) -> Floats:
    """Average over the last axis. With no weight, the answer is NaN."""
    total = weights.sum(axis=-1)
    return (values * weights).sum(axis=-1) / np.where(total > 0, total, np.nan)


def _accuracies(reports: Reports) -> Floats:
    return _mean(reports.probabilities.argmax(axis=2) == reports.labels, reports.present * reports.weights)


def _auc(probabilities: Floats, labels: Integers, weights: Floats) -> float:
    """Return the area under the ROC curve of each class against the rest, averaged over the classes."""
    areas = [
        roc_auc_score(labels == label, probabilities[:, label], sample_weight=weights)
        for label in np.unique(labels)
        if (labels != label).any()
    ]
    return float(np.mean(areas)) if areas else np.nan


def merits(parameters: Parameters, reports: Reports) -> dict[str, Floats]:
    """Return each source's `accuracy` and `auc` as the only source, and its `gain`: the rise in log loss without it."""
    messages = Messages(replace(parameters, prior=parameters.trust.class_shares), reports)
    sources = np.arange(len(reports.present))

    def loss(without: int) -> Floats:
        return _mean(messages.losses(reports.present & (sources != without)[:, None]), reports.weights)

    areas = [
        _auc(probabilities[present], reports.labels[present], reports.weights[present])
        for probabilities, present in zip(reports.probabilities, reports.present, strict=True)
    ]
    return {
        "accuracy": _accuracies(reports),
        "auc": np.array(areas),
        "gain": np.array(list(map(loss, sources.tolist()))) - loss(-1),
    }


def changes(parameters: Parameters, old: Reports, new: Reports) -> dict[str, Array]:
    """Estimate, without labels, the fraction of each source's `new` reports that have become unrelated to the class.

    A failing source disagrees more with the others, but then they also disagree more with it. So each source in turn is
    permuted in the `old` rows, to see how much that raises every source's disagreement. Non-negative least squares then
    fits the observed rises with the simulated ones. The old rows must be weighted to the new class distribution, since
    sources agree more on some classes than on others.
    """
    sources, kept, classes = old.probabilities.shape
    rng = np.random.default_rng(0)
    rows = min(kept, max(_WATCHED_CELLS // (sources**2 * classes), _FEWEST_WATCHED))
    # The old rows get the new rows' patterns of missing sources, so that the two are comparable.
    old = old.take(rng.choice(kept, rows, replace=False))
    old = replace(old, present=old.present & new.present[:, rng.integers(new.present.shape[1], size=rows)])
    (usual, usual_error), (now, error) = _disagreement(parameters, old), _disagreement(parameters, new)
    noise, missing = STRONG_EVIDENCE * np.hypot(error, usual_error), 1 - new.present.mean(axis=1)
    seen = ~np.isnan(now - usual)
    if not (np.abs(now - usual) > noise).any():
        unseen = np.where(seen[:sources], 0, np.nan)
        return {"missing": missing, "new_faults": unseen, "failing": np.zeros(sources, dtype=bool)}
    rises = np.zeros((len(usual), sources))
    for source, present in enumerate(old.present):
        donors = np.tile(np.arange(rows), (sources, 1))
        donors[source, present] = rng.permutation(donors[source, present])
        rises[:, source] = np.nan_to_num(_disagreement(parameters, old.from_donors(donors))[0] - usual)
    # A failure shows in the source's own disagreement or, if it contributes only through a term, in that of the terms.
    own, joint = np.abs(np.diag(rises)), np.abs(rises[-1])
    system = np.vstack([rises * seen[:, None], np.diag(_RIDGE * np.maximum(own, joint) + 1e-6)])
    shares = np.minimum(nnls(system, np.append(np.nan_to_num(now - usual), np.zeros(sources)))[0], 1)
    shares = np.where(seen[:sources], shares, np.nan)
    is_significant = (shares * own > noise[:sources]) | ((joint > own) & (now[-1] - usual[-1] > noise[-1]))
    return {"missing": missing, "new_faults": shares, "failing": (shares > NOTABLE_SHARE) & is_significant}


def _disagreement(parameters: Parameters, reports: Reports) -> tuple[Floats, Floats]:
    """Return the mean probability, at even prior odds, that each source's report is unrelated, and its standard error.

    A last entry has the same for the combined message of the terms. It is NaN if there are no terms.
    """
    parameters = replace(parameters, prior=parameters.trust.class_shares)
    messages, nu = Messages(parameters, reports).sent(reports.present)
    tempered = nu[..., None] * messages
    product = np.log(parameters.prior) + tempered.sum(axis=0)
    fused = combine(parameters, reports, messages, nu) if parameters.terms else product
    joint = softmax(fused - product + np.log(parameters.prior), axis=1) / parameters.prior
    others = softmax(np.concatenate([product - tempered, product[None]]), axis=2)
    unrelated = 1 / (1 + (others * np.concatenate([np.exp(messages), joint[None]])).sum(axis=2))
    present = np.vstack([reports.present, np.full(len(product), bool(parameters.terms))])
    weights = (present & (reports.present.sum(axis=0) > 1)) * (1.0 if reports.weights is None else reports.weights)
    mean = _mean(unrelated, weights)
    variance = _mean((unrelated - mean[:, None]) ** 2, weights)
    return mean, np.sqrt(variance * _mean(weights, weights) / np.maximum(weights.sum(axis=1), 1e-300))
