"""Simulated recordings, and the exact joint of class and health, written out."""

from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import softmax

import consilience as cs
from consilience.models.time.step import evidence_alone

CLASSES = np.array(["rest", "run", "walk"])


def lasting(rows, rng, classes=3, stay=0.95):
    """A class that is drawn anew in a share of the rows."""
    return rng.integers(classes, size=rows)[np.cumsum(rng.random(rows) > stay) - 1]


def recorded(rows, seed, length=200, stay=0.95):
    """Return X, y and recordings, with two numbers, a vote and a classifier, each of which errs anew in each row."""
    rng = np.random.default_rng(seed)
    y = lasting(rows, rng, stay=stay)
    X = pd.DataFrame({"pulse": rng.normal(y, 0.8), "sway": rng.normal(y, 0.8)})
    X["guess"] = CLASSES[np.where(rng.random(rows) < 0.6, y, rng.integers(3, size=rows))]
    X[[f"camera.{label}" for label in CLASSES]] = softmax(rng.normal(size=(rows, 3)) + 1.5 * np.eye(3)[y], axis=1)
    return X, CLASSES[y], np.arange(rows) // length


def factors(fusion, X):
    """Return the (rows, sources, classes, 3) likelihood of each report of one recording, given class and condition."""
    model, chain = fusion.model_, fusion.model_.chain
    batch, shares = model.read(X), model.trust.class_shares
    reports = model.reports(batch)
    evidence = evidence_alone(model.trust, reports.probabilities, reports.present)
    result = np.ones((batch.rows, len(model.sources), len(shares), 3))
    for source, name in enumerate(model.sources):
        readings, values, last, run = batch.readings(name).values, reports.by_source[source].values, None, 0
        for row in np.flatnonzero(reports.present[source]):
            run, last = run + 1 if np.array_equal(readings[row], last) else 0, readings[row]
            now, steadiness = evidence[source, row], chain.steadiness[source] * (row > 0)
            news = now / (1 - steadiness + steadiness * (shares * now * evidence[source, row - 1]).sum()) - 1
            news *= np.where((news > 0) & (run == 0), 1, chain.suspicion)
            kind = values[row] if values.ndim == 1 else values[row].argmax()
            chance = chain.repeats[chain.repeat_rows[source] + kind, min(int(np.log2(max(run, 1))), 8)]
            result[row, source, :, 0], result[row, source, :, 2] = 1 + chain.response[source] * news, (run > 0) / chance
    return result


def exact_health(fusion, X):
    """Return the filtered and the smoothed (rows, sources, 3) health, over all classes × 3 ** sources joint states."""
    chain, likelihoods = fusion.model_.chain, factors(fusion, X)
    rows, sources, classes, _ = likelihoods.shape
    label, *conditions = np.array(list(product(range(classes), *[range(3)] * sources))).T
    heard = np.prod([likelihoods[:, at, label, own] for at, own in enumerate(conditions)], axis=0)
    moves = reduce(np.kron, [chain.transitions, *[chain.health_transitions] * sources])
    forward, backward = np.empty_like(heard), np.ones_like(heard)
    belief = reduce(np.kron, [chain.prior, *[chain.health_prior] * sources])
    for row in range(rows):
        belief = (belief @ moves if row else belief) * heard[row]
        forward[row] = belief = belief / belief.sum()
    for row in range(rows - 2, -1, -1):
        backward[row] = moves @ (backward[row + 1] * heard[row + 1])
        backward[row] /= backward[row].sum()
    smoothed = forward * backward / (forward * backward).sum(axis=1, keepdims=True)
    return [np.stack([joint @ np.eye(3)[own] for own in conditions], axis=1) for joint in (forward, smoothed)]


def health_errors(sources, rows):
    """Return the errors of the filter's and the smoother's `fault`, as one source after another fails."""
    rng = np.random.default_rng(sources)
    y = lasting(2000 + rows, rng)
    X = pd.DataFrame({f"sensor{at}": rng.normal(y, 0.5) for at in range(sources)})
    fusion = cs.BayesFusion().fit(X[:2000], y[:2000], sequences=np.arange(2000) // 250)
    readings = X[2000:].to_numpy().copy()
    for turn, start in enumerate(range(50, rows - 100, 150)):
        source = turn % sources
        readings[start : start + 100, source] = (
            X.iloc[start : start + 100, source] if turn % 4 < 3 else readings[start, source]
        )
    X = pd.DataFrame(readings, columns=X.columns)
    ours = [fusion.infer(X, sequences=0, look_ahead=ahead)["health"].to_numpy() for ahead in (False, True)]
    return [np.abs(mine - exact)[..., 0] for mine, exact in zip(ours, exact_health(fusion, X), strict=True)]
