"""What each source is worth, and whether it has changed since training."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from consilience.core.numerics import Array, Booleans, Floats
from consilience.models.trust.model import Trust
from consilience.models.trust.sample import Replay, Sample

# With fewer rows, a good source may well be right on all of them.
_SUSPICIOUS_ROWS = 50
# A source is failing if at least this share of its reports have gone bad, and that is this many standard errors.
_FAILING_SHARE, _FAILING_ERRORS = 0.1, 3.0
# Where the rows cannot tell which of two sources failed, this ridge shares the blame.
_RIDGE = 0.1
# Watching sources costs the square of their number, so many sources get fewer rows.
_WATCHED_CELLS, _FEWEST_WATCHED = 10**8, 100


def _mean(values: Array, weights: Floats) -> Floats:
    """Average over the last axis. With no weight, the answer is NaN."""
    total = weights.sum(axis=-1)
    return (values * weights).sum(axis=-1) / np.where(total > 0, total, np.nan)


def accuracies(sample: Sample) -> Floats:
    weights = sample.present * sample.weights * (sample.labels >= 0)
    return _mean(sample.probabilities.argmax(axis=2) == sample.labels, weights)


def flawless(sample: Sample) -> Booleans:
    """Mark the sources that are so accurate that they have probably seen these rows before."""
    return (accuracies(sample) >= 0.999) & ((sample.present & (sample.labels >= 0)).sum(axis=1) >= _SUSPICIOUS_ROWS)


def merits(sample: Sample, trust: Trust) -> dict[str, Floats]:
    """Return each source's `accuracy` alone, and its `gain`: the rise in the fusion's log loss without it."""
    sample = sample.take(sample.labels >= 0)
    replay, sources, rows = Replay(sample, trust), len(sample.present), np.arange(len(sample.labels))

    def loss(without: int) -> Floats:
        present = sample.present & (np.arange(sources) != without)[:, None]
        return _mean(-replay.log_posterior(present, sample.mix)[rows, sample.labels], sample.weights)

    return {"accuracy": accuracies(sample), "gain": np.array([loss(source) for source in range(sources)]) - loss(-1)}


def changes(old: Sample, new: Sample, trust: Trust) -> dict[str, Array]:
    """Estimate, without labels, the share of each source's `new` reports that have become unrelated to the class.

    A failing source disagrees more with the others, but then they disagree more with it too. So the rise in everyone's
    disagreement is matched to the rises that the `old` rows show when each source in turn is made to fail.
    """
    if not len(new.labels) or not len(old.labels):
        raise ValueError("To look for changes, both X and the rows given to fit must hold at least one row.")
    sources, _, classes = old.probabilities.shape
    rng = np.random.default_rng(0)
    rows = min(len(old.labels), max(_WATCHED_CELLS // (sources**2 * classes), _FEWEST_WATCHED))
    # Weights differ after forgetting, and the old rows are compared with the same sources missing as the new.
    drawn = rng.choice(len(old.labels), rows, replace=False, p=old.weights / old.weights.sum())
    old = old.take(drawn)
    old = replace(old, present=old.present & new.present[:, rng.integers(len(new.labels), size=rows)])
    (usual, usual_error), (now, error) = _disagreement(old, trust), _disagreement(new, trust)
    rises = np.zeros((sources, sources))
    for source, heard in enumerate(old.present):
        failed = old.probabilities.copy()
        failed[source, heard] = rng.permutation(failed[source, heard])
        rises[:, source] = _disagreement(replace(old, probabilities=failed), trust)[0] - usual
    rises, own = np.nan_to_num(rises), np.abs(np.diag(rises))
    seen = ~np.isnan(now - usual)
    system = np.vstack([rises * seen[:, None], _RIDGE * np.diag(np.nan_to_num(own)) + 1e-6 * np.eye(sources)])
    shares = np.minimum(nnls(system, np.append(np.nan_to_num(now - usual), np.zeros(sources)))[0], 1)
    shares = np.where(seen, shares, np.nan)
    failing = (shares > _FAILING_SHARE) & (shares * own > _FAILING_ERRORS * np.hypot(error, usual_error))
    return {"missing": 1 - new.present.mean(axis=1), "new_faults": shares, "failing": failing}


def _disagreement(sample: Sample, trust: Trust) -> tuple[Floats, Floats]:
    """For each source, the mean chance that its report is unrelated, at even prior odds, and its standard error."""
    messages, nu = Replay(sample, trust).sent(sample.present)
    tempered = nu[..., None] * messages
    others = softmax(np.log(sample.mix) + tempered.sum(axis=0) - tempered, axis=2)
    unrelated = 1 / (1 + (others * np.exp(messages)).sum(axis=2))
    weights = (sample.present & (sample.present.sum(axis=0) > 1)) * sample.weights
    mean = _mean(unrelated, weights)
    return mean, np.sqrt(
        _mean((unrelated - mean[:, None]) ** 2, weights) * _mean(weights, weights) / weights.sum(axis=1)
    )
