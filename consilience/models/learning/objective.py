"""The log loss of the fusion on some scenarios, and its gradient. `trust/messages.py` has the formulas.

A local variable `by_x` is the gradient of the loss with respect to x.
"""

from itertools import pairwise, starmap

import numpy as np
from scipy.sparse import csr_array

from consilience.core.arrays import safe_log
from consilience.core.numerics import Floats
from consilience.models.learning.failures import Scenarios
from consilience.models.learning.optimiser import Values
from consilience.models.trust.messages import LEAST_MESSAGE, overlap_present
from consilience.models.trust.parameters import Trust


class Objective:
    """A function of `sharpness`, `bias`, `allowance`, `fault_rate`, `nu` and, if it is given, `class_shift`.

    `nu` is (2, sources), and holds `nu_all` and `nu_few`. `class_shift` has one matrix for each classifier, multiplied
    by its exponent, so that a large exponent cannot amplify it beyond its prior. With a `leniency` q, the loss of a
    scenario is (1 - p**q) / q in place of -log p (Zhang and Sabuncu 2018).

    Votes and bins repeat, so the message of each distinct report is computed only once. The distinct reports of all
    sources are concatenated in (classes, reports) arrays. A sparse (scenarios, reports) matrix of exponents then sums
    their log messages.
    """

    def __init__(self, probabilities: Floats, trust: Trust, scenarios: Scenarios, leniency: float = 0.0) -> None:
        self._trust, self._scenarios, self._leniency = trust, scenarios, leniency
        self._shares = trust.class_shares[:, None]
        present = scenarios.donors >= 0
        distinct, chosen, starts = [], [], [0]
        for values, donors, floor in zip(probabilities, scenarios.donors, trust.floor, strict=True):
            values = np.vstack([values, np.eye(values.shape[1])])
            used = np.maximum(donors, 0)
            # A projection on arbitrary coefficients serves as a hash of each report, and sorts much faster than whole
            # rows.
            keys = safe_log(values + floor) @ np.cos(np.arange(values.shape[1]))
            _, first, which = np.unique(keys[used], return_index=True, return_inverse=True)
            rows = used[first] if len(first) else [0]
            distinct.append(values[rows])
            chosen.append(starts[-1] + which)
            starts.append(starts[-1] + len(rows))
        self._starts, self._counts = np.array(starts[:-1]), np.diff(starts)
        self._spans = list(starmap(slice, pairwise(starts)))
        values = np.concatenate(distinct).T.copy()
        logs = safe_log(values + self._per_report(trust.floor))
        self._logs, self._centred = logs - logs.max(axis=0), values - self._shares
        self._senders, self._overlap = present.T.nonzero()[1], overlap_present(trust, present).T[present.T]
        entries = (
            np.ones(len(self._senders)),
            np.transpose(chosen)[present.T],
            np.append(0, present.sum(axis=0).cumsum()),
        )
        self._exponents = csr_array(entries, (present.shape[1], starts[-1]))

    def __call__(self, values: Values) -> tuple[float, Values]:
        labels = self._scenarios.labels
        weights = self._scenarios.weights
        most, few = values["nu"]
        shifted = np.flatnonzero(self._trust.is_classifier).tolist() if "class_shift" in values else []
        shifts = {source: values["class_shift"][at] / most[source] for at, source in enumerate(shifted)}
        step = self._forward(values, shifts)
        sent = np.log(step[-1])

        exponents = self._exponents
        exponents.data = nu = 1 / ((1 / few)[self._senders] + self._overlap * (1 / most - 1 / few)[self._senders])
        logits = np.add((exponents @ sent.T).T, np.log(self._shares), order="C")
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        total = odds.sum(axis=0)
        truth = (labels, np.arange(len(labels)))
        log_loss = np.log(total) - logits[truth]
        slope = weights * np.exp(-self._leniency * log_loss)
        loss = (weights - slope).sum() / self._leniency if self._leniency else slope @ log_loss

        by_logit = odds * (slope / total)
        by_logit[truth] -= slope
        by_logit = np.ascontiguousarray(by_logit.T)
        by_sent = np.ascontiguousarray((exponents.T @ by_logit).T)
        gradient, by_shift = self._backward(values, step, by_sent)
        exponents.data = nu**2 * self._overlap
        by_most = self._summed_by_source(np.einsum("kr,rk->r", sent, exponents.T @ by_logit)) / most**2
        # Scaling both of a source's exponents scales its log messages, which gives the gradient for `nu_few`.
        by_few = (self._summed_by_source(np.einsum("kr,kr->r", sent, by_sent)) - most * by_most) / few
        gradient["nu"] = np.array([by_most, by_few])
        if shifts:
            by_matrix = [self._centred[:, self._spans[s]] @ by_shift[:, self._spans[s]].T / most[s] for s in shifts]
            gradient["class_shift"] = np.array(by_matrix)
            gradient["nu"][0, shifted] -= (gradient["class_shift"] * list(shifts.values())).sum(axis=(1, 2))
        return float(loss), gradient

    def _per_report(self, values: Floats) -> Floats:
        return np.repeat(values, self._counts, axis=-1)

    def _summed_by_source(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, axis=-1)

    def _forward(self, values: Values, shifts: dict[int, Floats]) -> tuple[Floats, ...]:
        """Return the calibrated ratios, the shift's factors, the evidence and the message."""
        allowance, rate, sharpness = (self._per_report(values[key]) for key in ("allowance", "fault_rate", "sharpness"))
        ratios = np.exp(sharpness * self._logs + self._per_report(values["bias"].T))
        ratios /= ratios.sum(axis=0) * self._shares
        factors = np.ones_like(ratios) if shifts else np.ones(1)
        for source, shift in shifts.items():
            span = self._spans[source]
            factors[:, span] = np.exp(np.minimum(shift.T @ self._centred[:, span], 100))
        evidence = ((1 - allowance) * ratios + allowance * (self._trust.failure_shares @ ratios)) * factors
        return ratios, factors, evidence, (1 - rate) * evidence + (rate * (self._shares.T @ evidence) + LEAST_MESSAGE)

    def _backward(self, values: Values, step: tuple[Floats, ...], by_log: Floats) -> tuple[Values, Floats]:
        """Backpropagate through `_forward`. Also return the gradient with respect to the logarithms of the factors."""
        ratios, factors, evidence, message = step
        shares, failure_shares = self._shares, self._trust.failure_shares
        allowance, rate = (self._per_report(values[key]) for key in ("allowance", "fault_rate"))
        by_message = by_log / message
        total = by_message.sum(axis=0)
        gradient = {"fault_rate": total * (shares[:, 0] @ evidence) - np.einsum("kr,kr->r", by_message, evidence)}
        by_evidence = (1 - rate) * by_message + rate * total * shares
        by_allowed = by_evidence * factors
        total = by_allowed.sum(axis=0)
        gradient["allowance"] = total * (failure_shares @ ratios) - np.einsum("kr,kr->r", by_allowed, ratios)
        by_logit = ((1 - allowance) * by_allowed + allowance * total * failure_shares[:, None]) * ratios
        by_logit -= ratios * shares * by_logit.sum(axis=0)
        gradient |= {"bias": by_logit, "sharpness": np.einsum("kr,kr->r", by_logit, self._logs)}
        return {name: self._summed_by_source(part).T for name, part in gradient.items()}, by_evidence * evidence
