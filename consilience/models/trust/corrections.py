"""The belief engine's steps before and after its combination rule: discounting, corrections and calibration.

The steps that take `Any` arrays are in the array API, and are traced into an export too.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import clipped, like, log_softmax, safe_log
from consilience.core.numerics import Booleans, Floats, Integers, log_of
from consilience.core.records import stored
from consilience.evidence.estimation import Confusion, Kind, corrected_contours
from consilience.evidence.pipeline import Pipeline
from consilience.evidence.tuples import PIGNISTIC
from consilience.models.trust.explanation import Sent, explain
from consilience.models.trust.messages import LEAST_MESSAGE, Messages, exponents, log_messages
from consilience.models.trust.parameters import Parameters, TermInputs, is_revision
from consilience.models.trust.reports import Reports

Correction = Literal["auto", "discount", "accuracy", "sincerity", "contextual", "confusion", "contextual_confusion"]


class MassInputs(NamedTuple):
    """Arrays over (rows, sources) and classes, and the messages behind them."""

    probabilities: Floats
    reliability: Floats
    sent: Sent


@stored(
    "BeliefRule",
    lambda rule: (
        (rule.calibration is None or len(rule.calibration) == 2 + len(rule.pipeline.frame))
        and all(len(betas) == len(rule.pipeline.frame) for _, betas in rule.contexts)
    ),
    reliability="sources",
)
@dataclass(frozen=True, kw_only=True)
class BeliefRule:
    """The corrections that turn messages into the inputs of a `pipeline`.

    Attributes
    ----------
    sharpness : float or None
        The inverse temperature in rows with several sources. If None, each source gives its own posterior unchanged.
    reliability : (sources,) array or None
        Fixed betas. If None, each report is discounted by how far its `fault` exceeds the lowest in its row.
    confusions, contexts
        For each source, what the confusion-set or the contextual correction needs, if that is on.
    calibration : (2 + classes,) array or None
        Turns pignistic probabilities into calibrated ones; see `calibrated`.
    tempers_prior : bool
        Whether the sharpness scales the prior too, without which soft messages could never lift a rare class.
    groups
        For each source that names coarser classes, a number for each class, which is equal for those that it cannot
        tell apart. They get equal probabilities, and so its mass falls on their set.
    fading : FadingTerm or None
        The out-of-distribution shrinkage of the calibrated probabilities.
    """

    pipeline: Pipeline
    sharpness: float | None
    reliability: Floats | None
    confusions: tuple[Confusion | None, ...] = ()
    confusion_beta: Literal["global", "contextual"] = "global"
    contexts: tuple[tuple[Kind, Floats], ...] = ()
    calibration: Floats | None = None
    tempers_prior: bool = False
    groups: dict[int, Integers] = field(default_factory=dict)
    fading: Any = None

    def inputs(self, messages: Messages, present: Booleans) -> MassInputs:
        """Return what the `pipeline` combines, from the reports of the (sources, rows) that are `present`."""
        parameters = messages.parameters
        logs, nu = messages.sent(present)
        sent = Sent(logs.swapaxes(0, 1), present.T.copy(), nu.T.copy(), log_of(parameters.prior))
        terms = added_terms(parameters, messages.reports, logs, nu)
        odds = self.odds(parameters, messages.reports, present, terms)
        totals = odds @ np.ones(odds.shape[2])
        probabilities = np.divide(odds.swapaxes(0, 1), np.where(totals > 0, totals, 1).T[..., None], order="C")
        sent.present[totals.T == 0] = False
        for source, confusion in enumerate(self.confusions):
            if confusion is not None:
                probabilities[:, source] = confusion.correct(probabilities[:, source], beta=self.confusion_beta)
        for source, (kind, betas) in enumerate(self.contexts):
            contours = corrected_contours(contours_of(probabilities[:, source]), betas, kind) + LEAST_MESSAGE
            probabilities[:, source] = contours / contours.sum(axis=1, keepdims=True)
        for source, groups in self.groups.items():
            alike = groups[:, None] == groups
            probabilities[:, source] = probabilities[:, source] @ (alike / alike.sum(axis=0))
        if self.reliability is not None:
            return MassInputs(probabilities, np.broadcast_to(self.reliability, sent.nu.shape), sent)
        unranked = np.zeros(len(sent.nu), dtype=np.intp)
        fault = explain(sent, parameters.trust, unranked, unranked)[2]
        return MassInputs(probabilities, reliability_by_row(fault, sent.present & (sent.nu > 0), terms), sent)

    def calibrated(self, pignistic: Any, count: Any) -> Any:
        """In rows with a `count` of n > 1 sources, return `softmax(exp(a) * (n / 2)**b * log(pignistic) + bias)`."""
        if self.calibration is None:
            return pignistic
        xp = array_namespace(pignistic)
        a, b = self.calibration[:2].tolist()
        logits = xp.exp(a + b * safe_log(count / 2, 0.5))[:, None] * xp.log(pignistic + LEAST_MESSAGE)
        return xp.where(count[:, None] > 1, _softmax(logits + like(pignistic, self.calibration[2:])), pignistic)

    def fused(self, messages: Messages, present: Booleans) -> Floats:
        probabilities, reliability, sent = self.inputs(messages, present)
        pignistic = self.pipeline.run(probabilities, sent.present, reliability, 1)[0][:, PIGNISTIC]
        answer = self.answer(pignistic, messages.parameters, messages.reports, sent.present.T)
        return np.where(sent.present.any(axis=1, keepdims=True), answer, messages.parameters.prior)

    def answer(self, pignistic: Any, parameters: Parameters, reports: Reports, present: Any) -> Any:
        """Calibrate the pignistic probabilities from the `present` sources, and apply the pool and the shrinkage."""
        xp = array_namespace(pignistic)
        probability = self.calibrated(pignistic, xp.sum(xp.astype(present, pignistic.dtype), axis=0))
        for term in filter(is_revision, parameters.terms):
            nu, alone = exponents(parameters.trust, present)
            inputs = _term_inputs(parameters, reports, log_messages(parameters.trust, reports.probabilities, alone), nu)
            probability = _revised(probability, term, inputs, parameters.prior)
        if self.fading is None:
            return probability
        return like(pignistic, self.fading).faded(probability, parameters, reports, present)

    def odds(self, parameters: Parameters, reports: Reports, present: Any, terms: list[tuple[Any, Any]]) -> Any:
        """Return the sources' unnormalised (sources, rows, classes) probabilities, with exponents, terms and prior."""
        xp, trust = array_namespace(reports.probabilities), parameters.trust
        if self.sharpness is None:
            return reports.probabilities * (parameters.prior / trust.class_shares)
        nu, alone = exponents(trust, present)
        present = xp.astype(present, nu.dtype)
        count = clipped(xp.sum(present, axis=0), 1.0)
        # A rule that does not count copies twice needs only the exponents' ratios.
        usual = xp.ones_like(count) if self.pipeline.accumulates else clipped(xp.sum(nu, axis=0) / count, LEAST_MESSAGE)
        power = xp.where(count > 1, float(self.sharpness) / usual, 1.0)
        # Discounting takes the place of the contamination rate here.
        logits = log_messages(replace(trust, allowance=0 * trust.allowance), reports.probabilities, alone)
        logits *= (nu * power)[..., None]
        for message, exponent in terms:
            # The interaction term is divided among the sources that name the finest classes.
            finest = present * like(nu, 1.0 - np.isin(np.arange(len(reports.by_source)), list(self.groups))[:, None])
            logits += (power * exponent * finest / clipped(xp.sum(finest, axis=0), 1.0))[..., None] * message
        # The sources share the prior among them, so that it counts once.
        log_prior = xp.where(parameters.prior > 0, safe_log(parameters.prior), -np.inf)
        logits += log_prior * ((power if self.tempers_prior else 1) / count)[:, None]
        logits -= xp.max(logits, axis=2, keepdims=True)
        return xp.exp(logits)


def contours_of(probabilities: Floats) -> Floats:
    return probabilities / np.maximum(probabilities.max(axis=1, keepdims=True), LEAST_MESSAGE)


def added_terms(parameters: Parameters, reports: Reports, messages: Any, nu: Any) -> list[tuple[Any, Any]]:
    """Return the log message and the exponent of each term that adds to the sources' log `messages`."""
    terms = [term for term in parameters.terms if not is_revision(term)]
    return [term.message(_term_inputs(parameters, reports, messages, nu)) for term in terms]


def reliability_by_row(fault: Any, counted: Any, terms: list[tuple[Any, Any]]) -> Any:
    """Turn the (rows, sources) probabilities of a `fault` into the factors by which the masses are discounted."""
    xp = array_namespace(fault)
    # A probability of a fault that all sources share singles out none, and would only blur the answer.
    discount = clipped(fault - xp.min(xp.where(counted, fault, 1.0), axis=1, keepdims=True), 0.0)
    for _, exponent in terms:
        # The interaction term was trained on rows with a wrong source, and has already down-weighted it.
        discount = discount * (1 - exponent[:, None])
    return 1 - discount


def _term_inputs(parameters: Parameters, reports: Reports, messages: Any, nu: Any) -> TermInputs:
    presence = array_namespace(nu).astype(nu > 0, nu.dtype)
    return TermInputs(reports, nu[..., None] * messages, presence, parameters.trust.class_shares)


def _softmax(logits: Any) -> Any:
    xp = array_namespace(logits)
    odds = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    return odds / xp.sum(odds, axis=1, keepdims=True)


def _revised(probability: Any, term: Any, inputs: TermInputs, prior: Any) -> Any:
    """Let a term revise the (rows, classes) answer. Terms work under the class prior of training."""
    xp = array_namespace(probability)
    shift = safe_log(prior / inputs.class_shares)
    log_fused = log_softmax(safe_log(probability) - safe_log(prior / inputs.class_shares, LEAST_MESSAGE))
    answer, exponent = term.revised(xp.exp(log_fused), inputs)
    return _softmax(log_fused + exponent[:, None] * (safe_log(answer) - log_fused) + shift)
