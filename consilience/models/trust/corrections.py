"""What each source tells the belief engine: probabilities to make a mass of, and how far to discount it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.special import softmax

from consilience.core.arrays import log_softmax, safe_log
from consilience.core.numerics import Booleans, Floats, Integers, log_of
from consilience.core.records import stored
from consilience.evidence.estimation import Confusion, Kind, corrected_contours
from consilience.evidence.pipeline import Pipeline
from consilience.evidence.tuples import PIGNISTIC
from consilience.models.trust.explanation import Sent, explain
from consilience.models.trust.messages import LEAST_MESSAGE, Messages, exponents, log_messages
from consilience.models.trust.parameters import TermInputs, is_revision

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
        trust, prior = messages.parameters.trust, messages.parameters.prior
        logs, nu = messages.sent(present)
        sent = Sent(logs.swapaxes(0, 1), present.T.copy(), nu.T.copy(), log_of(prior))
        terms = [
            term.message(TermInputs(messages.reports, nu[..., None] * logs, 1.0 * (nu > 0), trust.class_shares))
            for term in messages.parameters.terms
            if not is_revision(term)
        ]
        if self.sharpness is None:
            probabilities = messages.reports.probabilities * (prior / trust.class_shares)
        else:
            probabilities = self._tempered(messages, present, terms, self.sharpness)
        totals = probabilities @ np.ones(len(prior))
        probabilities = np.divide(probabilities.swapaxes(0, 1), np.where(totals > 0, totals, 1).T[..., None], order="C")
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
        fault = explain(sent, trust, unranked, unranked)[2]
        # A probability of a fault that all sources share singles out none, and would only blur the answer.
        least = np.where(sent.present & (sent.nu > 0), fault, 1).min(axis=1, keepdims=True)
        discount = np.maximum(fault - least, 0)
        for _, exponent in terms:
            # The interaction term was trained on rows with a wrong source, and has already down-weighted it.
            discount *= 1 - exponent[:, None]
        return MassInputs(probabilities, 1 - discount, sent)

    def calibrated(self, pignistic: Floats, count: Integers) -> Floats:
        """With a `count` of n > 1 sources, return `softmax(exp(a) * (n / 2)**b * log(pignistic) + bias)`."""
        if self.calibration is None:
            return pignistic
        a, b, *bias = self.calibration
        logits = np.exp(a + b * np.log(np.maximum(count, 1) / 2))[:, None] * np.log(pignistic + LEAST_MESSAGE) + bias
        return np.where(count[:, None] > 1, softmax(logits, axis=1), pignistic)

    def fused(self, messages: Messages, present: Booleans) -> Floats:
        probabilities, reliability, sent = self.inputs(messages, present)
        pignistic = self.pipeline.run(probabilities, sent.present, reliability, 1)[0][:, PIGNISTIC]
        count = sent.present.sum(axis=1)
        return np.where(count[:, None] > 0, self.answer(pignistic, messages, sent.present.T), messages.parameters.prior)

    def answer(self, pignistic: Floats, messages: Messages, present: Booleans) -> Floats:
        """Calibrate the pignistic probabilities from the `present` sources, and apply the pool and the shrinkage."""
        probability = self.calibrated(pignistic, present.sum(axis=0))
        for term in filter(is_revision, messages.parameters.terms):
            logs, nu = messages.sent(present)
            inputs = TermInputs(
                messages.reports, nu[..., None] * logs, 1.0 * (nu > 0), messages.parameters.trust.class_shares
            )
            probability = revised(probability, term, inputs, messages.parameters.prior)
        if self.fading is None:
            return probability
        return self.fading.faded(probability, messages.parameters, messages.reports, present)

    def _tempered(
        self, messages: Messages, present: Booleans, terms: list[tuple[Floats, Floats]], sharpness: float
    ) -> Floats:
        """Raise each message to its exponent. Discounting takes the place of the contamination rate here."""
        trust = messages.parameters.trust
        count = np.maximum(present.sum(axis=0), 1)
        nu, alone = exponents(trust, present)
        logits = log_messages(replace(trust, allowance=0 * trust.allowance), messages.reports.probabilities, alone)
        # A rule that does not count copies twice needs only the exponents' ratios.
        usual = 1.0 if self.pipeline.accumulates else np.maximum(nu.sum(axis=0) / count, LEAST_MESSAGE)
        power = np.where(count > 1, sharpness / usual, 1)
        logits *= (nu * power)[..., None]
        for message, exponent in terms:
            # The interaction term is divided among the sources that name the finest classes.
            takers = present & ~np.isin(np.arange(len(nu)), list(self.groups))[:, None]
            logits += (power * exponent * takers / np.maximum(takers.sum(axis=0), 1))[..., None] * message
        # The sources share the prior among them, so that it counts once.
        logits += log_of(messages.parameters.prior) * ((power if self.tempers_prior else 1) / count)[:, None]
        logits -= logits.max(axis=2, keepdims=True)
        return np.exp(logits, out=logits)


def contours_of(probabilities: Floats) -> Floats:
    return probabilities / np.maximum(probabilities.max(axis=1, keepdims=True), LEAST_MESSAGE)


def revised(probability: Any, term: Any, inputs: TermInputs, prior: Any) -> Any:
    """Let a term revise the (rows, classes) answer. Terms work under the class prior of training."""
    xp = array_namespace(probability)
    shift = safe_log(prior / inputs.class_shares)
    log_fused = log_softmax(safe_log(probability) - safe_log(prior / inputs.class_shares, LEAST_MESSAGE))
    answer, exponent = term.revised(xp.exp(log_fused), inputs)
    return xp.exp(log_softmax(log_fused + exponent[:, None] * (safe_log(answer) - log_fused) + shift))
