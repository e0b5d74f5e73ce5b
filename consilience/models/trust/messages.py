"""Turn reports into messages. The code uses the array API, so that it serves NumPy, torch and ONNX alike.

Let p be a source's own posterior, s the class distribution in training, and f that of a failed source's reports:

    r = softmax(sharpness * log(p + floor) + bias) / s                            calibration
    e = ((1 - allowance) * r + allowance * (f @ r)) * exp((p - s) @ class_shift)  evidence, scaled so that s @ e = 1
    m = (1 - fault_rate) * e + fault_rate                                         the message

`sharpness` is an inverse temperature, and `allowance` is the contamination rate. A source is `alone` in a row if no
other source is present there. `kernels.py` repeats these formulas for long batches, and `learning/objective.py` repeats
them with their gradient. Tests check that all three agree.
"""

from functools import cached_property
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax, safe_log
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.parameters import Parameters, TermInputs, Trust
from consilience.models.trust.reports import KERNELS, Reports, of_donors

# The floor on a message wherever a loss is computed, which keeps its logarithm finite.
LEAST_MESSAGE = 1e-12
# A source counts as the only one if the others' total presence is at most this fraction of its own.
_NEGLIGIBLE_PRESENCE = 0.05


def log_sum_exp(logs: Any, axis: int) -> Any:
    """Return `log(sum(exp(logs)))` along an axis, without overflow. The array API has no such function."""
    xp = array_namespace(logs)
    peak = xp.max(logs, axis=axis, keepdims=True)
    return xp.squeeze(peak, axis=axis) + xp.log(xp.sum(xp.exp(logs - peak), axis=axis))


def allowed(likelihoods: Any, allowance: Any, failure_shares: Any) -> Any:
    """Apply the contamination rate: mix likelihoods (classes last) with that of a report unrelated to the row."""
    unrelated = array_namespace(likelihoods).sum(likelihoods * failure_shares, axis=-1, keepdims=True)
    return (1 - allowance) * likelihoods + allowance * unrelated


def evidence(trust: Trust, probabilities: Any, alone: Any) -> Any:
    """Return the (sources, rows, classes) evidence e. `alone` marks the rows that have only one source."""
    xp = array_namespace(probabilities)
    alone = alone[:, None]
    sharpness = xp.where(alone, trust.sharpness_alone[:, None, None], trust.sharpness[:, None, None])
    logits = sharpness * safe_log(probabilities + trust.floor[:, None, None]) + trust.bias[:, None, :]
    ratios = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True)) / trust.class_shares
    result = allowed(ratios, xp.where(alone, 0.0, trust.allowance[:, None, None]), trust.failure_shares)
    if trust.class_shift.shape[1]:
        centred = (probabilities - trust.class_shares).mT
        shifts = trust.class_shift_alone.mT @ centred, trust.class_shift.mT @ centred
        result = result * xp.exp(xp.where(alone.mT, *shifts)).mT
    return result / xp.sum(result * trust.class_shares, axis=-1, keepdims=True)


def log_messages(trust: Trust, probabilities: Any, alone: Any, least: float = LEAST_MESSAGE) -> Any:
    """Return the (sources, rows, classes) values of log m, with m no lower than `least`."""
    xp = array_namespace(probabilities)
    fault_rate = xp.where(trust.is_classifier, trust.fault_rate, 0.0)
    if isinstance(probabilities, np.ndarray) and (kernels := KERNELS.for_work(probabilities.size)):
        return kernels.log_messages(trust, probabilities, alone, fault_rate, least)
    return with_faults(evidence(trust, probabilities, alone), fault_rate, least)


def with_faults(evidence: Any, fault_rate: Any, least: float) -> Any:
    """Turn (sources, rows, classes) evidence into log messages."""
    fault_rate = fault_rate[:, None, None]
    return safe_log((1 - fault_rate) * evidence + fault_rate, least)


def overlap_present(trust: Trust, presence: Any) -> Any:
    """Return the fraction of each source's overlap that is with sources present. Both arrays are (sources, rows)."""
    xp = array_namespace(presence)
    presence = xp.astype(presence, trust.overlap.dtype)
    sources, closest = trust.overlap.shape
    share = trust.overlap_spread[:, None] * (xp.sum(presence, axis=0) - presence) / max(sources - 1, 1)
    for rank in range(closest):
        share = share + trust.overlap[:, rank, None] * xp.take(presence, trust.overlap_with[:, rank], axis=0)
    return share


def exponents(trust: Trust, presence: Any) -> tuple[Any, Any]:
    """Return the (sources, rows) tempering exponents, and mark the rows that have only one source.

    If the fraction h of a source's overlap is present, then `1 / nu = h / nu_all + (1 - h) / nu_few`, so that each of n
    copies gets 1 / n. A source with no `presence` gets 0. One whose exponent is fixed at 0 counts as absent for the
    others, and one that the user has down-weighted counts as partly present.
    """
    xp = array_namespace(presence)
    presence = xp.where((trust.nu_alone > 0)[:, None], xp.astype(presence, trust.overlap.dtype), 0.0)
    alone = xp.sum(presence, axis=0) <= (1 + _NEGLIGIBLE_PRESENCE) * xp.max(presence, axis=0)
    most, few = trust.nu_all[:, None], trust.nu_few[:, None]
    divisor = most + overlap_present(trust, presence) * (few - most)
    among = most * (few / xp.where(divisor > 0, divisor, 1.0))
    return xp.where(presence > 0, xp.where(alone, trust.nu_alone[:, None], among), 0.0), alone


def combine(parameters: Parameters, reports: Reports, messages: Any, nu: Any) -> Any:
    """Return the (rows, classes) log posterior of the compiled graph, for array libraries that cannot run it."""
    xp = array_namespace(messages)
    tempered = nu[..., None] * messages
    logits = safe_log(parameters.prior) + xp.sum(tempered, axis=0)
    inputs = TermInputs(reports, tempered, xp.astype(nu > 0, nu.dtype), parameters.trust.class_shares)
    if (dependent := parameters.dependent) is not None:
        inputs = inputs._replace(
            earlier=dependent.beyond_product(dependent.evidence(reports.by_source, nu), nu, tempered)
        )
    for term in parameters.terms:
        message, exponent = term.message(inputs)
        inputs = inputs._replace(earlier=inputs.earlier + exponent[:, None] * message)
    return log_softmax(logits + inputs.earlier)


def log_posterior(parameters: Parameters, reports: Reports) -> Any:
    """Return the (rows, classes) log posterior, given the sources that are present."""
    nu, alone = exponents(parameters.trust, reports.present)
    return combine(parameters, reports, log_messages(parameters.trust, reports.probabilities, alone, least=0.0), nu)


class Messages:
    """The NumPy messages of some rows, cached so that they can be fused with any subset of the sources."""

    def __init__(self, parameters: Parameters, reports: Reports) -> None:
        self.parameters, self.reports = parameters, reports

    @cached_property
    def _with_others(self) -> Floats:
        return log_messages(self.parameters.trust, self.reports.probabilities, np.zeros_like(self.reports.present[0]))

    @cached_property
    def alone(self) -> Floats:
        """The log message that each source sends when it is the only one present."""
        return log_messages(self.parameters.trust, self.reports.probabilities, np.ones_like(self.reports.present[0]))

    def from_donors(self, donors: Integers) -> "Messages":
        """Like `Reports.from_donors`, but reuse the messages that have been computed."""
        copy = Messages(self.parameters, self.reports.from_donors(donors))
        copy._with_others = of_donors(self._with_others, donors)
        return copy

    def sent(self, present: Booleans) -> tuple[Floats, Floats]:
        """Return the (sources, rows, classes) log messages, and the exponents."""
        nu, alone = exponents(self.parameters.trust, present)
        if not alone.any():
            return self._with_others, nu
        messages = self._with_others.copy(order="K")
        if "alone" in vars(self) or alone.mean() > 0.5:
            messages[:, alone] = self.alone[:, alone]
        else:
            messages[:, alone] = log_messages(self.parameters.trust, self.reports.probabilities[:, alone], alone[alone])
        return messages, nu

    def log_posterior(self, present: Booleans) -> Floats:
        return combine(self.parameters, self.reports, *self.sent(present))

    def losses(self, present: Booleans) -> Floats:
        """Return each labelled row's log loss."""
        labels = self.reports.labels
        return np.minimum(-self.log_posterior(present)[np.arange(len(labels)), labels], -np.log(LEAST_MESSAGE))
