"""The log loss of the fusion on some scenarios, and its gradient. `model.Trust` has the formulas."""

import numpy as np

from consilience.core.kernels import exp, kernel, largest, log, total_of
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.sample import LEAST_MESSAGE, Sample
from consilience.models.trust.scenarios import Scenarios

Values = dict[str, Floats]
_OF_ONE_SOURCE = "sharpness", "bias", "allowance", "fault_rate"
_SMALLEST_PROBABILITY = 1e-300


class Objective:
    """A function of `sharpness`, `bias`, `allowance`, `fault_rate`, `nu` and, if it is given, `confusion`.

    `nu` is (2, sources), for all and for few sources. `confusion` has one matrix for each classifier, times its
    exponent: otherwise a large exponent would let it escape its prior.
    `overlap` is the share of each source's overlap that is heard in each scenario. With a `leniency` q, the loss of a
    scenario is (1 - p**q) / q in place of -log p (Zhang and Sabuncu 2018).
    """

    def __init__(
        self, sample: Sample, floor: Floats, scenarios: Scenarios, overlap: Floats, leniency: float = 0.0
    ) -> None:
        self._leniency = leniency
        self._sample, self._scenarios, self._overlap = sample, scenarios, np.ascontiguousarray(overlap.T)
        self._donors = np.ascontiguousarray(scenarios.donors.T)
        self._logs = np.log(np.maximum(sample.probabilities + floor[:, None, None], _SMALLEST_PROBABILITY))
        self._centred = sample.probabilities[sample.soft] - sample.mix

    def __call__(self, values: Values) -> tuple[float, Values]:
        sample, scenarios = self._sample, self._scenarios
        (most, few), share = values["nu"], self._overlap
        divisors = most[sample.soft, None, None]
        shifts = self._centred @ (values["confusion"] / divisors) if "confusion" in values else self._centred[:0]
        shift_of = np.where(sample.soft & ("confusion" in values), np.cumsum(sample.soft) - 1, -1)
        sharpness, bias, allowance, fault_rate = (values[name] for name in _OF_ONE_SOURCE)
        ratios, messages = np.empty_like(self._logs), np.empty_like(self._logs)
        shared = self._logs, sample.present, sample.mix, shifts, shift_of, allowance, fault_rate, ratios
        _forward(*shared, sharpness, bias, messages)

        nu = 1 / (share / most + (1 - share) / few)
        by_message, by_nu = np.zeros_like(messages), np.zeros_like(nu)
        rows = self._donors, scenarios.labels, scenarios.weights
        loss = _fuse(messages, nu, np.log(sample.mix), *rows, self._leniency, by_message, by_nu)

        by_nu *= nu**2
        gradient = {name: np.zeros_like(values[name]) for name in _OF_ONE_SOURCE}
        _backward(*shared, by_message, *gradient.values())
        gradient["nu"] = np.array([(by_nu * share).sum(axis=0) / most**2, (by_nu * (1 - share)).sum(axis=0) / few**2])
        if "confusion" in values:
            gradient["confusion"] = self._centred.transpose(0, 2, 1) @ shifts / divisors
            gradient["nu"][0, sample.soft] -= (gradient["confusion"] * values["confusion"] / divisors).sum(axis=(1, 2))
        return loss, gradient


@kernel
def _forward(
    logs: Floats,
    present: Booleans,
    mix: Floats,
    shifts: Floats,
    shift_of: Integers,
    allowance: Floats,
    fault_rate: Floats,
    ratios: Floats,
    sharpness: Floats,
    bias: Floats,
    messages: Floats,
) -> None:
    """Write the calibrated `ratios` r and the log `messages`, and replace the `shifts` by their exponentials."""
    sources, rows, classes = logs.shape
    e, terms, ones, inverse = np.empty(classes), np.empty(classes), np.ones(classes), 1 / mix
    for source in range(sources):
        power, doubt, rate = sharpness[source], allowance[source], fault_rate[source]
        for row in range(rows):
            if not present[source, row]:
                continue
            r, boost = ratios[source, row], shifts[shift_of[source], row] if shift_of[source] >= 0 else ones
            for label in range(classes):
                terms[label] = power * logs[source, row, label] + bias[source, label]
            peak = largest(terms)
            for label in range(classes):
                terms[label] = exp(terms[label] - peak)
            scale = 1 / total_of(terms)
            for label in range(classes):
                r[label] = terms[label] * scale * inverse[label]
            if shift_of[source] >= 0:
                for label in range(classes):
                    boost[label] = exp(min(boost[label], 100.0))
            unrelated = _evidence(r, boost, doubt, mix, e, terms)
            for label in range(classes):
                messages[source, row, label] = log((1 - rate) * e[label] + rate * unrelated + LEAST_MESSAGE)


@kernel
def _evidence(r: Floats, boost: Floats, allowance: float, mix: Floats, e: Floats, terms: Floats) -> float:
    """Write e, and return mix @ e."""
    level = allowance * total_of(r) / len(r)
    for label in range(len(r)):
        e[label] = ((1 - allowance) * r[label] + level) * boost[label]
        terms[label] = e[label] * mix[label]
    return total_of(terms)


@kernel
def _fuse(
    messages: Floats,
    nu: Floats,
    log_prior: Floats,
    donors: Integers,
    labels: Integers,
    weights: Floats,
    leniency: float,
    by_message: Floats,
    by_nu: Floats,
) -> float:
    """Return the weighted log loss, and add up its gradient."""
    classes = len(log_prior)
    logits, terms, loss = np.empty(classes), np.empty(classes), 0.0
    for scenario in range(len(labels)):
        for label in range(classes):
            logits[label] = log_prior[label]
        for source in range(len(messages)):
            row, weight = donors[scenario, source], nu[scenario, source]
            if row >= 0:
                for label in range(classes):
                    logits[label] += weight * messages[source, row, label]
        peak, truth = largest(logits), logits[labels[scenario]]
        for label in range(classes):
            logits[label] = exp(logits[label] - peak)
        total = total_of(logits)
        surprise = log(total) + peak - truth
        pull = weights[scenario] * exp(-leniency * surprise)
        loss += (weights[scenario] - pull) / leniency if leniency else pull * surprise
        for label in range(classes):
            logits[label] *= pull / total
        logits[labels[scenario]] -= pull
        for source in range(len(messages)):
            row, weight = donors[scenario, source], nu[scenario, source]
            if row >= 0:
                for label in range(classes):
                    by_message[source, row, label] += weight * logits[label]
                    terms[label] = logits[label] * messages[source, row, label]
                by_nu[scenario, source] = total_of(terms)
    return loss


@kernel
def _backward(
    logs: Floats,
    present: Booleans,
    mix: Floats,
    boosts: Floats,
    shift_of: Integers,
    allowance: Floats,
    fault_rate: Floats,
    ratios: Floats,
    by_message: Floats,
    by_sharpness: Floats,
    by_bias: Floats,
    by_allowance: Floats,
    by_fault_rate: Floats,
) -> None:
    """Carry the gradient back through `_forward`, step by step. That of the shifts replaces the `boosts`."""
    sources, rows, classes = logs.shape
    e, terms, g, ones = np.empty(classes), np.empty(classes), np.empty(classes), np.ones(classes)
    for source in range(sources):
        doubt, rate, shifted = allowance[source], fault_rate[source], shift_of[source] >= 0
        for row in range(rows):
            r, boost = ratios[source, row], boosts[shift_of[source], row] if shifted else ones
            if not present[source, row]:
                if shifted:
                    boost[:] = 0.0
                continue
            unrelated = _evidence(r, boost, doubt, mix, e, terms)
            for label in range(classes):
                g[label] = by_message[source, row, label] / ((1 - rate) * e[label] + rate * unrelated + LEAST_MESSAGE)
                terms[label] = g[label] * (unrelated - e[label])
            by_fault_rate[source] += total_of(terms)

            common, mean = rate * total_of(g), total_of(r) / classes
            for label in range(classes):
                by_evidence = (1 - rate) * g[label] + common * mix[label]
                g[label] = by_evidence * boost[label]
                e[label] *= by_evidence
                terms[label] = g[label] * (mean - r[label])
            by_allowance[source] += total_of(terms)
            if shifted:
                for label in range(classes):
                    boost[label] = e[label]

            common = doubt * total_of(g) / classes
            for label in range(classes):
                g[label] = ((1 - doubt) * g[label] + common) * r[label]
            common = total_of(g)
            for label in range(classes):
                by_logit = g[label] - r[label] * mix[label] * common
                by_bias[source, label] += by_logit
                terms[label] = by_logit * logs[source, row, label]
            by_sharpness[source] += total_of(terms)
