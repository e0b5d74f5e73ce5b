"""A `BeliefFusion` with the rule "dempster_contour", in the array API.

The engine's steps, in `trust/corrections.py` and `evidence`, sort and update arrays in place, which an ONNX graph
cannot do. Every export is checked against them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like, log_softmax, safe_log
from consilience.evidence.estimation import corrected_contours
from consilience.models.model import FittedModel
from consilience.models.trust.corrections import BeliefRule, revised
from consilience.models.trust.explanation import faults_of
from consilience.models.trust.messages import LEAST_MESSAGE, exponents, log_messages
from consilience.models.trust.parameters import Parameters, TermInputs, is_revision
from consilience.models.trust.reports import Reports

RULE = "dempster_contour"
# Probabilities within this relative difference count as tied, to allow for rounding in single precision.
_TIE = 1e-6


def contour_outputs(
    model: FittedModel, parameters: Parameters, reports: Reports, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Compute the graph's outputs. Dempster's rule on singletons is the product of the sources' contour functions."""
    rule, trust = model.belief, parameters.trust
    assert rule is not None
    xp = array_namespace(reports.probabilities)
    nu, alone = exponents(trust, reports.present)
    messages = log_messages(trust, reports.probabilities, alone)
    fault = faults_of(parameters, reports, messages, nu)

    def term_inputs(nu: Any) -> TermInputs:
        return TermInputs(reports, nu[..., None] * messages, xp.astype(nu > 0, nu.dtype), trust.class_shares)

    terms = [term.message(term_inputs(nu)) for term in parameters.terms if not is_revision(term)]
    if rule.sharpness is None:
        odds = reports.probabilities * (parameters.prior / trust.class_shares)
    else:
        odds = _tempered(rule, parameters, reports, terms)
    totals = xp.sum(odds, axis=2, keepdims=True)
    probabilities = odds / xp.where(totals > 0, totals, 1.0)
    corrected = xp.stack([_corrected(rule, at, probabilities[at, ...]) for at in range(len(model.sources))])
    present = reports.present & (totals[..., 0] > 0)
    reliability = xp.where(present, _reliability(rule, fault.mT, nu, terms), 0.0)[..., None]
    contours = reliability * _contours(corrected, rule.pipeline.construction) + (1 - reliability)

    # As in the engine, a row in total conflict is treated as one with no source present.
    present = present & xp.any(xp.all(contours > 0, axis=0), axis=1)
    count = xp.sum(xp.astype(present, nu.dtype), axis=0)[:, None]
    pignistic = xp.where(count > 0, xp.exp(log_softmax(xp.sum(safe_log(contours), axis=0))), parameters.prior)
    probability = _calibrated(rule, pignistic, count)
    for term in filter(is_revision, parameters.terms):
        probability = revised(probability, term, term_inputs(xp.where(present, nu, 0.0)), parameters.prior)
    if rule.fading is not None:
        probability = like(nu, rule.fading).faded(probability, parameters, reports, present)
    return {"probability": probability, "fault": fault}


def _reliability(rule: BeliefRule, fault: Any, nu: Any, terms: list[tuple[Any, Any]]) -> Any:
    """Return the (sources, rows) factors by which the masses are discounted, as in `BeliefRule.inputs`."""
    if rule.reliability is not None:
        return like(nu, rule.reliability[:, None])
    xp = array_namespace(fault)
    discount = xp.clip(fault - xp.min(xp.where(nu > 0, fault, 1.0), axis=0), min=0.0)
    for _, exponent in terms:
        discount = discount * (1 - exponent)
    return 1 - discount


def _calibrated(rule: BeliefRule, pignistic: Any, count: Any) -> Any:
    """This is `BeliefRule.calibrated` in the array API."""
    if rule.calibration is None:
        return pignistic
    xp = array_namespace(pignistic)
    a, b = rule.calibration[:2].tolist()
    logits = xp.exp(a + b * safe_log(count / 2, 0.5)) * xp.log(pignistic + LEAST_MESSAGE)
    return xp.where(count > 1, xp.exp(log_softmax(logits + like(pignistic, rule.calibration[2:]))), pignistic)


def _tempered(rule: BeliefRule, parameters: Parameters, reports: Reports, terms: list[tuple[Any, Any]]) -> Any:
    """Return each source's (rows, classes) probabilities, with its exponent, the terms and the prior applied."""
    xp, trust = array_namespace(reports.probabilities), parameters.trust
    nu, alone = exponents(trust, reports.present)
    present = xp.astype(reports.present, nu.dtype)
    count = xp.clip(xp.sum(present, axis=0), min=1.0)
    power = xp.where(count > 1, xp.full_like(count, float(rule.sharpness or 0)), 1.0)
    logits = log_messages(replace(trust, allowance=0 * trust.allowance), reports.probabilities, alone)
    logits = logits * (nu * power)[..., None]
    receivers = present * like(nu, 1.0 - np.isin(np.arange(len(reports.by_source)), list(rule.groups))[:, None])
    for message, exponent in terms:
        logits = (
            logits + (power * exponent * receivers / xp.clip(xp.sum(receivers, axis=0), min=1.0))[..., None] * message
        )
    logits = logits + safe_log(parameters.prior) * ((power if rule.tempers_prior else 1) / count)[:, None]
    return xp.exp(log_softmax(logits))


def _corrected(rule: BeliefRule, source: int, probabilities: Any) -> Any:
    """Apply a source's corrections. Each is affine, so its coefficients are found by evaluating it at a few points."""
    xp, classes = array_namespace(probabilities), len(rule.pipeline.frame)
    if rule.confusions and (confusion := rule.confusions[source]) is not None:
        table = confusion.correct(np.eye(classes), beta=rule.confusion_beta)
        kept, moved = like(probabilities, (np.diag(table)[:, None], table * (1 - np.eye(classes))))
        best = probabilities >= (1 - _TIE) * xp.max(probabilities, axis=1, keepdims=True)
        decision = xp.argmax(xp.astype(best, xp.int32), axis=1)
        probabilities = xp.take(kept, decision, axis=0) * probabilities + xp.take(moved, decision, axis=0)
    if rule.contexts:
        kind, betas = rule.contexts[source]
        low, high = like(probabilities, tuple(corrected_contours(np.full(classes, x), betas, kind) for x in (0.0, 1.0)))
        contours = low + (high - low) * _contours(probabilities, "ratio") + LEAST_MESSAGE
        probabilities = contours / xp.sum(contours, axis=1, keepdims=True)
    if source in rule.groups:
        alike = rule.groups[source][:, None] == rule.groups[source]
        probabilities = probabilities @ like(probabilities, alike / alike.sum(axis=0))
    return probabilities


def _contours(probabilities: Any, construction: str) -> Any:
    """Return the plausibility of each class, on the last axis, under the mass that `from_probabilities` makes."""
    xp = array_namespace(probabilities)
    own, others = probabilities[..., :, None], probabilities[..., None, :]
    if construction == "inverse_pignistic":
        return xp.sum(xp.minimum(own, others), axis=-1)
    if construction == "cumulative":
        return xp.sum(xp.where(others <= own * (1 + _TIE), others, 0.0), axis=-1)
    if construction == "ratio":
        return probabilities / xp.clip(xp.max(probabilities, axis=-1, keepdims=True), min=LEAST_MESSAGE)
    return probabilities
