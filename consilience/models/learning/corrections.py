"""Fit the corrections of the belief engine to labelled, held-out rows."""

from dataclasses import replace
from typing import Final, Literal, get_args

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.evidence.estimation import Confusion, Kind, corrected_contours, least_squares
from consilience.evidence.pipeline import Pipeline
from consilience.evidence.sets import rounded
from consilience.models.learning.failures import DROPOUT_SHARE
from consilience.models.learning.significance import wins
from consilience.models.learning.trust import BIAS_SD, SHARPNESS_SD
from consilience.models.trust.corrections import BeliefRule, Correction, contours_of
from consilience.models.trust.messages import LEAST_MESSAGE, Messages
from consilience.models.trust.parameters import Parameters, is_revision
from consilience.models.trust.reports import Reports, States

#: In fitting the rule's inverse temperature, the weight of its ranking of the classes beside its probabilities.
RANKING_WEIGHT: Final = 8.0

# The rule is run a dozen times in fit, on as many rows as make about this much work, within these bounds.
_TRIAL_WORK, _TRIAL_ROWS = 2_000_000, (200, 2000)
# A ranking is scored at the best of these inverse temperatures.
_POWERS = np.geomspace(0.7, 8, 15)


def learn_belief_rule(
    parameters: Parameters,
    reports: Reports,
    pipeline: Pipeline,
    correction: Correction | None,
    groups: dict[int, Integers],
    *,
    calibrate: bool,
) -> BeliefRule:
    """Fit the `correction`, and the calibration of the rule's answer. Terms that revise that answer come after both."""
    parameters = replace(parameters, terms=tuple(term for term in parameters.terms if not is_revision(term)))
    rule = _corrected(parameters, reports, pipeline, correction, groups, calibrate=calibrate)
    labelled = reports.labelled()
    if not calibrate or not len(labelled.labels) or len(labelled.present) < 2:
        return rule
    # Importance sampling: a rare class is oversampled, and its weights are lowered to match.
    favour = labelled.weights * parameters.trust.class_shares[labelled.labels] ** -0.5
    rows = np.clip(_TRIAL_WORK * 10 // pipeline.work(len(labelled.present)), *_TRIAL_ROWS)
    chances = np.minimum(favour * rows / favour.sum(), 1)
    drawn = np.random.default_rng(0).random(len(chances)) < chances
    return _with_calibration(
        rule, Messages(parameters, replace(labelled, weights=labelled.weights / chances).take(drawn))
    )


def _with_calibration(rule: BeliefRule, messages: Messages) -> BeliefRule:
    """Fit the step from pignistic to calibrated probabilities, on rows as they are and with sources left out."""
    reports, parameters = messages.reports, messages.parameters
    fewer = reports.present & (np.random.default_rng(0).random(reports.present.shape) < 0.6)
    pignistic = np.concatenate([rule.fused(messages, present) for present in (reports.present, fewer)])
    present_count = np.append(reports.present.sum(axis=0), fewer.sum(axis=0))
    labels = np.tile(reports.labels, 2)
    weights = (
        reports.weights / reports.weights.mean() * (parameters.prior / parameters.trust.class_shares)[reports.labels]
    )
    weights = np.append(weights, weights * DROPOUT_SHARE) * (present_count > 1)
    logs = np.log(pignistic + LEAST_MESSAGE)
    truth = np.eye(pignistic.shape[1])[labels]
    log_sources = np.log(np.maximum(present_count, 1) / 2)
    spreads = np.append([1.0, 0.5], np.full(pignistic.shape[1], BIAS_SD))

    def loss(x: Floats, spreads: Floats) -> tuple[float, Floats]:
        probability = replace(rule, calibration=x * spreads).calibrated(pignistic, present_count)
        pull = weights[:, None] * (probability - truth)
        by_power = (pull * logs).sum(axis=1) * np.exp(x[0] * spreads[0] + x[1] * spreads[1] * log_sources)
        gradient = np.append([by_power.sum(), by_power @ log_sources], pull.sum(axis=0))
        return x @ x / 2 - weights @ np.log((probability * truth).sum(axis=1) + 1e-300), gradient * spreads + x

    # A bias that is only noise would overturn close decisions, so the Bayesian information criterion must favour it.
    classes = pignistic.shape[1]
    without_bias = np.append(spreads[:2], np.zeros(classes))
    bounds = [(-4, 4)] * 2 + [(None, None)] * classes
    plain, biased = (
        minimize(loss, np.zeros_like(spreads), args=(choice,), method="L-BFGS-B", jac=True, bounds=bounds)
        for choice in (without_bias, spreads)
    )
    needs_bias = plain.fun - biased.fun > (classes - 1) / 2 * np.log(len(reports.labels))
    return replace(rule, calibration=biased.x * spreads if needs_bias else plain.x * without_bias)


def _corrected(
    parameters: Parameters,
    reports: Reports,
    pipeline: Pipeline,
    correction: Correction | None,
    groups: dict[int, Integers],
    *,
    calibrate: bool,
) -> BeliefRule:
    reports, sources, by_row = reports.labelled(), len(reports.present), correction in ("auto", "discount")
    rule = BeliefRule(
        pipeline=pipeline,
        sharpness=1.0 if calibrate else None,
        reliability=None if by_row else np.ones(sources),
        tempers_prior=True,
        groups=groups,
    )
    if not len(reports.labels):
        if not by_row and correction is not None:
            raise ValueError(
                f"The correction {correction!r} is lneeds_bias from labels. Give y, or use correction='auto'."
            )
        return rule
    trial_rows = int(np.clip(_TRIAL_WORK // pipeline.work(sources), *_TRIAL_ROWS))
    shuffled = np.random.default_rng(0).permutation(len(reports.labels))
    if calibrate and sources > 1:
        as_trained = replace(parameters, prior=parameters.trust.class_shares)
        rule = _sharpened(rule, Messages(as_trained, reports.take(shuffled[:trial_rows])))
    if correction in (None, "discount"):
        return rule
    probabilities = rule.inputs(Messages(parameters, reports), reports.present).probabilities
    if correction == "contextual":
        contexts = [
            _contexts(probabilities[present, source], reports.labels[present], reports.weights[present])
            for source, present in enumerate(reports.present)
        ]
        return replace(rule, contexts=tuple(contexts))
    confusions = _confusions(probabilities, reports)
    if correction in ("accuracy", "sincerity"):
        betas = [1.0 if c is None else c.accuracy if correction == "accuracy" else c.sincerity()[0] for c in confusions]
        return replace(rule, reliability=np.array(betas))
    if correction == "auto":
        tested, trained_on = np.split(shuffled, [min(trial_rows, len(shuffled) // 2)])
        candidate = replace(rule, confusions=_confusions(probabilities[trained_on], reports.take(trained_on)))
        if not _is_better(candidate, rule, Messages(parameters, reports.take(tested))):
            return rule
    beta: Literal["global", "contextual"] = "contextual" if correction == "contextual_confusion" else "global"
    return replace(rule, confusions=confusions, confusion_beta=beta)


def _sharpened(rule: BeliefRule, messages: Messages) -> BeliefRule:
    """Fit the inverse temperature of the rule's inputs, since each rule sharpens or softens them in its own way.

    The PCR rules rank best when their input is so soft that their output is underconfident. Ranking matters more, so
    most of the loss is the Brier score that the output would have after the best temperature scaling.
    """
    reports = messages.reports
    truth = np.eye(len(messages.parameters.prior))[reports.labels]
    weights = reports.weights / reports.weights.mean()

    def brier(probability: Floats) -> float:
        return float(weights @ ((probability - truth) ** 2).sum(axis=1))

    def loss(log_sharpness: float) -> float:
        fused = replace(rule, sharpness=float(np.exp(log_sharpness))).fused(messages, reports.present)
        best = min(brier(softmax(power * np.log(fused + LEAST_MESSAGE), axis=1)) for power in _POWERS)
        return brier(fused) + RANKING_WEIGHT * best + (log_sharpness / SHARPNESS_SD) ** 2 / 2

    return replace(rule, sharpness=float(np.exp(minimize_scalar(loss, bounds=(-2, 3), options={"xatol": 0.03}).x)))


def _confusions(probabilities: Floats, reports: Reports) -> tuple[Confusion | None, ...]:
    decisions = np.where(reports.present, rounded(probabilities).argmax(axis=2).T, -1)
    shape = (probabilities.shape[2], probabilities.shape[2])
    matrices = [States(decided).counts(reports.labels, reports.weights, shape).T for decided in decisions]
    return tuple(Confusion(counts) if counts.any() else None for counts in matrices)


def _is_better(candidate: BeliefRule, current: BeliefRule, messages: Messages) -> bool:
    reports = messages.reports
    new, old = (rule.fused(messages, reports.present).argmax(axis=1) == reports.labels for rule in (candidate, current))
    return wins(new.astype(int) - old, reports.weights)


def _contexts(probabilities: Floats, labels: Integers, weights: Floats) -> tuple[Kind, Floats]:
    """Choose among discounting, reinforcement and negating, by two-fold cross-validation."""
    contours = contours_of(probabilities)
    truth = labels[:, None] == np.arange(probabilities.shape[1])
    half = np.random.default_rng(0).random(len(weights)) < 0.5

    def held_out_loss(kind: Kind, rows: Booleans) -> float:
        betas = least_squares(contours[rows], truth[rows], kind, weights[rows])
        errors = corrected_contours(contours[~rows], betas, kind) - truth[~rows]
        return float(weights[~rows] @ (errors**2).sum(axis=1))

    kind = min(get_args(Kind), key=lambda kind: held_out_loss(kind, half) + held_out_loss(kind, ~half))
    return kind, least_squares(contours, truth, kind, weights)
