"""What each source is worth, and whether it has changed since training."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import NOTABLE_SHARE, STRONG_EVIDENCE
from consilience.models.trust.messages import Messages
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

# Where the rows cannot tell which of two sources failed, this ridge shares the blame.
_RIDGE = 0.1
# Watching sources costs the square of their number, so many sources get fewer rows.
_WATCHED_CELLS, _FEWEST_WATCHED = 10**8, 100
_MIX_ROUNDS = 50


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
    """Return each source's `accuracy` and `auc` alone, and its `gain`: the rise in the fusion's log loss without it."""
    messages = Messages(replace(parameters, prior=parameters.trust.class_shares), reports)
    sources = np.arange(len(reports.present))

    def loss(without: int) -> Floats:
        return _mean(messages.losses(reports.present & (sources != without)[:, None]), reports.weights)

    areas = [
        _auc(probabilities[heard], reports.labels[heard], reports.weights[heard])
        for probabilities, heard in zip(reports.probabilities, reports.present, strict=True)
    ]
    return {
        "accuracy": _accuracies(reports),
        "auc": np.array(areas),
        "gain": np.array(list(map(loss, sources.tolist()))) - loss(-1),
    }


def changes(parameters: Parameters, old: Reports, new: Reports) -> dict[str, Array]:
    """Estimate, without labels, the share of each source's `new` reports that have become unrelated to the class.

    A failing source disagrees more with the others, but then they disagree more with it too. So the rise in everyone's
    disagreement is matched to the rises that the `old` rows show when each source in turn is made to fail.
    """
    if not new.present.size or not old.present.size:
        raise ValueError("To look for changes, both X and the rows given to fit must hold at least one row.")
    sources, kept, classes = old.probabilities.shape
    rng = np.random.default_rng(0)
    rows = min(kept, max(_WATCHED_CELLS // (sources**2 * classes), _FEWEST_WATCHED))
    # Weights differ after forgetting, and the old rows are compared with the same sources missing as the new.
    old = old.take(rng.choice(kept, rows, replace=False, p=old.weights / old.weights.sum()))
    old = replace(old, present=old.present & new.present[:, rng.integers(new.present.shape[1], size=rows)])
    old = _in_the_mix_of(new, old, parameters)
    (usual, usual_error), (now, error) = _disagreement(parameters, old), _disagreement(parameters, new)
    noise, missing = STRONG_EVIDENCE * np.hypot(error, usual_error), 1 - new.present.mean(axis=1)
    seen = ~np.isnan(now - usual)
    rises = np.zeros((sources, sources))
    if not (np.abs(now - usual) > noise).any():
        return {"missing": missing, "new_faults": np.where(seen, 0, np.nan), "failing": np.zeros(sources, dtype=bool)}
    for source, heard in enumerate(old.present):
        failed = old.probabilities.copy()
        failed[source, heard] = rng.permutation(failed[source, heard])
        rises[:, source] = np.nan_to_num(_disagreement(parameters, replace(old, probabilities=failed))[0] - usual)
    self_rise = np.abs(np.diag(rises))
    system = np.vstack([rises * seen[:, None], _RIDGE * np.diag(self_rise) + 1e-6 * np.eye(sources)])
    shares = np.minimum(nnls(system, np.append(np.nan_to_num(now - usual), np.zeros(sources)))[0], 1)
    shares = np.where(seen, shares, np.nan)
    failing = (shares > NOTABLE_SHARE) & (shares * self_rise > noise)
    return {"missing": missing, "new_faults": shares, "failing": failing}


def _in_the_mix_of(new: Reports, old: Reports, parameters: Parameters) -> Reports:
    """Weigh the old rows to the new rows' mix of classes, since sources agree more on some classes than on others.

    The mix is found by expectation maximisation (Saerens, Latinne and Decaestecker 2002).
    """
    shares = parameters.trust.class_shares
    then, now = (
        np.exp(Messages(replace(parameters, prior=shares), rows).log_posterior(rows.present)) for rows in (old, new)
    )
    ratios = np.ones(len(shares))
    for _ in range(_MIX_ROUNDS):
        ratios = ratios * (now / (now @ ratios)[:, None]).mean(axis=0) / shares
    return replace(old, weights=old.weights * np.where(old.labels >= 0, ratios[old.labels], then @ ratios))


def _disagreement(parameters: Parameters, reports: Reports) -> tuple[Floats, Floats]:
    """For each source, the mean chance that its report is unrelated, at even prior odds, and its standard error."""
    messages, nu = Messages(parameters, reports).sent(reports.present)
    tempered = nu[..., None] * messages
    others = softmax(np.log(parameters.trust.class_shares) + tempered.sum(axis=0) - tempered, axis=2)
    unrelated = 1 / (1 + (others * np.exp(messages)).sum(axis=2))
    weights = (reports.present & (reports.present.sum(axis=0) > 1)) * (
        1.0 if reports.weights is None else reports.weights
    )
    mean = _mean(unrelated, weights)
    variance = _mean((unrelated - mean[:, None]) ** 2, weights)
    return mean, np.sqrt(variance * _mean(weights, weights) / weights.sum(axis=1))
