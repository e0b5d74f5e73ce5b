"""A `BeliefFusion` with the rule "dempster_contour", in the array API.

The engine's corrections and masses, in `evidence`, sort arrays and update them in place, which an ONNX graph cannot
do. So they are written again here, and every export is checked against them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like, log_softmax, safe_log
from consilience.evidence.estimation import corrected_contours
from consilience.models.model import FittedModel
from consilience.models.trust.corrections import BeliefRule, added_terms, reliability_by_row
from consilience.models.trust.explanation import faults_of
from consilience.models.trust.messages import LEAST_MESSAGE, exponents, log_messages
from consilience.models.trust.parameters import Parameters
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
    terms = added_terms(parameters, reports, messages, nu)
    odds = rule.odds(parameters, reports, reports.present, terms)
    totals = xp.sum(odds, axis=2, keepdims=True)
    probabilities = odds / xp.where(totals > 0, totals, 1.0)
    corrected = xp.stack([_corrected(rule, at, probabilities[at, ...]) for at in range(len(model.sources))])
    present = reports.present & (totals[..., 0] > 0)
    if rule.reliability is None:
        reliability = reliability_by_row(fault, (nu > 0).mT, terms).mT
    else:
        reliability = like(nu, rule.reliability[:, None])
    reliability = xp.where(present, reliability, 0.0)[..., None]
    contours = reliability * _contours(corrected, rule.pipeline.construction) + (1 - reliability)

    # As in the engine, a row in total conflict is treated as one with no source present.
    present = present & xp.any(xp.all(contours > 0, axis=0), axis=1)
    product = xp.exp(log_softmax(xp.sum(safe_log(contours), axis=0)))
    pignistic = xp.where(xp.any(present, axis=0)[:, None], product, parameters.prior)
    probability = rule.answer(pignistic, parameters, reports, present)
    return {"probability": probability, "fault": fault}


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
